"""A program written against a release keeps working."""

import json
from pathlib import Path

import griffe
from prometheus_client.parser import text_string_to_metric_families

from deviceplugin.sim import faults, presets
from tests.rig import GPU_A, GPU_B, HOST_A, T4, eventually


def test_no_name_or_argument_is_gone(released, current):
    old, new = (griffe.load("deviceplugin", search_paths=[one.tree]) for one in (released, current))
    broken = griffe.find_breaking_changes(old, new)
    # A table that gains a row, or a corrected constant, breaks no caller.
    assert [one.explain() for one in broken if one.kind is not griffe.BreakageKind.ATTRIBUTE_CHANGED_VALUE] == []


def test_no_command_flag_variable_or_field_is_gone(released, current):
    old, new = (json.loads(one.python(Path(__file__).with_name("surface.py"))) for one in (released, current))
    assert "deviceplugin run --node-name from $NODE_NAME" in old["promised"]
    assert set(old["promised"]) - set(new["working"]) == set()


def keys(value, path):
    """The path and type of each value. A null may be filled in later."""
    if value is not None:
        yield f"{path}: {type(value).__name__}"
    for key, item in value.items() if isinstance(value, dict) else ():
        yield f"{path}.{key}"
        yield from keys(item, f"{path}.{key}")
    for item in value if isinstance(value, list) else ():
        yield from keys(item, f"{path}[]")


def offered(rig, example):
    """What a script could depend on, from a node where there is something to say about everything."""
    daemon = rig.start(config="")
    rig.ask("cordon", GPU_B, "test")
    faults.raise_xid(rig.node, HOST_A, 119)
    eventually(lambda: rig.device(GPU_A).holder.pod and "deviceplugin_xids_total{" in daemon.get("/metrics")[1])
    eventually(lambda: rig.source("nvml").state, "working")
    answer = rig.allocate(T4, [GPU_A])[0]
    found = {f"variable {name}" for name in answer.envs} | {f"node {node.host_path}" for node in answer.devices}
    for command in (
        ["status"],
        ["doctor"],
        ["kubevirt-config"],
        ["kubevirt-config", "--for=hyperconverged"],
        ["kubevirt-config", f"--check={example}/kubevirt.yaml"],
        ["config", "check", f"{example}/config.yaml"],
        ["config", "check", "README.md"],
    ):
        result = rig.cli(*command, "--output=json")
        document = json.loads(result.stdout)
        found |= {*keys(document, " ".join(command)), f"{command} exits {result.returncode}"}
        found |= {f"check {one['check']}" for one in document.get("results", ())}
    found |= {f"source {source.source}" for source in rig.status().sources}
    found |= {f"resource {resource.name}" for resource in rig.status().resources}
    found |= {f"route {path}" for path in ("/healthz", "/readyz", "/metrics") if daemon.get(path)[0] == 200}
    found |= {f"log key {key}" for record in daemon.logs() for key in record}
    for family in text_string_to_metric_families(daemon.get("/metrics")[1]):
        found |= {f"{family.type} {sample.name} {sorted(sample.labels)}" for sample in family.samples}
    rig.ask("uncordon", GPU_B)
    rig.ask("clear", HOST_A)
    assert daemon.stop() == 0
    return found


def test_no_json_key_metric_route_or_resource_is_gone(released, current, mixed, nvml):
    nvml.set(None, "no-attach-works", 1)  # or release 0.1.0 would find no GPU through NVML
    mixed.node.plug(presets.card("0000:20:00.0", driver=None))
    mixed.start()
    mixed.kubelet.admit("virt-launcher-a-12345", {T4: [GPU_A]})
    mixed.daemon.stop()
    released.use_in(mixed)
    old = offered(mixed, released.tree / "manifests/examples")
    assert {"status.resources[].devices[].holder.vm: str", "route /readyz"} <= old
    current.use_in(mixed)
    assert old - offered(mixed, released.tree / "manifests/examples") == set()

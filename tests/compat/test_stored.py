"""What a release stored opens whole, and what is stored now does not close the way back."""

import json

from deviceplugin.reasons import REASONS
from deviceplugin.sim import faults, presets
from deviceplugin.sim.presets import vgpu_id
from deviceplugin.state import format as state_format
from tests.rig import GPU_A, GPU_B, HOST_A, HOST_B, L40S_4Q, T4, T4_2Q, eventually, within

EVERY_KEY = """
version: 1
pools: [{name: big, match: {pciId: 2330, address: "4?:*", class: gpu, node: "gpu-*"}}]
aliases: {GRID_T4-1Q: small}
exclude: [{vgpuType: "*-16Q"}]
severity: {reasons: {remap-pending: unhealthy}, xids: {109: unhealthy}}
timings: {interval: 1s, forgetAfter: 1h, nvmlPoll: 1m, nvmlDeadline: 30s, warningLasts: 2h, failedStartLasts: 1h,
          holdDown: 1h, holdDownMax: 2h, repairBackoff: 1h, repairDeadline: 1s, kubeletWarmUp: 0}
repair: "on"
nvml: poll-only
vfioNodes: group
vgpuPlacement: spread
vgpuTypeNames: {2236: {594: NVIDIA A10-6Q}}
"""
SPARE, LAST_VF = "0000:20:00.0", "0000:d8:00.6"


def saved(rig):
    return json.loads((rig.state_dir / "state.json").read_text())


def verdicts(rig):
    return {one.id: (one.healthy, rig.reasons(one.id)) for one in rig.status().devices}, rig.status().cordons


def fill_every_key(rig):
    rig.errors_expected = True  # the repair fails, as nothing acts on its writes
    rig.node.plug(presets.card(SPARE))
    rig.start("--node-name=gpu-1", config=EVERY_KEY)
    rig.kubelet.admit("ended", {T4_2Q: [vgpu_id(HOST_B, 1)]})
    rig.kubelet.admit("running", {T4: [GPU_A]})
    rig.kubelet.finish("ended")
    rig.node.set_vgpu_type(LAST_VF, 1150)  # now only the saved state knows the type's name
    rig.node.remove(SPARE)
    rig.node.rescan(bind=False)
    faults.raise_xid(rig.node, HOST_A, 119)
    faults.log_fault(rig.node, "start-failed", vgpu_id(HOST_B, 0))
    faults.set_link_width(rig.node, GPU_A, 4)
    assert rig.ask("cordon", GPU_B, "ticket 7: é").ok and rig.ask("nvml-pause").ok
    rig.expect_reasons(GPU_A, "link-narrowed")
    rig.expect(L40S_4Q, 3, 3)
    eventually(lambda: rig.daemon.logs("repair failed") and saved(rig)["released_entries"])
    rig.node.bind(SPARE, "nouveau")  # so that no later start repairs it
    rig.expect_reasons(SPARE, "unbound")


def test_state_and_configuration_that_a_release_wrote_open_whole(released, current, mixed):
    released.use_in(mixed)
    fill_every_key(mixed)
    before = verdicts(mixed)
    del before[0][SPARE]
    assert mixed.daemon.stop() == 0
    written = saved(mixed)
    assert all(written.values()) and all(written["boot"].values()), "the story must leave no key empty"
    opened = state_format.open_records(json.dumps(written).encode())
    assert opened.left_out == [] and within(written, json.loads(state_format.encode(opened.state)))

    current.use_in(mixed)
    mixed.configure("a file: [that is broken")
    mixed.start("--node-name=gpu-1")
    assert verdicts(mixed) == before
    assert "paused" in mixed.source("nvml").detail and saved(mixed)["last_good_config"] == EVERY_KEY
    assert list(mixed.state_dir.glob("*set-aside*")) == []


def test_a_released_configuration_means_what_it_meant(released, current, tmp_path):
    configurable = "from deviceplugin.config.schema import CONFIGURABLE_REASONS as all; print(*all)"
    reasons = dict.fromkeys(released.python("-c", configurable).split(), "warning")
    example = (released.tree / "manifests/examples/config.yaml").read_text()
    for text in ("", EVERY_KEY, example, "vfioNodes: cdev", f"severity: {{reasons: {reasons}}}"):
        (tmp_path / "config.yaml").write_text(text)
        check = ("-m", "deviceplugin", "config", "check", tmp_path / "config.yaml", "--output=json")
        old, new = (json.loads(one.python(*check)) for one in (released, current))
        assert old["ok"] and within(old, new)


def test_the_way_back_keeps_cordons_and_the_faults_that_the_release_knows(released, current, mixed):
    current.use_in(mixed)
    fill_every_key(mixed)
    before = verdicts(mixed)
    del before[0][SPARE]
    assert mixed.daemon.stop() == 0
    # And one fault of each reason that there is today, on a GPU that has left the node.
    path = mixed.state_dir / "state.json"
    state = state_format.decode(path.read_bytes())
    state.boot.faults += [state_format.Fault("0000:ee:00.0", reason, "") for reason in REASONS]
    path.write_bytes(state_format.encode(state))

    released.use_in(mixed)
    mixed.start("--node-name=gpu-1")
    assert verdicts(mixed) == before
    assert list(mixed.state_dir.glob("*set-aside*")) == []

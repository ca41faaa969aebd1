"""From the devices that there are, and the slices that the API server has, to the fewest writes. It is pure."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from deviceplugin.dra.devices import Attributes, rank

_PER_SLICE = 128
_MAX_NODE_NAME = 180

Slice = dict[str, Any]


class Owner(NamedTuple):
    driver: str
    node: str
    uid: str

    def slice_name(self, ending: object) -> str:
        return f"{self.node[:_MAX_NODE_NAME]}-{self.driver}-{ending}"


class Writes(NamedTuple):
    put: list[Slice]  # one with a resourceVersion replaces, and any other is new
    delete: list[str]


def writes_for(owner: Owner, devices: Mapping[str, Attributes], existing: Sequence[Slice]) -> Writes:
    """For the pool that has the node's name. A device stays in its slice, so a change is one write."""
    there = {one["metadata"]["name"]: one for one in existing}
    contents: dict[str, list[str]] = {}
    left = dict.fromkeys(sorted(devices))
    for name, one in sorted(there.items()):
        listed = [device["name"] for device in one["spec"].get("devices") or ()]
        if devices and one["spec"]["pool"]["name"] == owner.node:
            contents[name] = [device for device in listed if left.pop(device, False) is None]
    fresh = (owner.slice_name(index) for index in itertools.count())
    for name in itertools.chain(list(contents), (name for name in fresh if name not in there)):
        if not left:
            break
        content = contents.setdefault(name, [])
        for device in list(left)[: _PER_SLICE - len(content)]:
            content.append(device)
            del left[device]
    pools = [one["spec"]["pool"] for one in existing]
    generation = max((pool.get("generation", 0) for pool in pools), default=0)
    pool = {"name": owner.node, "generation": generation, "resourceSliceCount": len(contents)}
    # The scheduler goes by the highest generation alone, so a new one hides the old slices at once.
    if len(pools) != len(contents) or any(one != pool for one in pools):
        pool["generation"] = generation + 1
    put = []
    for name, content in contents.items():
        content.sort(key=lambda device: rank(device, devices[device]))
        listed_devices = [{"name": device, "attributes": devices[device]} for device in content]
        spec = {"driver": owner.driver, "nodeName": owner.node, "pool": pool, "devices": listed_devices}
        if name not in there or {"devices": [], **there[name]["spec"]} != spec:
            put.append(whole_slice(owner, there[name]["metadata"] if name in there else {"name": name}, spec))
    return Writes(put, sorted(there.keys() - contents.keys()))


def whole_slice(owner: Owner, metadata: Mapping[str, Any], spec: Mapping[str, Any]) -> Slice:
    node = {"apiVersion": "v1", "kind": "Node", "name": owner.node, "uid": owner.uid, "controller": True}
    kept = {key: value for key, value in metadata.items() if key != "managedFields"}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceSlice",
        "metadata": kept | {"ownerReferences": [node]},
        "spec": spec,
    }

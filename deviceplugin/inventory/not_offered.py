"""Accounts for everything of NVIDIA's that is seen but not listed."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Set

from deviceplugin import reasons
from deviceplugin.discovery import notices
from deviceplugin.discovery.devices import as_passthrough
from deviceplugin.discovery.pools import Pools
from deviceplugin.health.assessor import Assessment
from deviceplugin.host.snapshot import Snapshot
from deviceplugin.model import Device, Finding, finding


def not_offered(
    snapshot: Snapshot, present: Mapping[str, Device], listed: Set[str], pools: Pools, assessment: Assessment
) -> Iterator[Finding]:
    yield from notices.about_node(snapshot)
    yield from explain(snapshot, present, listed, pools, assessment.of_gpu)


def explain(
    snapshot: Snapshot,
    present: Mapping[str, Device],
    listed: Set[str],
    pools: Pools,
    findings_of: Callable[[str], Iterable[Finding]],
) -> Iterator[Finding]:
    for device_id in sorted(present.keys() - listed):
        device = present[device_id]
        if pools.excludes(device) or pools.awaits_labels(device):
            yield _left_out(device, pools)
        else:
            message = f"{device_id} has vGPU type {device.vgpu_type_id}, whose name is not known"
            yield finding(reasons.TYPE_UNNAMED, device_id, message)

    troubles = {uuid: mdev.trouble for uuid, mdev in snapshot.mdevs.items() if mdev.trouble}
    troubles |= {f.address: f.trouble for f in snapshot.functions.values() if f.trouble and not f.is_gpu}
    for device_id, trouble in sorted({**troubles, **snapshot.unidentified}.items()):
        if trouble.lasting and device_id not in listed:
            yield finding(reasons.UNREADABLE, device_id, trouble.message)

    idle = {gpu.address for gpu in snapshot.gpus if gpu.address not in listed}
    in_service = {device.gpu for device in present.values() if not device.is_companion}
    for address in sorted(idle - in_service):
        gpu = snapshot.functions[address]
        if pools.excludes(whole := as_passthrough(gpu, {})):
            yield _left_out(whole, pools)
        else:
            found = list(findings_of(address))
            if gpu.driver or not any(one.is_hardware_failure for one in found):  # no driver could take it
                yield notices.about_idle_gpu(gpu, snapshot)
            yield from found


def _left_out(device: Device, pools: Pools) -> Finding:
    if pools.awaits_labels(device):
        return finding(reasons.LABELS_UNKNOWN, device.id, f"{device.id} waits until the node's labels are known")
    return finding(reasons.EXCLUDED, device.id, f"{device.id} is excluded by the configuration")

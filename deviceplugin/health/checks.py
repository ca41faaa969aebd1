"""What is wrong right now, from one snapshot. No memory and no I/O."""

from collections.abc import Mapping, Sequence

from deviceplugin import reasons
from deviceplugin.health import obstacles
from deviceplugin.host.snapshot import NVIDIA_DRIVER, Function, Snapshot
from deviceplugin.host.sysfs import is_vfio_driver
from deviceplugin.model import Device, Finding, Kind, finding


def of_hardware(function: Function) -> list[Finding]:
    """Findings that a function passes on to everything that depends on it."""
    found, address, trouble = [], function.address, function.trouble
    if function.vitals.off_bus:
        found.append(finding(reasons.OFF_BUS, address, f"{address} has fallen off the bus"))
    elif function.driver and (bars := function.vitals.bars).unassigned:
        listed = " and ".join(f"BAR {index}" for index in bars.unassigned)
        found.append(finding(reasons.BAR_UNASSIGNED, address, f"{address} has no memory assigned to {listed}"))
    elif function.driver and function.vitals.bars.lost:
        found.append(finding(reasons.BARS_LOST, address, f"{address} has lost the addresses of its BARs"))
    if trouble and trouble.lasting:
        only_config = function.pci_id and not (function.physfn or trouble.hangs or trouble.vital)
        found.append(finding(reasons.UNCHECKED if only_config else reasons.UNREADABLE, address, trouble.message))
    return found


def of_vgpu_host(address: str, snapshot: Snapshot) -> list[Finding]:
    """The physical GPU or VF that a vGPU lives on must be there, and on a driver that can host it."""
    host = snapshot.functions.get(address)
    if host is None:
        return [finding(reasons.GONE, address, f"its GPU {address} is gone")]
    if host.driver is None or is_vfio_driver(host.driver):
        return [finding(reasons.UNBOUND, address, f"its GPU {address} {_on(host.driver)}")]
    return []


def of_present(device: Device, snapshot: Snapshot) -> list[Finding]:
    found, group = [], device.group
    if device.kind is Kind.MDEV:
        mdev = snapshot.mdevs[device.id]
        if mdev.trouble and (mdev.trouble.lasting or mdev.driver is None):
            return [finding(reasons.UNREADABLE, device.id, mdev.trouble.message)]
        if mdev.driver is None:
            return [unbound(device.id, None)]
    elif blockers := snapshot.functions[device.id].blockers:
        found.append(not_viable(device.id, group, blockers))
    if group is None or f"noiommu-{group}" in snapshot.vfio_nodes:
        found.append(no_group(device.id))
    elif group not in snapshot.vfio_nodes:
        found.append(no_node(device.id, f"/dev/vfio/{group}"))
    elif "vfio" not in snapshot.vfio_nodes:
        found.append(no_node(device.id, "/dev/vfio/vfio"))
    found += obstacles.of_any_device(device.id, snapshot.platform)
    if device.is_vgpu:
        found += obstacles.of_vgpu(device, snapshot)
    if device.kind is not Kind.MDEV:
        found += obstacles.of_pci_device(snapshot.functions[device.id], snapshot)
    return found


def not_ready(present: Mapping[str, Device], snapshot: Snapshot) -> set[str]:
    return {device_id for device_id, device in present.items() if of_present(device, snapshot)}


def of_lost(device: Device, snapshot: Snapshot) -> Finding:
    """Why a device that was offered is no longer discovered."""
    function, mdev = snapshot.functions.get(device.id), snapshot.mdevs.get(device.id)
    record = function or mdev
    trouble = record.trouble if record else snapshot.unidentified.get(device.parent or device.id)
    if trouble and trouble.lasting and not (function and function.pci_id):
        return finding(reasons.UNREADABLE, device.id, trouble.message)
    if function is None or not function.pci_id:
        gpu_gone = device.is_vgpu and device.gpu not in snapshot.functions
        return gone(device.id, device.gpu if gpu_gone else device.id)
    if function.driver == NVIDIA_DRIVER and function.vgpu_type == 0:
        return vgpu_deleted(device.id)
    return unbound(device.id, function.driver)


def gone(device_id: str, subject: str) -> Finding:
    what = device_id if subject == device_id else f"its GPU {subject}"
    return finding(reasons.GONE, subject, f"{what} is gone")


def vgpu_deleted(vf: str) -> Finding:
    return finding(reasons.GONE, vf, f"{vf} no longer has its vGPU")


def unbound(device_id: str, driver: str | None) -> Finding:
    return finding(reasons.UNBOUND, device_id, f"{device_id} {_on(driver)}")


def no_group(device_id: str) -> Finding:
    return finding(reasons.NO_IOMMU_GROUP, device_id, f"{device_id} has no IOMMU group")


def no_node(device_id: str, node: str) -> Finding:
    return finding(reasons.NO_DEVICE_NODE, device_id, f"{node} does not exist")


def not_viable(device_id: str, group: str | None, blockers: Sequence[tuple[str, str]]) -> Finding:
    listed = ", ".join(f"{member} on {driver}" for member, driver in blockers)
    return finding(reasons.GROUP_NOT_VIABLE, device_id, f"IOMMU group {group} also has {listed}")


def group_in_use(device: Device, held: str) -> Finding:
    return finding(reasons.GROUP_IN_USE, device.id, f"a pod holds {held}, which is also in IOMMU group {device.group}")


def _on(driver: str | None) -> str:
    return f"is now on {driver}" if driver else "has no driver"

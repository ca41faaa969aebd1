"""The command that fixes each of the daemon's findings."""

import shlex

from deviceplugin import reasons
from deviceplugin.host.snapshot import NVIDIA_DRIVER, Snapshot
from deviceplugin.reasons import Action
from deviceplugin.report.status import FindingStatus

ENABLE_IOMMU = "grubby --update-kernel=ALL --args='intel_iommu=on iommu=pt' && reboot"
_PCI = "/sys/bus/pci/devices"
_VGPU_MANAGER = "journalctl -t nvidia-vgpu-mgr -n 50"  # by tag, since the GPU Operator makes no unit for it
_BY_ACTION = {
    Action.RESCAN: "echo 1 > /sys/bus/pci/rescan",
    Action.REPLUG: f"echo 1 > {_PCI}/{{id}}/remove && echo 1 > /sys/bus/pci/rescan",
    Action.RESET_GPU: "nvidia-smi --gpu-reset -i {id} && deviceplugin clear {id}",
    Action.REBOOT: "reboot",
    Action.ENABLE_VFS: "/usr/lib/nvidia/sriov-manage -e {id}",
    Action.CLEAR: "deviceplugin clear {id}",
}
# Where the action has no one command, or there is something to look at first.
_BY_REASON = {
    reasons.NO_GPU: "lspci -nn -d 10de:",
    reasons.NO_VFIO: "modprobe vfio-pci",
    reasons.NO_DEVICE_NODE: "modprobe vfio-pci && ls -lR /dev/vfio",
    reasons.NO_IOMMU_GROUP: ENABLE_IOMMU,
    reasons.TYPE_UNNAMED: "nvidia-smi vgpu -s -v",
    reasons.MIG_NO_INSTANCES: "nvidia-smi mig -i {id} -cgi PROFILE  # or: nvidia-smi -i {id} -mig 0",
    reasons.START_FAILED: _VGPU_MANAGER,
    reasons.STARTS_FAILING: _VGPU_MANAGER,
    reasons.OPEN_ELSEWHERE: "find /proc/[0-9]*/fd -lname '/dev/vfio/[0-9]*' -printf '%p %l\\n'",
    reasons.PCI_DOMAIN: "deviceplugin cordon {id} --reason 'PCI domain is too long'",
    reasons.DIRECT_MAPPING: f"cat {_PCI}/{{id}}/iommu_group/reserved_regions",
    reasons.NO_INTERRUPT_REMAPPING: "dmesg | grep -i remapping",
    reasons.NO_IOMMU_BACKEND: "modprobe vfio_iommu_type1",
    reasons.ACS_OFF: f"ls {_PCI}/{{id}}/iommu_group/devices",
    reasons.BAR_IN_USE: "grep -A1 {id} /proc/iomem",
    reasons.BARS_LOST: "lspci -vv -s {id} | grep Region",
    reasons.INIT_FAILED: "dmesg | grep NVRM",
    reasons.NO_HANDLE: "dmesg | grep RmInitAdapter; nvidia-smi --gpu-reset -i {id}",
    reasons.DRAIN_AND_RESET: "deviceplugin status",  # to see when its VMs have stopped
}


def bind_to_vfio(address: str) -> str:
    return f"driverctl set-override {shlex.quote(address)} vfio-pci"


def fix_for(found: FindingStatus, snapshot: Snapshot) -> str:
    subject, function = shlex.quote(found.subject), snapshot.functions.get(found.subject)
    if found.reason == reasons.GROUP_NOT_VIABLE and function and function.blockers:
        return " && ".join(bind_to_vfio(member) for member, _ in function.blockers)
    if found.reason in (reasons.NO_DRIVER, reasons.HOST_DRIVER, reasons.UNBOUND) and function:
        return bind_to_vfio(found.subject)
    if found.reason == reasons.NO_VGPU:
        vfs = sorted((f for f in snapshot.functions.values() if f.physfn == found.subject), key=lambda f: f.address)
        if vfs and vfs[0].vgpu_type is not None:
            return f"echo TYPE_ID > {_PCI}/{vfs[0].address}/nvidia/current_vgpu_type"
        return f"uuidgen > {_PCI}/{vfs[0].address if vfs else subject}/mdev_supported_types/TYPE/create"
    on_nvidia = function is not None and function.driver == NVIDIA_DRIVER
    look = "nvidia-smi -q -i {id}" if on_nvidia else "dmesg | grep {id}; lspci -vv -s {id}"
    command = next((command for action, command in _BY_ACTION.items() if action == found.action), look)
    return _BY_REASON.get(found.reason, command).format(id=subject)

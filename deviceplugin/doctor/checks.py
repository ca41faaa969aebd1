"""Doctor's checks. What the daemon already finds is shown as it is; the rest concerns the node's set-up."""

import os
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path

from deviceplugin import addresses, files, reasons
from deviceplugin.doctor.fixes import ENABLE_IOMMU, fix_for
from deviceplugin.doctor.result import Result, problem, unknown
from deviceplugin.doctor.survey import Survey
from deviceplugin.host import sysfs
from deviceplugin.host.nvml import operator
from deviceplugin.host.nvml.messages import LEFT_ALONE, MISMATCH, NO_PERMISSION
from deviceplugin.host.snapshot import NVIDIA_DRIVER
from deviceplugin.kubelet import checkpoint, sockets
from deviceplugin.kubelet.contract import KUBELET_SOCKET, OTHER_PLUGIN
from deviceplugin.model import Coverage, Kind
from deviceplugin.text import cause, some

_INTENDED = (reasons.EXCLUDED, reasons.CORDONED, reasons.GROUP_IN_USE)
_VGPU_MANAGER = "nvidia-vgpu-mgr"
_HYPERVISOR_HINT = (
    "This node is itself a VM. Its hypervisor must map the GPU's large BARs (on VMware, set "
    "pciPassthru.use64bitMMIO and 64bitMMIOSizeGB) and may need to hide itself from the driver."
)


def _text(path: Path) -> str | None:
    try:
        return files.read_regular(path, 1 << 16).decode(errors="replace").strip()
    except OSError:
        return None


def _source(survey: Survey, name: str) -> Coverage:
    return next((source for source in survey.status.sources if source.source == name), Coverage(name, "off"))


def _iommu(survey: Survey) -> Iterator[Result]:
    paths = survey.settings.paths
    if not paths.pci_devices.is_dir():
        yield unknown("iommu", f"{paths.pci_devices} cannot be read")
    elif not any(function.group for function in survey.snapshot.functions.values()):
        # An mdev has a group even without an IOMMU, so only PCI members count.
        groups = sysfs.names(paths.iommu_groups)
        members = (member for group in groups for member in sysfs.names(paths.iommu_groups / group / "devices"))
        if not any(map(addresses.is_address, members)):
            evidence = f"no PCI device has an IOMMU group; kernel command line: {_text(paths.proc / 'cmdline')}"
            yield problem("iommu", evidence, ENABLE_IOMMU, "Enable VT-d, AMD-Vi or the SMMU in the firmware too.")


def _devices(survey: Survey) -> Iterator[Result]:
    findings = [found for device in survey.status.devices for found in device.findings]
    in_vm = "hypervisor" in (_text(survey.settings.paths.proc / "cpuinfo") or "").split()
    for found in {(f.reason, f.message): f for f in (*survey.status.not_offered, *findings)}.values():
        if found.reason not in (*_INTENDED, reasons.PCI_DOMAIN):
            hint = in_vm and found.reason in (reasons.NO_HANDLE, reasons.NVML_NO_ANSWER)
            advice = f"{found.remedy} {_HYPERVISOR_HINT}" if hint else found.remedy
            yield problem(found.reason, found.message, fix_for(found, survey.snapshot), advice)


def _boot_display(survey: Survey) -> Iterator[Result]:
    if "sysfb_init" in (_text(survey.settings.paths.proc / "cmdline") or ""):
        return
    for device in survey.status.devices:
        boot_vga = survey.settings.paths.pci_devices / device.id / "boot_vga"
        if device.kind is Kind.PASSTHROUGH and _text(boot_vga) == "1":
            yield problem(
                "boot-display",
                f"{device.id} is the boot display, so the host's console may hold its memory",
                "grubby --update-kernel=ALL --args=initcall_blacklist=sysfb_init && reboot",
                "Or boot from another display, or exclude this GPU in the configuration.",
            )


def _vgpu_manager(survey: Survey) -> Iterator[Result]:
    if not any(f.mdev_capable or f.vgpu_type is not None for f in survey.snapshot.functions.values()):
        yield Result("vgpu-manager", "ok", "not needed: no GPU here can host vGPUs")
        return
    proc = survey.settings.paths.proc
    running = {_text(proc / pid / "comm") for pid in sysfs.names(proc) if pid.isdigit()}
    if _VGPU_MANAGER in running:
        return
    if "kthreadd" in running:  # only the host's PID namespace has it
        # The GPU Operator runs it in a pod, where systemd does not know it.
        validations = operator.validations(survey.settings.driver_root)
        in_pod = validations is not None and not (validations / "host-vgpu-manager-ready").exists()
        fix = "kubectl get pods -A -o wide | grep vgpu-manager" if in_pod else f"systemctl start {_VGPU_MANAGER}"
        yield problem("vgpu-manager", f"no {_VGPU_MANAGER} process is running", fix)
    else:
        yield unknown("vgpu-manager", "the node's processes are not visible from here", f"pgrep {_VGPU_MANAGER}")


def _nvml(survey: Survey) -> Iterator[Result]:
    excluded = {found.subject for found in survey.status.not_offered if found.reason == reasons.EXCLUDED}
    gpus = [gpu.address for gpu in survey.snapshot.gpus if gpu.driver == NVIDIA_DRIVER]
    nvml = _source(survey, "nvml")
    if not set(gpus) - excluded:
        yield Result("nvml", "ok", "not needed: no GPU that the plugin manages is on NVIDIA's driver")
        return
    if nvml.state == "working":
        return
    if nvml.code == LEFT_ALONE:
        yield unknown("nvml-checks", nvml.detail)
        return
    control = survey.settings.paths.root / "dev/nvidiactl"
    denied = nvml.code == NO_PERMISSION
    if denied or (nvml.state == "reduced" and not os.access(control, os.R_OK | os.W_OK)):
        evidence = nvml.detail if denied else f"{control} is missing or cannot be opened"
        advice = "In a pod, use the privileged variant of the manifests."
        yield problem("nvidia-device-nodes", evidence, "nvidia-modprobe -c 0; ls -l /dev/nvidia*", advice)
    if nvml.state == "reduced" and not denied:
        fix = "reboot" if nvml.code == MISMATCH else "modprobe nvidia; ldconfig -p | grep libnvidia-ml"
        yield problem("nvml", nvml.detail, fix, "In a pod, mount the driver's root and pass --driver-root.")
    evidence = f"handles, memory and MIG of {some(gpus)} are unchecked: {nvml.detail}"
    yield unknown("nvml-checks", evidence, "nvidia-smi -q")


def _names(survey: Survey) -> Iterator[Result]:
    for resource in survey.status.resources:
        device = resource.devices[0]
        if resource.name == device.default_name and resource.name.endswith(f"/{device.pci_id}"):
            evidence = f"pci.ids has no name for 10de:{device.pci_id}, so the resource is {resource.name}"
            advice = "A newer pci.ids would rename it. To fix the name for good, give it a pool in the configuration."
            yield problem("hex-name", evidence, "update-pciids", advice)


def _domains(survey: Survey) -> Iterator[Result]:
    for found in (found for device in survey.status.devices for found in device.findings):
        if found.reason == reasons.PCI_DOMAIN:
            yield problem(found.reason, found.message, fix_for(found, survey.snapshot), found.remedy)


def _kubelet(survey: Survey) -> Iterator[Result]:
    socket = survey.settings.plugin_dir / KUBELET_SOCKET
    if socket.parent.is_dir() and not os.access(socket.parent, os.R_OK | os.X_OK):
        yield unknown("kubelet", f"no permission on {socket.parent}", "sudo deviceplugin doctor")
    elif not files.accepts_connections(socket):
        advice = "If the kubelet has another root directory, pass --plugin-dir."
        yield problem("kubelet", f"nothing listens on {socket}", "systemctl restart kubelet", advice)
    elif survey.from_daemon:
        for resource in survey.status.resources:
            if resource.problem and resource.problem_code != OTHER_PLUGIN:
                yield problem(
                    "kubelet",
                    f"{resource.name}: {resource.problem}",
                    "journalctl -u kubelet | grep -i plugin",
                )


def _other_plugins(survey: Survey) -> Iterator[Result]:
    """From the kubelet's checkpoint. Asking a plugin for its list could rob the kubelet of an update."""
    plugin_dir = survey.settings.plugin_dir
    if not os.access(plugin_dir, os.R_OK | os.X_OK):
        yield unknown("other-plugin", f"{plugin_dir} cannot be read")
        return
    others = [name for name in sysfs.names(plugin_dir) if name != KUBELET_SOCKET and not sockets.is_ours(name)]
    live = {name for name in others if files.accepts_connections(plugin_dir / name)}
    if not live:
        return
    ours = {resource.name for resource in survey.status.resources}
    for name in sorted(ours):
        for socket in live.intersection(sockets.rival_names(name)):
            yield _conflict(f"another plugin serves {name} on {socket}", plugin_dir)
    try:
        registered = checkpoint.registered_devices(checkpoint.read(plugin_dir))
    except (OSError, checkpoint.CheckpointError) as error:
        yield unknown("other-plugin", f"the kubelet's checkpoint cannot be read: {cause(error)}")
        return
    devices = survey.status.devices
    for name, ids in sorted(registered.items()):
        by_group = live.intersection(sockets.rival_names(name))  # other plugins' numbers are not groups
        shared = [one.id for one in devices if one.id in ids or (by_group and one.iommu_group in ids)]
        if name not in ours and shared:
            yield _conflict(f"another plugin offers {some(shared)} as {name}", plugin_dir)
        elif name in ours and (strangers := sorted(one for one in ids if one.startswith(("GPU-", "MIG-")))):
            yield _conflict(f"NVIDIA's container plugin also serves {name}, with {some(strangers)}", plugin_dir)


def _conflict(evidence: str, plugin_dir: Path) -> Result:
    advice = "Remove that plugin from this node, or set externalResourceProvider: true in KubeVirt's CR."
    return problem("other-plugin", evidence, f"ss -xlp | grep {shlex.quote(plugin_dir.name)}", advice)


def _daemon(survey: Survey) -> Iterator[Result]:
    fixes = {
        "config": "deviceplugin config check",
        "state": f"df {shlex.quote(str(survey.settings.state_dir))}",
    }
    for name, fix in fixes.items():
        if (source := _source(survey, name)).state == "reduced":
            yield problem(name, source.detail, fix)
    if (sysfs_source := _source(survey, "sysfs")).state == "reduced":
        yield unknown("sysfs", sysfs_source.detail)
    for caution in survey.status.config_warnings:
        yield problem("config", caution, fixes["config"])


_CHECKS: dict[str, Callable[[Survey], Iterator[Result]]] = {
    "iommu": _iommu,
    "devices": _devices,
    "boot-display": _boot_display,
    "vgpu-manager": _vgpu_manager,
    "nvml": _nvml,
    "hex-name": _names,
    "pci-domain": _domains,
    "kubelet": _kubelet,
    "other-plugin": _other_plugins,
    "config-and-state": _daemon,
}


def _run(name: str, survey: Survey) -> Iterator[Result]:
    try:
        yield from _CHECKS[name](survey)
    except OSError as error:
        yield unknown(name, f"cannot read {error.filename or 'the host'}: {cause(error)}")


def examine(survey: Survey) -> list[Result]:
    return [result for name in _CHECKS for result in list(_run(name, survey)) or [Result(name, "ok")]]

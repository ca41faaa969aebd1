"""Why a card on NVIDIA's driver has no vGPU types: each prerequisite in NVIDIA's guides that the host can show."""

import re

from deviceplugin import files
from deviceplugin.api import reasons
from deviceplugin.doctor.platform import Advice, enable_iommu, read_text
from deviceplugin.doctor.situation import Situation
from deviceplugin.host.processes import VGPU_MANAGER, Processes
from deviceplugin.host.snapshot import NVIDIA_DRIVER, Function
from deviceplugin.text import some

# RTX A6000, A5000 and A5500, A40, RTX 6000, 5000 and 5880 Ada, L40, L40S, L20 and RTX PRO 6000.
_HAVE_DISPLAY_MODES = {"2230", "2231", "2233", "2235", "26b1", "26b2", "26b3", "26b5", "26b9", "26ba", "2bb5"}
_HAVE_A_COMPUTE_MODE = {"13f2", "13f3"}  # Tesla M60 and M6
_COMPUTE_CHIP = re.compile(r"G[AHB]1[01][02]\b")  # A100, A30, H100, H200 and B200, as pci.ids names them
_NOT_VGA = "0302"
_VF_BARS = slice(7, 13)  # rows of `resource`
_EXCLUDE = "If containers use it, exclude it."


def why_no_vgpu(case: Situation) -> Advice | None:
    """The first cause that applies, or None if the host shows none."""
    gpu = case.gpu
    if gpu is None:
        return None
    return _of_the_model(case, gpu) or _of_the_driver(case) or _of_the_firmware(case, gpu) or _of_the_types(case, gpu)


def _of_the_model(case: Situation, gpu: Function) -> Advice | None:
    if "GeForce" in (case.card.identity.model or ""):
        return Advice(advice=f"GeForce cards cannot host vGPUs, and can only be passed through. {_EXCLUDE}")
    if gpu.pci_id in _HAVE_DISPLAY_MODES and not gpu.sriov_capable and gpu.pci_class != _NOT_VGA:
        return Advice(
            advice="Its display outputs are on, which hides SR-IOV. For vGPUs, turn them off with NVIDIA's "
            f"displaymodeselector, after checking that the server supports that, and reboot. {_EXCLUDE}"
        )
    if gpu.pci_id in _HAVE_A_COMPUTE_MODE and gpu.pci_class == _NOT_VGA:
        return Advice(
            advice=f"It is in compute mode. vGPUs need graphics mode, which NVIDIA's gpumodeswitch sets. {_EXCLUDE}"
        )
    return None


def _hosts(case: Situation) -> list[Function]:
    """The other cards that have vGPU types."""
    functions = case.survey.snapshot.functions
    hosting = {one.card for one in functions.values() if one.mdev_capable or one.vgpu_type is not None}
    return [functions[card] for card in sorted(hosting - {case.address}) if card in functions]


def _has_vgpu_driver(case: Situation) -> bool | None:
    modules = case.survey.settings.paths.sys / "module"
    if _hosts(case) or files.exists(modules / "nvidia_vgpu_vfio"):
        return True
    return False if files.exists(modules / "nvidia") else None


def _of_the_driver(case: Situation) -> Advice | None:
    if _has_vgpu_driver(case) is not False:
        return None
    paths = case.survey.settings.paths
    is_installed = case.host.root and files.exists(case.host.root / "usr/bin" / VGPU_MANAGER)
    if not (is_installed or VGPU_MANAGER in Processes(paths.proc).commands().values()):
        return Advice(
            advice="The nvidia_vgpu_vfio module is not loaded, so this is probably NVIDIA's driver for containers or "
            f"guests. {_EXCLUDE} For vGPUs, install NVIDIA's vGPU host driver in its place."
        )
    words = "The vGPU host driver is installed, but its module nvidia_vgpu_vfio is not loaded."
    if read_text(paths.sys / "module/module/parameters/sig_enforce") == "Y":
        words += " This kernel loads only signed modules, as under Secure Boot."
    return Advice("" if case.host.operator else "modprobe nvidia_vgpu_vfio", words)


def _of_the_firmware(case: Situation, gpu: Function) -> Advice | None:
    if not gpu.sriov_capable:
        return None
    if gpu.group is None:
        return enable_iommu(case.host)
    if len(case.own) > len(case.physical):
        return None
    directory = case.survey.settings.paths.pci_devices / gpu.address
    windows = [row.split() for row in (read_text(directory / "resource") or "").splitlines()[_VF_BARS]]
    if any(int(start, 16) == 0 < int(end, 16) for start, end, _ in windows):
        return Advice(
            advice="The kernel found no memory window for its VFs. Enable SR-IOV and Above 4G decoding in the "
            "firmware, or boot with pci=realloc."
        )
    if read_text(directory / "ari_enabled") == "0":
        return Advice(
            advice="ARI is off on its slot, so its VFs have no addresses. Enable SR-IOV and ARI in the firmware."
        )
    return None


def _of_the_types(case: Situation, gpu: Function) -> Advice | None:
    vfs = [one for one in case.own if one.physfn]
    if not _has_vgpu_driver(case) or (gpu.sriov_capable and not vfs):
        return None
    if any(found.reason == reasons.MIG_NO_INSTANCES for found in case.card.findings):
        return Advice(advice="MIG is on, and it has types only once it has GPU instances.")
    if vfs and not any(vf.driver == NVIDIA_DRIVER for vf in vfs):
        drivers = some(sorted({vf.driver or "no driver" for vf in vfs}))
        return Advice(
            advice=f"Its VFs are on {drivers}, and have types only on nvidia. Enable them with sriov-manage, not "
            "sriov_numvfs, and keep vfio-pci.ids= from naming this model."
        )
    others = _hosts(case)
    said = (
        f"The vGPU host driver serves {some(one.address for one in others)}"
        if others
        else "The vGPU host driver is loaded"
    )
    if twins := [one.address for one in others if one.model == gpu.model]:
        words = f"{said}, and {twins[0]} is the same model. So MIG is on here, or nvidia-vgpud ran before it was ready."
    elif _COMPUTE_CHIP.match(case.card.identity.model or ""):
        words = (
            f"{said}, but has no types for this compute GPU. Only the host driver of NVIDIA AI Enterprise has those."
        )
    else:
        words = (
            f"{said}, but has no types for this card. Its release may not support the model, or nvidia-vgpud failed."
        )
    return Advice("" if case.host.operator else "journalctl -b -t nvidia-vgpud -n 50", f"{words} {_EXCLUDE}")

"""Doctor's check of Fabric Manager, on a node whose NVLink partitions are in use."""

from collections.abc import Iterator

from deviceplugin.api.results import Result, problem, unknown
from deviceplugin.doctor.platform import read_text
from deviceplugin.doctor.survey import Survey
from deviceplugin.host.device import NVSWITCH_CLASS
from deviceplugin.host.fabric import signs
from deviceplugin.host.sysfs import is_vfio_driver
from deviceplugin.text import cause, some

_CHECK = "fabric-manager"
_SET_THE_MODE = "Set FABRIC_MODE=1 and FABRIC_MODE_RESTART=1, and restart Fabric Manager while no VM has a GPU."


def check_fabric(survey: Survey) -> Iterator[Result]:
    paths, source = survey.settings.paths, survey.source(_CHECK)
    switches = [own for own in survey.snapshot.functions.values() if own.pci_class == NVSWITCH_CLASS]
    try:
        has_fabric = bool(switches) or signs.has_switch_bridge(paths, signs.possible_bridges(survey.snapshot))
    except OSError as error:
        yield unknown(_CHECK, cause(error))
        return
    if not has_fabric:
        yield Result(_CHECK, "ok", "not needed: this node has no NVSwitch, and no bridge to one")
        return
    if taken := [own.address for own in switches if is_vfio_driver(own.driver)]:
        evidence = f"the NVSwitches {some(taken)} are on a VFIO driver, so the host's Fabric Manager cannot use them"
        yield problem(_CHECK, evidence, "", "Give them to NVIDIA's driver, or turn nvlink.partitions off.")
    settings = signs.manager_settings(paths, survey.settings.driver_root)
    if settings and (mode := settings.get("FABRIC_MODE", "0")) != "1":
        yield problem(
            _CHECK, f"Fabric Manager has FABRIC_MODE={mode}, and partitions for VMs need 1", "", _SET_THE_MODE
        )
    elif source.state == "reduced":
        yield problem(_CHECK, source.detail, "")
    elif source.state != "working":
        yield unknown(_CHECK, "only the running plugin asks Fabric Manager, and it has not done so")
    elif settings and settings.get("FABRIC_MODE_RESTART") != "1":
        evidence = "without FABRIC_MODE_RESTART=1, a restart of Fabric Manager resets the links of running VMs"
        yield Result(_CHECK, "ok", evidence, advice=_SET_THE_MODE, warning=True)
    if dropped := [str(own.id) for own in survey.status.partitions or () if own.state == "dropped"]:
        yield Result(_CHECK, "ok", f"Fabric Manager has dropped the partitions {some(dropped, 16)}", warning=True)
    where = "on the PCI bus" if switches else "behind a ConnectX bridge, as on a B200"
    version = read_text(paths.sys / "module/nvidia/version") or "the version of the host's Fabric Manager"
    yield Result("guest-driver", "ok", f"the NVSwitches are {where}; a guest's driver must be exactly {version}")

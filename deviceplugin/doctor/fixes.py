"""Commands for callers that have only a snapshot. `advice` is what doctor uses, and knows more."""

from pathlib import Path

from deviceplugin.config.settings import Settings
from deviceplugin.doctor import advice
from deviceplugin.doctor.platform import Family, Host
from deviceplugin.doctor.situation import Situation
from deviceplugin.doctor.survey import Survey
from deviceplugin.host.paths import HostPaths
from deviceplugin.host.snapshot import Snapshot
from deviceplugin.report.status import FindingStatus, Status

_HOST = Host(Family.RED_HAT, intel=True, in_vm=False, operator=False)
_NOWHERE = Path("/nonexistent")
ENABLE_IOMMU = advice.enable_iommu(_HOST).fix


def bind_to_vfio(address: str) -> str:
    return advice.bind_to_vfio(address)


def fix_for(found: FindingStatus, snapshot: Snapshot) -> str:
    """Empty where no command is safe. A snapshot does not say who holds a device: that is the caller's to check."""
    places = dict.fromkeys(("plugin_dir", "state_dir", "pod_resources_socket", "driver_root"), _NOWHERE)
    settings = Settings(paths=HostPaths(_NOWHERE), **places)  # type: ignore[arg-type]
    status = Status("", None, [], [], [], [], [])
    return advice.advise(found, Situation(Survey(settings, snapshot, status, False), _HOST, found.subject)).fix

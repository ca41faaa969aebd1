"""Doctor's checks of the paths that distributions move. The kubelet's socket, CDI and the driver have their own."""

import os
from collections.abc import Iterator
from pathlib import Path

from deviceplugin import files
from deviceplugin.doctor.platform import read_text
from deviceplugin.doctor.result import Result
from deviceplugin.doctor.survey import Survey
from deviceplugin.kubelet.contract import KUBELET_SOCKET

_IN_MEMORY = ("tmpfs", "ramfs")


def check_paths(survey: Survey) -> Iterator[Result]:
    settings = survey.settings
    socket = settings.pod_resources_socket
    # The GPU Operator's pod has no such mount. The chart's makes an empty directory if the path is wrong.
    if socket.parent.is_dir() and not files.exists(socket) and files.exists(settings.plugin_dir / KUBELET_SOCKET):
        evidence = f"the kubelet runs, but has no socket at {socket}, so the holders may be stale"
        advice = "Set the chart's kubeletRoot, or --kubelet-root, to the kubelet's --root-dir."
        yield Result("kubelet-root", "problem", evidence, "ss -xlp | grep pod-resources", advice)
    if (kind := _file_system(settings.paths.proc, settings.state_dir)) in _IN_MEMORY:
        evidence = f"{settings.state_dir} is on {kind}, so a reboot would lose the cordons and the known cards"
        yield Result("state-dir", "problem", evidence, advice="Set the chart's stateDir, or --state-dir, to a disk.")


def _file_system(proc: Path, directory: Path) -> str | None:
    with files.unless_absent():
        device = directory.stat().st_dev
        for mount in (read_text(proc / "self/mountinfo") or "").splitlines():
            if mount.split()[2:3] == [f"{os.major(device)}:{os.minor(device)}"]:
                return next(iter(mount.partition(" - ")[2].split()), None)
    return None

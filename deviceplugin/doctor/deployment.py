"""Doctor's checks of the deployment: the paths that distributions move, and what DRA needs."""

import os
from collections.abc import Iterator
from pathlib import Path

from deviceplugin import files
from deviceplugin.api.results import Result
from deviceplugin.api.status import OVER_DRA
from deviceplugin.doctor.platform import read_text
from deviceplugin.doctor.survey import Survey
from deviceplugin.host.container_runtime import cdi_support
from deviceplugin.kubelet.sockets import KUBELET_SOCKET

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


_WAY_OUT = (
    "Until it can, pods with a claim stay Terminating. Check the chart's kubeletRoot. If DRA was removed from the "
    "deployment too early, deploy it again with `dra: []`, and wait until status shows no dra: resource."
)


def check_cdi(survey: Survey) -> Iterator[Result]:
    if not any(resource.name.startswith(OVER_DRA) for resource in survey.status.resources):
        yield Result("cdi", "ok", "not needed: no card is served over DRA")
        return
    own = survey.settings
    cdi = cdi_support(survey.status.container_runtime, own.paths, own.cdi_dir, own.runtime_config)
    if cdi.works is None:
        evidence = f"{cdi.evidence}; without CDI, a pod with a claim gets no device"
        yield Result("cdi", "unknown", evidence, advice=cdi.advice)
    else:
        yield Result("cdi", "ok" if cdi.works else "problem", cdi.evidence, advice=cdi.advice)


def check_driver(survey: Survey) -> Iterator[Result]:
    if (driver := survey.source("dra")).state == "reduced":
        yield Result("dra", "problem", driver.detail, advice=_WAY_OUT if driver.code == "no-registry" else "")
    if (slices := survey.source("dra-slices")).state == "reduced":
        yield Result(slices.source, "problem", slices.detail, advice="Deploy with the chart, or manifests/dra.")

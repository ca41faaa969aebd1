"""Whether the container runtime does CDI. One that does not starts a DRA pod with no device, and no error."""

import contextlib
import re
import tomllib
from collections.abc import Iterator

from deviceplugin.doctor.result import Result, unknown
from deviceplugin.doctor.survey import Survey
from deviceplugin.files import read_regular
from deviceplugin.host.writer.programs import roots
from deviceplugin.model import OVER_DRA

_HARM = "a pod with a claim starts with no device and no error"
_LOOK = "containerd config dump | grep enable_cdi"
_CRI_PLUGINS = ("io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime")


def check_cdi(survey: Survey) -> Iterator[Result]:
    runtime = survey.status.container_runtime
    if not any(resource.name.startswith(OVER_DRA) for resource in survey.status.resources):
        yield Result("cdi", "ok", "not needed: no card is served over DRA")
    elif (match := re.match(r"(containerd|cri-o)://v?([0-9]+)\.([0-9]+)\.([0-9]+)", runtime)) is None:
        yield unknown("cdi", f"the runtime ({runtime or 'not known yet'}) may have no CDI; if so, {_HARM}")
    elif match[1] == "containerd":
        version, enabled = tuple(map(int, match.groups()[1:])), _setting(survey)
        if version < (1, 7, 2):
            yield Result("cdi", "problem", f"{runtime} has no CDI, so {_HARM}", advice="Upgrade to 1.7.2 or later.")
        elif enabled is False:
            advice = "Set enable_cdi = true for its CRI plugin, and restart it."
            yield Result("cdi", "problem", f"containerd's configuration has CDI off, so {_HARM}", _LOOK, advice)
        elif enabled is None and version < (2,):
            yield unknown("cdi", f"{runtime} has CDI off by default; unless it is on, {_HARM}", _LOOK)


def _setting(survey: Survey) -> bool | None:
    """None unless its usual file can be read and says so. Another file may set what that one leaves out."""
    for root in roots(survey.settings.paths, survey.settings.driver_root):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            text = read_regular(root / "etc/containerd/config.toml", 1 << 20).decode()
            plugins = tomllib.loads(text).get("plugins", {})
            said = (plugins.get(name, {}).get("enable_cdi") for name in _CRI_PLUGINS)
            return next((bool(one) for one in said if one is not None), None)
    return None

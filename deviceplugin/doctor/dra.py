"""Doctor's checks of what DRA needs of the node."""

from collections.abc import Iterator

from deviceplugin.doctor.result import Result
from deviceplugin.doctor.survey import Survey
from deviceplugin.host.container_runtime import cdi_support
from deviceplugin.model import OVER_DRA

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

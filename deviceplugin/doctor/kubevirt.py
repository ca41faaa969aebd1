"""KubeVirt's `permittedHostDevices` for one node: what it needs there, and what is wrong with an existing list."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from deviceplugin.doctor.kubevirt_check import Nodes, check_cr
from deviceplugin.doctor.kubevirt_cr import HCO_V1BETA1, KUBEVIRT, Cr, read_crs
from deviceplugin.doctor.kubevirt_cr import NotKubeVirtConfig as NotKubeVirtConfig
from deviceplugin.doctor.kubevirt_patch import merged, needed
from deviceplugin.doctor.result import Result
from deviceplugin.report.status import Status


def patch(status: Status, hyperconverged: bool) -> dict[str, Any]:
    """A merge patch for a CR that has no list yet."""
    return merged(Cr(HCO_V1BETA1 if hyperconverged else KUBEVIRT, {}), needed([status]))


def repeated_selectors(status: Status) -> list[str]:
    return [selector for selector, uses in Counter(entry.selector for entry in needed([status])).items() if uses > 1]


def check(status: Status, documents: object, labels: Mapping[str, str] | None = None) -> list[Result]:
    return check_all(read_crs(documents), Nodes([(status, labels)]))


def check_all(crs: Iterable[Cr], nodes: Nodes) -> list[Result]:
    results = dict.fromkeys(result for cr in crs for result in check_cr(cr, nodes))
    return list(results) or [Result("permitted-host-devices", "ok")]

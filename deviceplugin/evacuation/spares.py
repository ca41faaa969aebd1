"""Where a VM could start again. It goes by GPUs, labels, taints and disks, and not by CPU or memory."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from http import HTTPStatus
from operator import attrgetter
from typing import NamedTuple

from deviceplugin.api.status import DeviceState, Status
from deviceplugin.fleet.kubectl import Api, ClusterError, Json
from deviceplugin.fleet.poll import Answer
from deviceplugin.fleet.views import answered
from deviceplugin.kubevirt.objects import at, condition_of, path_of

_Terms = Sequence[Json]  # of a node selector; a node must fit one


class Spares:
    """The free devices of the nodes that answered, less those that have been spent."""

    def __init__(self, answers: Sequence[Answer]) -> None:
        self._nodes = {node: list(_units(status)) for node, status in answered(answers)}

    def has(self, node: str, needs: Mapping[str, int]) -> bool:
        return _take(copy.deepcopy(self._nodes.get(node, [])), needs)

    def spend(self, node: str, needs: Mapping[str, int]) -> None:
        _take(self._nodes.get(node, []), needs)


class _Unit(NamedTuple):
    """An IOMMU group, which serves only one VM, or a card on demand, which gives only one resource at a time."""

    free: dict[str, int]
    is_shared: bool


def _units(status: Status) -> Iterator[_Unit]:
    on_demand = {card.address: card.on_demand for card in status.cards if card.on_demand is not None}
    yield from (_Unit(dict(free), True) for free in on_demand.values())
    for resource in filter(attrgetter("registered"), status.resources):
        free = (own for own in resource.devices if own.state == DeviceState.FREE and own.gpu not in on_demand)
        yield from (
            _Unit({resource.name: n}, False) for n in Counter(own.iommu_group or own.id for own in free).values()
        )


def _take(units: list[_Unit], needs: Mapping[str, int]) -> bool:
    """Returns whether there were enough. It does not know what the node would choose, so the largest go first."""
    lacking = dict(needs)
    for name in needs:
        for free, is_shared in sorted(units, key=lambda unit: -unit.free.get(name, 0)):
            if (there := free.get(name, 0)) and lacking[name] > 0:
                free.clear()
                free[name] = max(there - lacking[name], 0) * is_shared
                lacking[name] -= there
    return all(count <= 0 for count in lacking.values())


def is_ready(node: Json) -> bool:
    return condition_of(node, "Ready").get("status") == "True"


async def nodes_for(api: Api, pod: Json, nodes: Iterable[Json]) -> list[str]:
    """The names of those on which the scheduler could put a pod like this one."""
    spec = pod["spec"]
    affinity = at(
        spec, "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution", "nodeSelectorTerms"
    )
    demands = [*filter(None, [affinity]), *await _of_its_disks(api, pod)]
    return [
        node["metadata"]["name"]
        for node in nodes
        if is_ready(node)
        and not at(node, "spec", "unschedulable")
        and (spec.get("nodeSelector") or {}).items() <= (at(node, "metadata", "labels") or {}).items()
        and all(_tolerates(spec.get("tolerations") or (), taint) for taint in at(node, "spec", "taints") or ())
        and all(any(_fits(node, term) for term in terms) for terms in demands)
    ]


async def _of_its_disks(api: Api, pod: Json) -> list[_Terms]:
    """A disk that cannot be looked up may be a local one."""
    stays = [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [pod["spec"]["nodeName"]]}]}]
    demands: list[_Terms] = []
    for name in filter(
        None, (at(own, "persistentVolumeClaim", "claimName") for own in pod["spec"].get("volumes") or ())
    ):
        try:
            claim = await api.find(path_of("", pod["metadata"]["namespace"], "persistentvolumeclaims", name))
            bound_to = at(claim, "spec", "volumeName")
            volume = await api.find(f"/api/v1/persistentvolumes/{bound_to}") if bound_to else None
        except ClusterError as error:
            if error.code != HTTPStatus.FORBIDDEN:
                raise
            volume = None
        demands += filter(
            None, [at(volume, "spec", "nodeAffinity", "required", "nodeSelectorTerms") if volume else stays]
        )
    return demands


def _tolerates(tolerations: Iterable[Json], taint: Json) -> bool:
    return taint["effect"] == "PreferNoSchedule" or any(
        own.get("key", "") in ("", taint["key"])
        and own.get("effect", "") in ("", taint["effect"])
        and (own.get("operator") == "Exists" or own.get("value", "") == taint.get("value", ""))
        for own in tolerations
    )


def _fits(node: Json, term: Json) -> bool:
    labels, fields = at(node, "metadata", "labels") or {}, {"metadata.name": node["metadata"]["name"]}
    tests = [(labels, test) for test in term.get("matchExpressions") or ()]
    tests += [(fields, test) for test in term.get("matchFields") or ()]
    return bool(tests) and all(
        _holds(own.get(test["key"]), test["operator"], test.get("values") or ()) for own, test in tests
    )


def _holds(value: str | None, operator: str, values: Sequence[str]) -> bool:
    if operator in ("Gt", "Lt"):
        is_numeric = value is not None and value.isdecimal() and values[0].isdecimal()
        return is_numeric and (int(value or 0) - int(values[0])) * (1 if operator == "Gt" else -1) > 0
    is_there = value is not None
    return {"In": value in values, "NotIn": value not in values, "Exists": is_there, "DoesNotExist": not is_there}[
        operator
    ]

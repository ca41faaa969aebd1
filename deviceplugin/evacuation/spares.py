"""Where a VM could start again. It goes by GPUs, labels, taints and disks, and not by CPU or memory."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from http import HTTPStatus

from deviceplugin.api.status import DeviceState
from deviceplugin.fleet.kubectl import Api, ClusterError, Json
from deviceplugin.fleet.poll import Answer
from deviceplugin.fleet.views import answered
from deviceplugin.kubevirt.objects import at, condition_of, path_of

_Terms = Sequence[Json]  # of a node selector; a node must fit one


class Spares:
    """The free devices of the nodes that answered, less those that have been spent."""

    def __init__(self, answers: Sequence[Answer]) -> None:
        # By node and resource: the size of each IOMMU group, since a group serves only one VM.
        self._groups: dict[tuple[str, str], list[int]] = {}
        for node, status in answered(answers):
            for resource in status.resources:
                free = (own for own in resource.devices if own.state == DeviceState.FREE and resource.registered)
                self._groups[node, resource.name] = sorted(Counter(own.iommu_group or own.id for own in free).values())

    def has(self, node: str, needs: Mapping[str, int]) -> bool:
        return all(sum(self._groups.get((node, name), ())) >= count for name, count in needs.items())

    def spend(self, node: str, needs: Mapping[str, int]) -> None:
        for name, count in needs.items():
            groups, lacking = self._groups.get((node, name), []), count
            while groups and lacking > 0:
                lacking -= groups.pop()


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

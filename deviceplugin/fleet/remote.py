"""Runs the plugin's own commands in its pods. The API server decides whether the user may."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from deviceplugin.fleet.kubectl import ClusterError, Kubectl
from deviceplugin.fleet.members import Member, Pod
from deviceplugin.fleet.poll import EXECS_AT_ONCE, OnProgress, each

_T = TypeVar("_T")


def serving_pod(member: Member) -> Pod:
    if not (member.pods and member.pods[0].running):
        raise ClusterError(f"no pod of the plugin is running on {member.name}")
    return member.pods[0]


async def ask_all(
    kubectl: Kubectl,
    members: Sequence[Member],
    arguments: Sequence[str],
    kind: type[_T],
    deadline: float,
    progress: OnProgress,
    stdin_for: Callable[[Member], bytes | None] = lambda _: None,
) -> dict[str, _T | ClusterError]:
    """Each node's JSON output, or why there is none."""

    async def ask(member: Member) -> _T | ClusterError:
        try:
            pod = serving_pod(member)
            return await kubectl.ask(pod.namespace, pod.name, arguments, kind, deadline, stdin_for(member))
        except ClusterError as error:
            return error

    return dict(zip((one.name for one in members), await each(members, ask, progress, EXECS_AT_ONCE), strict=True))

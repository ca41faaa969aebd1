"""Runs the plugin's own commands in its pods. The API server decides whether the user may."""

from collections.abc import Sequence
from typing import TypeVar

import msgspec

from deviceplugin.fleet.kubectl import ClusterError, Kubectl, Ran
from deviceplugin.fleet.members import Member
from deviceplugin.fleet.poll import Progress, each

_T = TypeVar("_T")

_AT_ONCE = 16  # each is a kubectl process


async def run_on(
    kubectl: Kubectl, member: Member, arguments: Sequence[str], deadline: float, stdin: bytes | None = None
) -> Ran:
    if not (member.pods and member.pods[0].running):
        raise ClusterError(f"no pod of the plugin is running on {member.name}")
    pod = member.pods[0]
    return await kubectl.run(pod.namespace, pod.name, ["deviceplugin", *arguments], stdin, deadline)


async def ask_all(
    kubectl: Kubectl,
    members: Sequence[Member],
    arguments: Sequence[str],
    kind: type[_T],
    deadline: float,
    progress: Progress,
    stdin: bytes | None = None,
) -> dict[str, _T | ClusterError]:
    """Each node's JSON output, or why there is none."""

    async def ask(member: Member) -> _T | ClusterError:
        try:
            ran = await run_on(kubectl, member, [*arguments, "--output=json"], deadline, stdin)
            return msgspec.json.decode(ran.output, type=kind)
        except ClusterError as error:
            return error
        except msgspec.DecodeError as error:
            return ClusterError(ran.complaint[:300] or f"an answer that cannot be read: {error}")

    return dict(zip((one.name for one in members), await each(members, ask, progress, _AT_ONCE), strict=True))

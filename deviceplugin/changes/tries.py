"""How one card's tries follow each other: roll back, back off, give up, and name who keeps undoing the work."""

import contextlib
from pathlib import Path

from deviceplugin.api.saved import Target, Work
from deviceplugin.changes.facts import Facts
from deviceplugin.changes.runner import HEAD_START, TRIES, retry_after
from deviceplugin.host import sysfs
from deviceplugin.host.paths import HostPaths
from deviceplugin.host.processes import Processes
from deviceplugin.host.writer.programs import roots

MAX_BATCHES = 12  # in one try; MIG from passthrough takes four
_RIVAL_WINDOW = 3600.0


def note_difference(work: Work, card: Facts, now: float) -> None:
    """A card that was removed and has returned has lost its set-up with nobody's help."""
    if work.reached == card.gpu.inode:
        work.undone = [*(at for at in work.undone if now - at < _RIVAL_WINDOW), now]
    work.reached = None


def has_rival(work: Work) -> bool:
    return len(work.undone) >= TRIES


def has_given_up(work: Work) -> bool:
    """A try that tore nothing down cost nothing, and is repeated for ever: the driver may be late."""
    return work.teardowns >= TRIES


def aim(work: Work | None, goal: Target) -> Target:
    """While it rolls back, that is what the card was before."""
    return work.before if work and work.rolling_back and work.before else goal


def begin(work: Work, card: Facts, now: float) -> None:
    work.active, work.before, work.next_at = True, card.as_target(), now + HEAD_START
    work.torn_down = work.rolling_back = False
    work.batches = 0


def succeed(work: Work, card: Facts) -> None:
    work.reached = card.gpu.inode if work.batches else work.reached
    work.active, work.problem, work.failures, work.teardowns = False, "", 0, 0


def fail(work: Work, why: str, first_wait: float, now: float) -> None:
    if work.rolling_back:
        end(work, f"{work.problem}. The way back failed too: {why}", first_wait, now)
    elif work.torn_down and work.before:
        work.rolling_back, work.problem, work.batches = True, why, 0
    else:
        end(work, why, first_wait, now)


def end(work: Work, problem: str, first_wait: float, now: float) -> None:
    work.active, work.rolling_back, work.problem = False, False, problem
    work.next_at = now + retry_after(work.failures, first_wait)
    work.failures += 1
    work.teardowns += work.torn_down


# As in /proc/PID/comm.
_MANAGERS = {
    "vfio-manage": "the GPU Operator's vfio-manager",
    "nvidia-k8s-vgpu": "the GPU Operator's vgpu-device-manager",
}
_KUBEVIRT = "KubeVirt, which deletes mdevs of a type that its CR does not list"


def likely_rival(paths: HostPaths, driver_root: Path, card: Facts) -> str:
    with contextlib.suppress(OSError):
        for root in roots(paths, driver_root):
            overrides, definitions = (sysfs.name_set(root / "etc" / name) for name in ("driverctl.d", "mdevctl.d"))
            if any(f"pci-{address}" in overrides for address in card.seen.functions):
                return "driverctl, which has an override for it"
            if definitions & card.seen.functions.keys():
                return "mdevctl, which has definitions for it"
        for command in Processes(paths.proc).commands().values():
            if command in _MANAGERS:
                return _MANAGERS[command]
    return _KUBEVIRT if any(one.mdev_capable for one in card.parents) else "the GPU Operator, or a script on the node"

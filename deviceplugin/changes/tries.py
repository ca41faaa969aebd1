"""How one card's tries follow each other: roll back, back off, give up, and name who keeps undoing the work."""

import contextlib
from pathlib import Path

from msgspec.structs import replace

from deviceplugin.api.saved import Target, Work
from deviceplugin.changes.facts import VGPU, Facts
from deviceplugin.changes.runner import HEAD_START, TRIES, retry_after
from deviceplugin.host import sysfs
from deviceplugin.host.paths import HostPaths
from deviceplugin.host.processes import Processes
from deviceplugin.host.writer.programs import roots

MAX_BATCHES = 12  # in one try; MIG from passthrough takes four
_RIVAL_WINDOW = 3600.0


def note_difference(work: Work, card: Facts, driver_load: str, now: float) -> None:
    """A card that has been removed, or whose driver has been loaded again, has lost its set-up to no rival."""
    if (work.reached, work.driver_load) == (card.gpu.inode, driver_load):
        work.undone = [*(at for at in work.undone if now - at < _RIVAL_WINDOW), now]
    work.reached = None


def has_rival(work: Work) -> bool:
    return len(work.undone) >= TRIES


def has_given_up(work: Work) -> bool:
    """A try that tore nothing down cost nothing, and is repeated for ever: the driver may be late."""
    return work.teardowns >= TRIES


def aim(work: Work) -> Target:
    leaves_vgpus = work.is_committed and work.before is not None and work.before.use == VGPU
    return replace(work.goal, ends_mig=True) if leaves_vgpus else work.goal


def begin(work: Work, now: float) -> None:
    work.active, work.next_at, work.batches = True, now + HEAD_START, 0
    work.torn_down = work.rolling_back = work.confined = False


def succeed(work: Work, card: Facts, driver_load: str) -> None:
    if work.active and work.batches:
        work.reached, work.driver_load = card.gpu.inode, driver_load
    work.active, work.problem, work.failures, work.teardowns, work.has_stopped_rule = False, "", 0, 0, False


def turn_back(work: Work, why: str) -> None:
    work.rolling_back, work.problem, work.batches = True, why, 0


def fail(work: Work, why: str, may_pass: bool, first_wait: float, now: float) -> None:
    """A card that has lost nothing stays as far as it has come, if the failure `may_pass`."""
    if work.rolling_back:
        end(work, f"{work.problem}. The way back failed too: {why}", first_wait, now)
    elif work.batches and (work.torn_down or work.confined or not may_pass):
        turn_back(work, why)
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

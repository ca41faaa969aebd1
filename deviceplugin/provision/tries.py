"""How one card's tries follow each other: roll back, back off, give up. It owns the fields of `Work`."""

from deviceplugin.api.saved import Target, Work
from deviceplugin.provision.facts import Facts

TRIES = 3
MAX_BATCHES = 12  # in one try; MIG from passthrough takes four
_GROWTH, _MAX_BACKOFF = 3, 300.0
_RIVAL_WINDOW = 3600.0
_HEAD_START = 1.0  # for udev, or an operator who is at work by hand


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
    work.active, work.before, work.next_at = True, card.as_target(), now + _HEAD_START
    work.torn_down = work.rolling_back = False
    work.batches = 0


def succeed(work: Work, card: Facts) -> None:
    work.reached = card.gpu.inode if work.batches else work.reached
    work.active, work.problem, work.failures, work.teardowns = False, "", 0, 0


def fail(work: Work, why: str, backoff: float, now: float) -> None:
    if work.rolling_back:
        end(work, f"{work.problem}. The way back failed too: {why}", backoff, now)
    elif work.torn_down and work.before:
        work.rolling_back, work.problem, work.batches = True, why, 0
    else:
        end(work, why, backoff, now)


def end(work: Work, problem: str, backoff: float, now: float) -> None:
    work.active, work.rolling_back, work.problem = False, False, problem
    work.next_at = now + min(backoff * _GROWTH ** min(work.failures, 10), max(backoff, _MAX_BACKOFF))
    work.failures += 1
    work.teardowns += work.torn_down

"""Drives the writer. There is one at a time on a node, even across restarts."""

from collections.abc import AsyncGenerator, Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import msgspec

from deviceplugin.host.helper import Helper, HelperError
from deviceplugin.host.writer import steps


class Outcome(NamedTuple):
    """At most one of the last three is set."""

    done: int = 0  # steps
    failure: str | None = None
    in_use_by: str | None = None
    surveyed: steps.Surveyed | None = None


class Answering(Protocol):
    def answers(self, arguments: Sequence[str], kind: Any, deadline: float) -> AsyncGenerator[Any]: ...


def writer(state_dir: Path, lock: str = "repair.lock") -> Helper:
    """The lock keeps its name from release 0.1.0, whose repair may be stuck in the kernel still."""
    return Helper("deviceplugin.host.writer", state_dir / lock)


async def give(helper: Answering, order: steps.Order, deadline: float, on_write: Callable[[str], None]) -> Outcome:
    outcome = Outcome()
    try:
        async for answer in helper.answers([msgspec.json.encode(order).decode()], steps.Answer, deadline):
            match answer:
                case steps.Wrote(what):
                    on_write(what)
                case steps.Done():
                    outcome = outcome._replace(done=outcome.done + 1)
                case steps.Failed(why):
                    outcome = outcome._replace(failure=why)
                case steps.InUse(by):
                    outcome = outcome._replace(in_use_by=by)
                case steps.Surveyed():
                    outcome = outcome._replace(surveyed=answer)
    except HelperError as error:
        return Outcome(outcome.done, f"the helper {error}")
    return outcome

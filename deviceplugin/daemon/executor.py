"""Has the writer take steps for provisioning or repair, one order at a time, and tells everyone what it did."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence

from deviceplugin.cards.node import Node
from deviceplugin.config.settings import Settings
from deviceplugin.host.writer.client import Outcome, give, writer
from deviceplugin.host.writer.steps import Step, summary
from deviceplugin.logs import fields
from deviceplugin.provision.orders import order_for
from deviceplugin.report import announcements
from deviceplugin.report.announcements import Event
from deviceplugin.report.telemetry import Telemetry

_log = logging.getLogger(__name__)


class Executor:
    """Whoever finds it `free` may `start` a turn, and keeps the others out until that ends."""

    def __init__(
        self, settings: Settings, node: Node, telemetry: Telemetry, tell: Callable[[Event], None] = lambda _: None
    ) -> None:
        self._settings = settings
        self._node = node
        self._telemetry = telemetry
        self._tell = tell
        self._turn: asyncio.Task[None] | None = None
        self.slot = writer(settings.state_dir)

    @property
    def in_turn(self) -> bool:
        return self._turn is not None and not self._turn.done()

    @property
    def free(self) -> bool:
        return not (self.in_turn or self.slot.busy or self.slot.locked_elsewhere())

    def start(self, turn: Coroutine[None, None, None]) -> None:
        self._turn = asyncio.create_task(turn)
        self._turn.add_done_callback(_log_failure)

    async def read(self, card: str, steps: Sequence[Step] = ()) -> Outcome:
        """Whether the card is free for these steps. With none, it is surveyed."""
        order = order_for(self._settings, self._node, card, steps, only_read=True)
        return await give(self.slot, order, self._node.config.timings.repair_deadline, lambda _: None)

    async def take(self, writer: str, card: str, steps: Sequence[Step]) -> Outcome:
        def on_write(what: str) -> None:
            _log.info("%s: %s", writer, what, extra=fields(device=card))

        order = order_for(self._settings, self._node, card, steps)
        outcome = await give(self.slot, order, self._node.config.timings.repair_deadline, on_write)
        for step in steps[: outcome.done]:
            self._telemetry.stepped(writer, step.kind, "done")
        account = f"{summary(steps[: outcome.done])}: succeeded" if outcome.done else ""
        if outcome.failure and (left := steps[outcome.done :]):
            self._telemetry.stepped(writer, left[0].kind, "failed")
            account = f"{account}; {left[0]}: failed: {outcome.failure}".removeprefix("; ")
        if account:
            self._node.history.note(card, writer, account)
            self._tell(announcements.steps_taken(card, writer, account))
        return outcome


def _log_failure(turn: asyncio.Task[None]) -> None:
    if not turn.cancelled() and turn.exception():
        _log.error("a turn at writing to the host failed", exc_info=turn.exception())

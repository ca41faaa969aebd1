"""The one safety protocol around the writer.

A card's free devices are withdrawn. The runner then waits until nobody holds any part of its IOMMU groups, has the
writer look for a process with the card open, sends NVML away, and saves that a write is coming. It asks the kubelet
once more, and only then writes. The card stays withdrawn until the writer has ended and the card has been read again,
through a restart too, because a write can block in the kernel and take effect much later.

A confined change only adds vGPUs or deletes free ones. The same holds for it, of just the vGPUs that it deletes.
On demand, such a change takes no turn: a pod waits for it, so each card has its own writer and lock.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager

from deviceplugin.api.saved import State
from deviceplugin.api.status import WHOLE_NODE
from deviceplugin.cards.card import Cards
from deviceplugin.cards.observations import Feedback, Noted
from deviceplugin.changes.facts import ON_DEMAND
from deviceplugin.config.schema import Config
from deviceplugin.config.settings import Settings
from deviceplugin.host.nvml.library import find_library
from deviceplugin.host.writer.client import Answering, Outcome, Writers, give, writer
from deviceplugin.host.writer.steps import DeleteVgpu, Order, SetInstances, SetMode, Step, deleted_by, summary
from deviceplugin.logs import fields
from deviceplugin.tasks import backoff
from deviceplugin.telemetry import Telemetry

_log = logging.getLogger(__name__)

TRIES = 3
DRIVER_TAKES = 15.0  # from a step to the types that it brings
HEAD_START = 1.0  # for udev, or an operator who is at work by hand
LOOK_AGAIN = 2.0  # at a process that has the card open
ITS_TURN, STUCK = "its turn", "an earlier write, which is stuck in the kernel"
_GROWTH, _MAX_RETRY = 3, 300.0


def retry_after(earlier_failures: int, first_wait: float) -> float:
    return backoff(earlier_failures, first_wait, _MAX_RETRY, _GROWTH)


def order_for(
    settings: Settings, config: Config, state: State, card: str, steps: Sequence[Step], only_read: bool, confined: bool
) -> Order:
    """To read with no steps is to survey."""
    paths = settings.paths
    may_use_nvml = config.nvml != "off" and not (state.nvml_paused or WHOLE_NODE in state.cordons)
    needs_nvml = not steps or any(isinstance(step, SetMode | SetInstances) for step in steps)
    library = find_library(paths.root, settings.driver_root) if may_use_nvml and needs_nvml else None
    return Order(
        root=str(paths.root),
        dev=str(paths.dev),
        driver_root=str(settings.driver_root),
        card=card,
        steps=tuple(steps),
        library=str(library) if library else None,
        only_look=only_read,
        survey=only_read and not steps,
        confined=confined,
    )


class Runner:
    """Gives one card a turn at a time. `on_steps` gets the card, the policy, and an account of what was done."""

    def __init__(
        self,
        settings: Settings,
        state: State,
        feedback: Feedback,
        telemetry: Telemetry,
        without_nvml: Callable[[], AbstractAsyncContextManager[bool]],
        on_steps: Callable[[str, str, str], None],
    ) -> None:
        self.at_work: str | None = None  # the card whose turn it is
        self.helper = writer(settings.state_dir)
        self._settings = settings
        self._state = state
        self._feedback = feedback
        self._telemetry = telemetry
        self._without_nvml = without_nvml
        self._on_steps = on_steps
        self._turn: asyncio.Task[None] | None = None
        self._ended_at: dict[str, float] = {}  # of the writes whose cards have not been read since
        self._beside_vms: set[str] = set()  # the cards whose vGPUs are being changed on demand

    @property
    def is_stuck(self) -> bool:
        return self.at_work is None and (self.helper.busy or self.helper.locked_elsewhere())

    def writing(self) -> Mapping[str, str]:
        """The cards that a write may still be changing, each with its policy."""
        writing = self._state.boot.writing
        if ended := [card for card in writing.keys() - self._ended_at.keys() if not self._may_be_writing(card)]:
            self._read_again(ended)
        for card in [card for card, at in self._ended_at.items() if self._feedback.was_read_since(card, at)]:
            del writing[card], self._ended_at[card]
            self._state.boot.confined.pop(card, None)
        return dict(writing)

    def is_stuck_on(self, card: str) -> bool:
        is_ours = card == self.at_work or card in self._beside_vms
        return card in self._state.boot.writing and not is_ours and self._may_be_writing(card)

    def _may_be_writing(self, card: str) -> bool:
        boot = self._state.boot
        if boot.writing[card] == ON_DEMAND and card in boot.confined:
            return card in self._beside_vms or writer(self._settings.state_dir, _lock_of(card)).locked_elsewhere()
        return self.at_work is not None or self.is_stuck

    def start(self, card: str, turn: Callable[[], Awaitable[None]]) -> str | None:
        """Returns what it must wait for."""
        if self.at_work or self.is_stuck:
            return ITS_TURN if self.at_work else STUCK

        async def run() -> None:
            try:
                await turn()
            except Exception:
                _log.exception("a turn at writing to the host failed")
            finally:
                self.at_work = None
                self._feedback.tell()

        self.at_work, self._turn = card, asyncio.create_task(run())
        return None

    async def survey(self, card: str) -> Outcome:
        return await self._give(card, (), False, None)

    async def look(self, card: str, steps: Sequence[Step], confined: bool) -> str | None:
        """What these steps would have to wait for, of all that only the writer can see."""
        outcome = await self._give(card, steps, confined, None)
        return outcome.in_use_by or outcome.failure

    async def change(
        self,
        policy: str,
        card: str,
        due: Callable[[Cards], Sequence[Step]],
        intend: Callable[[Sequence[Step]], None],
        confined: bool = False,
    ) -> tuple[Sequence[Step], Outcome]:
        """Within a turn. Returns the steps that were tried, and `in_use_by` for whatever it must wait for.

        `due` is asked again after each wait. What `intend` notes in the state is saved before the first write.
        """
        if not (steps := due(self._feedback.cards)):
            return (), Outcome()
        if waits := await self.look(card, steps, confined):
            return (), Outcome(in_use_by=waits)
        async with self._without_nvml() as has_let_go:
            if not has_let_go:
                return (), Outcome(in_use_by="our NVML helper, which is stuck in the driver")
            intend(steps)
            waits = await self._announce(policy, card, deleted_by(steps) if confined else None)
            if waits or due(self._feedback.cards) != steps:
                return (), Outcome(in_use_by=waits)
            outcome = await self._give(card, steps, confined, policy)
        self._account(policy, card, steps, outcome)
        return steps[: outcome.done + bool(outcome.failure)], outcome

    async def change_vgpus(self, card: str, steps: Sequence[Step], writers: Writers) -> Outcome:
        """On demand. The caller makes one such change to a card at a time."""
        self._beside_vms.add(card)
        try:
            if waits := await self._announce(ON_DEMAND, card, deleted_by(steps)):
                return Outcome(in_use_by=waits)
            outcome = await self._give(card, steps, True, ON_DEMAND, writers.under(_lock_of(card)))
        finally:
            self._beside_vms.remove(card)
            self._read_again([card], [step.id if isinstance(step, DeleteVgpu) else step.words()[1] for step in steps])
        self._account(ON_DEMAND, card, steps, outcome, is_routine=not outcome.failure)
        return outcome

    async def _announce(self, policy: str, card: str, only: tuple[str, ...] | None) -> str | None:
        """Saves that a write is coming, to the card or to `only` these vGPUs. Returns what it must wait for."""
        if only is not None:
            self._state.boot.confined[card] = only
        for key in self._feedback.cards.sharing(card) if only is None else [card]:
            self._state.boot.writing[key] = policy
            self._ended_at.pop(key, None)
        if unsaved := await self._feedback.save():
            return f"its state to be saved ({unsaved})"
        if only != ():  # a new vGPU takes nothing from anyone
            await self._feedback.ask_kubelet()
            self._feedback.refresh()
        cards = self._feedback.cards
        return "the node to be uncordoned" if cards.is_cordoned else cards.who_holds(card, only, policy == ON_DEMAND)

    async def _give(
        self, card: str, steps: Sequence[Step], confined: bool, policy: str | None, helper: Answering | None = None
    ) -> Outcome:
        """With no policy, the writer only reads."""

        def on_write(what: str) -> None:
            _log.info("%s: %s", policy, what, extra=fields(device=card))

        config = self._feedback.cards.config
        order = order_for(self._settings, config, self._state, card, steps, policy is None, confined)
        return await give(helper or self.helper, order, config.timings.repair_deadline, on_write)

    def _account(
        self, policy: str, card: str, steps: Sequence[Step], outcome: Outcome, is_routine: bool = False
    ) -> None:
        for step in steps[: outcome.done]:
            self._telemetry.stepped(policy, step.kind, "done")
        account = f"{summary(steps[: outcome.done])}: succeeded" if outcome.done else ""
        if outcome.failure and (left := steps[outcome.done :]):
            self._telemetry.stepped(policy, left[0].kind, "failed")
            account = f"{account}; {left[0]}: failed: {outcome.failure}".removeprefix("; ")
        if account and not is_routine:  # busy vGPUs must not push faults out of the history
            self._feedback.tell(Noted(card, policy, account))
            self._on_steps(card, policy, account)

    def _read_again(self, cards: Iterable[str], only: Sequence[str] = ()) -> None:
        """A VF's type changes with no event, so each is named."""
        for address in cards:
            self._ended_at[address] = time.monotonic()
            card = self._feedback.cards.by_address.get(address)
            for name in (address, *only) if only else (None, *(card.seen.functions if card else ())):
                self._feedback.reread(name)


def _lock_of(card: str) -> str:
    return f"writer-{card}.lock"

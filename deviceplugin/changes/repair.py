"""Rebinds a passthrough GPU that has returned with no driver, and replugs one that is broken. Three tries each."""

import logging
import time
from collections.abc import Container, Sequence
from itertools import chain

from deviceplugin.addresses import first_function
from deviceplugin.api import reasons
from deviceplugin.api.saved import RepairTries, State
from deviceplugin.cards.card import Card, Cards
from deviceplugin.cards.observations import Feedback
from deviceplugin.changes.runner import HEAD_START, LOOK_AGAIN, TRIES, Runner, retry_after
from deviceplugin.host.sysfs import is_vfio_driver
from deviceplugin.host.writer.steps import Bind, Remove, Rescan, Step
from deviceplugin.logs import fields
from deviceplugin.telemetry import Telemetry

_log = logging.getLogger(__name__)

_CURED_BY_A_REMOVAL = (reasons.RESET_FAILED, reasons.WAKE_FAILED, reasons.AER_FAILED)


class _Forbidden(Exception):
    """The GPU needs repair, but it would not be safe."""


class Repair:
    """Owns the saved tries."""

    def __init__(self, state: State, runner: Runner, feedback: Feedback, telemetry: Telemetry) -> None:
        self._offered, self._tries = state.boot.offered, state.boot.repairs
        self._runner = runner
        self._feedback = feedback
        self._telemetry = telemetry
        self._said: dict[str, str] = {}
        self._needed_since: dict[str, float] = {}

    def allow_more(self, card: str) -> bool:
        """Returns whether any had been used."""
        if not ((tries := self._tries.get(card)) and tries.count):
            return False
        tries.count, tries.next_at = 0, 0.0
        return True

    def consider(self, cards: Cards, writing: Container[str]) -> None:
        for gpu in (
            sorted({first_function(address) for address in self._offered}) if cards.config.repair != "off" else ()
        ):
            if gpu != self._runner.at_work and gpu not in writing and (steps := self._due(cards, gpu)):
                self._schedule(cards, gpu, steps, self._tries.setdefault(gpu, RepairTries()))

    def _due(self, cards: Cards, gpu: str) -> Sequence[Step]:
        card = cards.by_address.get(gpu)
        try:
            if card and (steps := self._steps(card)):
                _require_allowed(cards, card)
                return steps
        except _Forbidden as why:
            self._say(gpu, f"not repairing: {why}")
            return ()
        self._said.pop(gpu, None)
        self._needed_since.pop(gpu, None)
        if card and (function := card.found.card) and function.driver and function.vitals.silent_since is None:
            self._tries.pop(gpu, None)
        return ()

    def _steps(self, card: Card) -> list[Step]:
        offered = {key: was for key, was in sorted(self._offered.items()) if first_function(key) == card.address}
        present = {key: card.seen.functions[key] for key in offered if key in card.seen.functions}
        binds = {key: Bind(key, was.pci_id, was.driver) for key, was in offered.items()}
        bridge, tries = next((was.bridge for was in offered.values()), None), self._tries.get(card.address)
        rescan = [Rescan(bridge, card.address.rpartition(":")[0])] if bridge else []
        if any(own.trouble and own.trouble.vital and not own.trouble.hangs for own in present.values()):
            raise _Forbidden("its driver or group cannot be read")
        findings = chain.from_iterable(card.findings.values())
        is_broken = any(found.reason in _CURED_BY_A_REMOVAL and found.is_hardware_failure for found in findings)
        if any((is_broken or function.vitals.off_bus) and function.driver for function in present.values()):
            own = {
                key: function for key, function in card.seen.functions.items() if first_function(key) == card.address
            }
            for key, function in own.items():
                if function.driver and not is_vfio_driver(function.driver):
                    raise _Forbidden(f"{function.driver} has claimed {key}")
            if not rescan:
                raise _Forbidden("it has no bridge of its own to rescan")
            return [*map(Remove, sorted(own, reverse=True)), *rescan, *binds.values()]
        if tries and tries.removed and not present:
            return [*rescan, *binds.values()]
        # The same inode would mean that someone unbound it on purpose.
        return [binds[key] for key, own in present.items() if own.driver is None and own.inode != offered[key].inode]

    def _schedule(self, cards: Cards, gpu: str, steps: Sequence[Step], tries: RepairTries) -> None:
        now = time.monotonic()
        wait = max(self._needed_since.setdefault(gpu, now) + HEAD_START, tries.next_at) - now
        if cards.config.repair == "dry-run":
            if self._say(gpu, f"dry run: would {', '.join(map(str, steps))}"):
                self._telemetry.repaired("dry-run")
        elif tries.count >= TRIES:
            self._say(gpu, f"gave up repairing after {TRIES} tries; deviceplugin clear allows more")
        elif wait > 0:
            self._feedback.look_again_in(wait)
        else:
            self._runner.start(gpu, lambda: self._try(gpu, tries))

    async def _try(self, gpu: str, tries: RepairTries) -> None:
        before, about = (tries.count, tries.removed), fields(device=gpu, attempt=tries.count + 1)

        def due(cards: Cards) -> Sequence[Step]:
            return self._due(cards, gpu) if cards.config.repair == "on" else ()

        def intend(steps: Sequence[Step]) -> None:
            tries.count += 1
            tries.removed |= any(isinstance(step, Remove) for step in steps)
            _log.warning("repairing: %s", ", ".join(map(str, steps)), extra=about)

        tried, outcome = await self._runner.change("repair", gpu, due, intend)
        self._needed_since.pop(gpu, None)
        if not tried:
            (tries.count, tries.removed), tries.next_at = before, time.monotonic() + LOOK_AGAIN
            if outcome.in_use_by:
                self._say(gpu, f"not repairing: waiting for {outcome.in_use_by}")
            return
        if failure := outcome.failure or (outcome.in_use_by and f"it must wait for {outcome.in_use_by}"):
            _log.error("repair failed: %s", failure, extra=about)
        else:
            _log.info("repair succeeded", extra=about)
        self._telemetry.repaired("failed" if failure else "succeeded")
        tries.next_at = time.monotonic() + retry_after(before[0], self._feedback.cards.config.timings.repair_backoff)

    def _say(self, gpu: str, message: str) -> bool:
        if is_news := self._said.get(gpu) != message:
            self._said[gpu] = message
            _log.warning("%s", message, extra=fields(device=gpu))
        return is_news


def _require_allowed(cards: Cards, card: Card) -> None:
    if holders := cards.who_holds(card.address):
        raise _Forbidden(f"a pod may hold it or its IOMMU group, so it waits for {holders}")
    if card.address in card.cordons or card.excluded:
        raise _Forbidden("it is excluded" if card.excluded else "it is cordoned")
    if reasons.PROVISIONING in card.withheld:
        raise _Forbidden("it is being provisioned")

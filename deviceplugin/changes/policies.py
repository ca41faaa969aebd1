"""What the daemon sees of provisioning, repair and what is made on demand."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from deviceplugin.api.saved import State
from deviceplugin.api.status import SourceState
from deviceplugin.cards.card import Cards
from deviceplugin.cards.observations import Changing, Feedback, Observation
from deviceplugin.changes.provisioning import Provisioning
from deviceplugin.changes.repair import Repair
from deviceplugin.changes.runner import STUCK, Runner
from deviceplugin.config.schema import Config
from deviceplugin.telemetry import Telemetry

if TYPE_CHECKING:
    from deviceplugin.changes.on_demand import OnDemand


class Policies:
    """`wishes` gives them their say in each pass."""

    def __init__(
        self,
        state: State,
        runner: Runner,
        provisioning: Provisioning,
        start_on_demand: Callable[[], "OnDemand"],
        feedback: Feedback,
        telemetry: Telemetry,
    ) -> None:
        self.runner = runner
        self._boot = state.boot
        self._provisioning = provisioning
        self._repair = Repair(state, runner, feedback, telemetry)
        self._start_on_demand = start_on_demand
        self._on_demand: OnDemand | None = None
        self._said = Changing.as_saved(state.boot)
        self._swapped_at = {key: card.replaced_at for key, card in state.cards.items()}

    def wishes(self, cards: Cards) -> list[Observation]:
        for key, card in cards.by_address.items():
            if card.known and self._swapped_at.setdefault(key, 0.0) != card.known.replaced_at:
                self._swapped_at[key] = card.known.replaced_at
                self.allow_more(key)  # the tries were another card's
        writing = self.runner.writing()
        progress = self._provisioning.consider(cards, writing)
        if self._on_demand or self._boot.menus or any(rule.on_demand for rule in cards.config.cards):
            self._on_demand = self._on_demand or self._start_on_demand()
            self._on_demand.consider(cards, progress)
        said, self._said = self._said, Changing.as_saved(self._boot, progress)
        if self._said != said:
            return [self._said]
        self._repair.consider(cards, writing)
        return []

    def allow_more(self, card: str) -> set[str]:
        """Forgets the tries that have been used, and says which there were."""
        used = {
            "repair tries": self._repair.allow_more(card),
            "provisioning tries": self._provisioning.allow_more(card),
            "failures on demand": self._on_demand and self._on_demand.allow_more(card),
        }
        return {name for name, were_used in used.items() if were_used}

    def source_states(self, config: Config) -> Iterator[SourceState]:
        if config.provision == "on":
            yield from self._provisioning.budget.source_states
        modes = {"repair": config.repair} | ({"provisioning": config.provision} if config.cards else {})
        for name, mode in modes.items():
            if mode != "off" and self.runner.is_stuck:
                yield SourceState(name, "reduced", f"it waits for {STUCK}")
            else:
                yield SourceState(name, "off" if mode == "off" else "working", "dry run" if mode == "dry-run" else "")

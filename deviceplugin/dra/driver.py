"""The DRA driver: the second subscriber to the card records."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Literal, NamedTuple

from deviceplugin.allocation.gate import Gate
from deviceplugin.api.status import SourceState
from deviceplugin.cards.observations import Moving, Obstructed
from deviceplugin.cards.record import Card
from deviceplugin.config.settings import Settings
from deviceplugin.dra.claim_files import ClaimFiles
from deviceplugin.dra.devices import Served, served_by
from deviceplugin.dra.holders import DraHolders
from deviceplugin.dra.preparer import Parts, Preparer
from deviceplugin.dra.publisher import NO_API, Publisher
from deviceplugin.dra.server import Server
from deviceplugin.dra.sides import Sides
from deviceplugin.inventory.engine import Engine
from deviceplugin.kubelet.contract import Meter
from deviceplugin.logs import fields
from deviceplugin.tasks import Supervisor
from deviceplugin.text import code_of

_log = logging.getLogger(__name__)
_KUBELET_DELETES_AFTER = 40.0  # its own wait is 30 s


class Hooks(NamedTuple):
    """What the driver needs of the daemon."""

    reconsider: Callable[[], None]  # at once
    reread: Callable[[str], None]
    save: Callable[[], Awaitable[str | None]]


class Driver:
    """`before_listing` comes between advancing the cards and assessing them, and `changed` after."""

    def __init__(self, settings: Settings, engine: Engine, meter: Meter, tasks: Supervisor, hooks: Hooks) -> None:
        state, node = engine.state, settings.node_name or ""
        # The kubelet ends a claim only through the driver that it names.
        name = state.dra_driver = (state.dra_claims and state.dra_driver) or settings.dra_driver
        self._engine = engine
        self._settings = settings
        self._tasks = tasks
        self._hooks = hooks
        self._has_stood_back = False
        self._sides = Sides(engine)
        self._holders = DraHolders(engine, name)
        self._files = ClaimFiles(settings.cdi_dir, name, node)
        self._served: dict[str, Served] = {}
        self._by_card: dict[str, tuple[object, dict[str, Served]]] = {}
        soon = asyncio.get_running_loop().call_soon_threadsafe
        self._publisher = publisher = Publisher(name, settings, lambda: soon(hooks.reconsider), tasks)
        parts = Parts(
            name, node, lambda: self._served, lambda *key: publisher.api().claim(*key), hooks.reconsider, hooks.save
        )
        preparer = Preparer(engine, Gate(engine.node, settings.paths, hooks.reread), self._holders, self._files, parts)
        registry = settings.kubelet_root / "plugins_registry"
        self._server = Server((name, node), registry, preparer, self._files, meter, publisher.prompt)
        self._serving = tasks.start("dra", self._server.run)

    @property
    def problem(self) -> str | None:
        """With its registration."""
        return self._server.problem

    @property
    def due_in(self) -> float | None:
        return self._sides.due_in

    def source_state(self) -> list[SourceState]:
        state: Literal["reduced", "working"] = "reduced" if self.problem else "working"
        return [SourceState("dra", state, str(self.problem or ""), code_of(self.problem)), self._publisher.source_state]

    async def close(self) -> None:
        """The slices stay, for the next instance. The kubelet deletes them if none comes."""
        self._serving.cancel()
        await asyncio.wait([self._serving])

    def before_listing(self) -> None:
        engine = self._engine
        for uid in self._holders.abandoned():
            claim = engine.state.dra_claims[uid]
            _log.info("a claim's pods have gone", extra=fields(claim=f"{claim.namespace}/{claim.name}"))
            self._holders.drop(uid, (claim.namespace, claim.name))
            self._files.remove(uid)
        if (holders := self._holders.by_device()) != engine.dra_holders:
            engine.dra_holders = holders
            engine.advance()
        publisher, no_api = self._publisher, self._settings.kube_api is False
        engine.state.boot.container_runtime = publisher.runtime or engine.state.boot.container_runtime
        if (moving := self._sides.move(publisher.listed_cards)) != engine.node.moving:
            engine.node.advance(Moving(moving))
        why = NO_API if no_api else publisher.no_cdi
        if (obstructed := dict.fromkeys(engine.state.dra_cards, why) if why else {}) != engine.node.obstructed:
            engine.node.advance(Obstructed(obstructed))
        must_stand_back = not publisher.may_write and (no_api or not engine.config.dra)
        if must_stand_back and not self._has_stood_back:
            serving = self._serving
            self._serving = self._tasks.start("dra", lambda: self._stand_back(serving))
        self._has_stood_back = must_stand_back

    async def _stand_back(self, serving: asyncio.Task[None]) -> None:
        """We have no right to the slices any more. The kubelet deletes those of a driver that stays away."""
        serving.cancel()
        await asyncio.wait([serving])
        self._server.problem = "away for a moment, so that the kubelet deletes the ResourceSlices"
        await asyncio.sleep(_KUBELET_DELETES_AFTER)
        self._publisher.rest()
        self._hooks.reconsider()
        await self._server.run()

    def changed(self, cards: Mapping[str, Card]) -> None:
        state, pools = self._engine.state, self._engine.node.pools
        earlier, self._by_card = self._by_card, {}
        for address in sorted(state.dra_cards & cards.keys()):
            basis, known = (cards[address], pools), earlier.get(address)
            self._by_card[address] = known if known and known[0] == basis else (basis, dict(served_by(*basis)))
        self._served = served = {name: one for _, of_card in self._by_card.values() for name, one in of_card.items()}
        # Even a held device leaves for a precaution, or the scheduler would hand it on before we heard of its release.
        self._publisher.publish({name: one.attributes for name, one in served.items() if not one.faults(held=False)})
        health = {device.name: "gone: it has gone" for claim in state.dra_claims.values() for device in claim.devices}
        for name, one in served.items():
            faults = one.faults(held=one.device.id in self._engine.dra_holders)
            health[name] = "; ".join(found.for_tenants for found in faults)
        self._server.report(health)

"""The device-plugin adapter. It tells the node who holds what, and turns its cards into the kubelet's lists."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from operator import itemgetter

from deviceplugin.api.saved import State
from deviceplugin.cards import notices
from deviceplugin.cards.node import Node
from deviceplugin.cards.observations import Configured, Held, Observation, Polled, Scanned
from deviceplugin.cards.record import Card, Holders
from deviceplugin.config.schema import Config
from deviceplugin.host.device import Device
from deviceplugin.host.nvml.messages import Reading
from deviceplugin.host.snapshot import Function, Snapshot
from deviceplugin.inventory.listing import Basis, Listing
from deviceplugin.inventory.naming import Naming
from deviceplugin.inventory.roster import LostDevices
from deviceplugin.inventory.takeover import Resolution, Resolver, is_group_number, slot_of
from deviceplugin.kubelet.claims import Claim, Claims
from deviceplugin.model import Holder, Inventory, Offer


class Engine:
    """`advance` changes what is saved and what is claimed; `evaluate` changes neither. It does no I/O."""

    def __init__(
        self,
        state: State,
        boot_id: str,
        products: Mapping[str, str],
        claims: Claims,
        config: Config,
        node_name: str | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.node = Node(state, boot_id, products, config, node_name, clock)
        self.state = state
        self.ledger = self.node.ledger
        self.triage = self.node.triage
        self.claims = claims
        self.cards: Mapping[str, Card] = {}  # that the inventory was made from
        self.inventory = Inventory()
        self.held: dict[str, list[Claim]] = {}
        self.dra_holders: Mapping[str, Holder] = prepared_holders(state)  # by device
        self._clock = clock
        self._resolver = Resolver(state.held_as, claims.release)
        self._roster = LostDevices()
        self._rostered: Mapping[str, Mapping[str, Device]] = {}
        self._naming = Naming(self.node.pools, state)
        self._listings: dict[str, Listing] = {}
        self._winners: Mapping[str, bool] = {}
        self._first = True
        claims.remember(map(slot_of, state.held_as))

    @property
    def unsettled(self) -> bool:
        return bool(self.node.unsettled) or any(listing.settling for listing in self._listings.values())

    @property
    def contested_names(self) -> list[str]:
        """Those that both mdevs and PCI devices would have."""
        return sorted(self._winners)

    def todays_resource(self, device: Device) -> str | None:
        return self.node.pools.resource_of(device)

    def may_be_held(self, device_id: str) -> bool:
        offer = self.inventory.offers.get(device_id)
        slot = (offer.resource, offer.listed_id) if offer else ("", device_id)
        if device_id in self.held or device_id in self.dra_holders:
            return True
        return self.claims.unknowable(slot) or self.claims.of(slot) is not None

    def holders_on(self, cards: Iterable[str]) -> dict[str, Holder]:
        """By device: who holds, or may hold, any part of these cards."""
        known, listed, present = self.node.holders.by_device, self.inventory.by_card, self.node.devices
        ids = {key for card in cards for key in (*listed.get(card, ()), *present.get(card, ()))}
        return {key: known.get(key, Holder("allocate")) for key in ids if key in known or self.may_be_held(key)}

    def forget_lost(self, card: str) -> None:
        """Takes the card's lost devices off the lists now, unless a pod may hold them."""
        self._roster.forget(float("inf"), lambda one: self._roster.devices[one].card != card or self.may_be_held(one))

    def advance(self, *observations: Observation) -> None:
        """Gives the node these, and then the holders that the claims now stand for."""
        if observations:
            self.node.advance(*observations)
        resolution = self._resolve()
        if self.claims.has_source or self.claims.sourceless:  # until the first look, what is saved is all there is
            self._resolver.adopt(resolution)
            self.claims.remember(map(slot_of, resolution.held_as))
        self.state.follows_holders |= self.claims.has_source
        self.triage.keep_counts_of(self.snapshot.functions, self._listings)
        if (holders := self._holders(resolution)) != self.node.holders or not observations:
            self.node.advance(Held(holders, self._clock()))

    def evaluate(self) -> Inventory:
        """Returns the previous object if nothing changed."""
        resolution, now = self._resolve(), self._clock()
        self.held, holders = resolution.held, self._holders(resolution)
        self._roster.add_unseen(self.held)
        self._roster.forget(now - self.config.timings.forget_after, self.may_be_held)
        self.cards, earlier = self.node.assess(holders), self._listings
        self._listings = {
            address: known if (known := earlier.get(address)) and known.basis == basis else Listing(basis, known)
            for address, basis in self._bases().items()
        }
        winners, self._winners = (
            self._winners,
            self._naming.settle_contests(one.wish for one in self._listings.values()),
        )
        published = None if self._first else self.inventory.offers
        touched = {name for address in earlier.keys() - self._listings.keys() for name in earlier[address].by_resource}
        for address, listing in self._listings.items():
            if listing is not earlier.get(address) or listing.settling or winners != self._winners:
                before = listing.by_resource
                listing.list_devices(self._winners, holders, published, self.state.boot.since, now)
                touched.update(before.keys() | listing.by_resource.keys() if before != listing.by_resource else ())
        self._first = False
        self._put_together(touched)
        return self.inventory

    def _resolve(self) -> Resolution:
        devices, earlier, now = self.node.devices, self._rostered, self._clock()
        for address in devices.keys() | earlier.keys():
            if (after := devices.get(address, {})) is not (before := earlier.get(address, {})):
                self._roster.replace(before, after, self.inventory.offers.__contains__, now)
        self._rostered = devices
        return self._resolver.work_out(
            self.claims.current(), self._roster.devices, self.snapshot, self.node.pools.names()
        )

    def _holders(self, resolution: Resolution) -> Holders:
        firsts = {device_id: claims[0] for device_id, claims in resolution.held.items()}
        listed = self.inventory.resources
        free = (listed.get(name, {}).get(listed_id) for name, listed_id in self.claims.shown_free)
        return Holders(
            {device_id: _holder(claim) for device_id, claim in firsts.items()} | dict(self.dra_holders),
            frozenset(device_id for device_id, claim in firsts.items() if is_group_number(claim.device_id)),
            self.claims.sourceless,
            frozenset(offer.device.id for offer in free if offer),
        )

    def _bases(self) -> dict[str, Basis]:
        if self._naming.pools is not self.node.pools or self._naming.dra_cards != self.state.dra_cards:
            self._naming = Naming(self.node.pools, self.state)
        lost: defaultdict[str, dict[str, Device]] = defaultdict(dict)
        claims: defaultdict[str, dict[str, list[Claim]]] = defaultdict(dict)
        devices, cordoned = self._roster.devices, frozenset(self.state.cordons)
        for device_id in self._roster.lost:
            lost[devices[device_id].card][device_id] = devices[device_id]
        for device_id, claimed in self.held.items():
            claims[devices[device_id].card][device_id] = claimed
        return {
            address: Basis(
                self.cards.get(address),
                lost.get(address, {}),
                claims.get(address, {}),
                self._naming,
                cordoned if address in lost else frozenset(),
                lost[address].keys() & self.dra_holders.keys() if address in lost else frozenset(),
            )
            for address in sorted(self.cards.keys() | lost.keys())
        }

    def _put_together(self, touched: set[str]) -> None:
        """The resources that no card's change has touched stay the same objects."""
        earlier, listings = self.inventory, self._listings.values()
        explained = (*notices.about_node(self.snapshot), *(notice for one in listings for notice in one.notices))
        planned = frozenset(subject for one in listings for subject in one.planned)
        identities = {address: card.known.shown_identity for address, card in self.cards.items() if card.known}
        if not touched and (explained, planned, identities) == (earlier.notices, earlier.planned, earlier.identities):
            return
        resources, offers = dict(earlier.resources), dict[str, Offer]()
        for name in touched:
            parts = (one.by_resource[name].items() for one in listings if name in one.by_resource)
            resources[name] = dict(sorted(chain.from_iterable(parts), key=itemgetter(0)))
        for listing in listings:
            offers.update(listing.offers)
        resources = {name: listed for name, listed in resources.items() if listed}
        by_card = {address: listing.offers for address, listing in self._listings.items()}
        self.inventory = Inventory(offers, resources, explained, planned, identities, by_card)

    # The rest is the node's, under the names that it has here.

    @property
    def config(self) -> Config:
        return self.node.config

    @config.setter
    def config(self, config: Config) -> None:
        self.node.advance(Configured(config))

    @property
    def snapshot(self) -> Snapshot:
        return self.node.snapshot

    @snapshot.setter
    def snapshot(self, snapshot: Snapshot) -> None:
        self.see(snapshot)

    def see(self, snapshot: Snapshot) -> None:
        self.advance(Scanned(snapshot, dict.fromkeys(snapshot.cards, self._clock())))

    def take_reading(self, reading: Reading) -> None:
        self.advance(Polled(reading))

    def gpus_for_nvml(self) -> tuple[str, ...]:
        return self.node.gpus_for_nvml()

    def excludes(self, function: Function) -> bool:
        return self.node.excludes(function)


def prepared_holders(state: State) -> dict[str, Holder]:
    """A claim from before a reboot holds nothing until it is prepared again: its vGPU may have to be made first."""
    return {
        device.id: Holder("dra", claim.namespace, *next(iter(claim.pods), (None, None)))
        for claim in state.dra_claims.values()
        if claim.boot == state.boot.id
        for device in claim.devices
    }


def _holder(claim: Claim) -> Holder:
    namespace, pod = claim.pod or (None, None)
    return Holder(claim.source, namespace, pod, claim.entry.pod_uid if claim.entry else None)

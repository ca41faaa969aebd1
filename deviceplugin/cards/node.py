"""The node's cards over time. `advance` is the one step that changes memory, and `assess` changes none."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Set
from itertools import islice

from msgspec.structs import replace

from deviceplugin.api import reasons
from deviceplugin.api.saved import Fault, KnownCard, State
from deviceplugin.api.status import Progress, Stage
from deviceplugin.cards import holding
from deviceplugin.cards.assess import Case, assess, open_by
from deviceplugin.cards.devices import Discovery, as_passthrough, possible_vgpus
from deviceplugin.cards.history import History
from deviceplugin.cards.known_cards import KnownCards
from deviceplugin.cards.matching import as_device
from deviceplugin.cards.observations import (
    Cleared,
    Configured,
    Cordoned,
    Forgotten,
    Held,
    Labelled,
    Moving,
    Observation,
    Obstructed,
    Polled,
    Provisioned,
    Reported,
    Scanned,
)
from deviceplugin.cards.record import Card, Holders
from deviceplugin.cards.sighting import Discovered, sight
from deviceplugin.cards.vgpu_types import TypeNames
from deviceplugin.config.pools import Pools
from deviceplugin.config.schema import Config
from deviceplugin.health import flapping, links
from deviceplugin.health.assessor import Findings, recall
from deviceplugin.health.finding import finding
from deviceplugin.health.ledger import Ledger
from deviceplugin.health.nvml_verdicts import NvmlVerdicts
from deviceplugin.health.triage import Triage
from deviceplugin.host.device import Device
from deviceplugin.host.nvml.messages import Reading
from deviceplugin.host.snapshot import NVIDIA_DRIVER, Function, Snapshot

_NOT_THERE = Discovered()
_CLOSING_TAKES = 0.2  # from a pod's end to its VM's


class Node:
    """Owns the saved faults, hold-downs, cordons, labels and vGPU type names. Its clock is injected."""

    def __init__(
        self,
        state: State,
        boot_id: str,
        products: Mapping[str, str],
        config: Config,
        name: str | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        state.enter_boot(boot_id)
        self.state = state
        self.config = config
        self.pools = Pools(config, name, state.node_labels)
        self.snapshot = Snapshot()
        self.holders = Holders()
        self.progress: Mapping[str, Progress] = {}
        self.moving: Mapping[str, str] = {}
        self.obstructed: Mapping[str, str] = {}
        self.ledger = Ledger(state.boot, clock)
        self.triage = Triage(self.ledger)
        self.history = History(state)
        self._register = KnownCards(state, products, self.history)
        self._counted = False  # until the first scan, no card is missing
        self._name = name
        self._products = products
        self._clock = clock
        self._nvml = NvmlVerdicts(self.ledger)
        self._type_names = TypeNames(state.vgpu_type_names)
        self._sightings: dict[str, Discovered] = {}
        self._discoveries: dict[str, Discovery] = {}
        self._card_of: dict[str, str] = {}  # by function and mdev
        self._read_at: Mapping[str, float] = {}
        self._released_at: dict[str, float] = {}  # open devices whose pods have just ended
        self._assessed: dict[str, tuple[Case, Card]] = {}

    @property
    def devices(self) -> Mapping[str, Mapping[str, Device]]:
        """By card."""
        return {address: one.devices for address, one in self._sightings.items()}

    @property
    def unsettled(self) -> set[str]:
        """What to read again soon, because only time will tell."""
        return {address for address, one in self._sightings.items() if one.in_doubt}.union(self._released_at)

    @property
    def sightings(self) -> Mapping[str, Discovered]:
        return self._sightings

    def sharing(self, card: str) -> tuple[str, ...]:
        """The card, and the others of its IOMMU groups."""
        groups = {one.group for one in self._sightings.get(card, _NOT_THERE).seen.functions.values()} - {None}
        return tuple(sorted({card, *(one.card for one in self.snapshot.functions.values() if one.group in groups)}))

    def read_since(self, card: str, moment: float) -> bool:
        return self._read_at.get(card, moment) >= moment

    def cordons_of(self, card: str) -> Mapping[str, str]:
        """The reasons, by the card's or a device's ID."""
        return {**self._sightings.get(card, _NOT_THERE).cordons, **self._cordons_by_card().get(card, {})}

    def gpus_for_nvml(self) -> tuple[str, ...]:
        return tuple(sorted(gpu for one in self._sightings.values() for gpu in one.for_nvml))

    def passed_through(self) -> list[str]:
        """The physical functions that are on a VFIO driver and not excluded."""
        return [address for one in self._sightings.values() for address in one.passed_through]

    def vgpu_types(self, gpu: Function) -> list[Device]:
        """What the card could host, as far as it has said, each as a device that does not exist yet."""
        return possible_vgpus(gpu, self._sightings[gpu.card].seen, self._type_names.known(gpu, self.config))

    def excludes(self, function: Function) -> bool:
        return self.pools.excludes(as_passthrough(function, {}))

    def advance(self, *observations: Observation) -> None:
        """Takes them in order, and then lets time pass."""
        revision, touched = self._type_names.revision, set[str]()
        for observation in observations:
            match observation:
                case Scanned(snapshot, read_at):
                    self._read_at = read_at
                    touched |= self._take_snapshot(snapshot)
                    if touched or not self._counted:
                        self._count_cards(touched)
                case Reported(incident, at, history):
                    self.triage.take(incident, self.snapshot, self.config, history, at)
                case Polled(reading):
                    self._take_reading(reading)
                case Held(holders, at):
                    self._released_at |= dict.fromkeys(self.holders.by_device.keys() - holders.by_device.keys(), at)
                    self.holders = holders
                case Configured(config) if config is not self.config:
                    self.config = config
                    touched |= self._select_anew()
                case Labelled(labels) if labels != self.state.node_labels:
                    self.state.node_labels = dict(labels)
                    touched |= self._select_anew()
                case Provisioned(progress):
                    self.progress = progress
                case Moving(cards):
                    self.moving = cards
                case Obstructed(cards):
                    self.obstructed = cards
                case Cordoned(subject, None):
                    self.state.cordons.pop(subject, None)
                case Cordoned(subject, cordon) if cordon:
                    self.state.cordons[subject] = cordon
                case Cleared(subjects):
                    for subject in subjects:
                        self.ledger.clear(subject)
                        self._register.note_defects(subject, {})
                case Forgotten(card):
                    self._register.forget(card)
                    self._count_cards()
        if revision != self._type_names.revision:  # one card can name another's vGPUs
            self._discover(self.snapshot.cards)
        self._let_time_pass(touched, bool(touched) or any(isinstance(one, Reported) for one in observations))

    def assess(self, holders: Holders | None = None) -> Mapping[str, Card]:
        """By address. Only the cards whose cases have changed are worked out again."""
        holders, idle_counts = holders or self.holders, self.state.boot.idle_counts
        remembered, cordons, assessed = self._remembered(), self._cordons_by_card(), {}
        held = holding.by_card(holders, self.snapshot, self._card_of)
        nobody, just_released = replace(holders, by_device={}, whole_groups=frozenset()), frozenset(self._released_at)
        for address in sorted(self._sightings.keys() | (self.state.cards.keys() if self._counted else ())):
            sighting = self._sightings.get(address, _NOT_THERE)
            idle = {key: idle_counts[key] for key in sighting.seen.uses if key in idle_counts}
            own, busy_groups = held.get(address, (nobody, {}))
            memory = remembered.get(address, []), own, busy_groups, just_released
            case = Case(sighting.seen, sighting.devices, idle, self.config, *memory)
            case = self._with_past(case, address, sighting, cordons.get(address, {}))
            case = self._with_progress(case, address) if self.progress or self.moving else case
            earlier = self._assessed.get(address)
            if earlier and earlier[0] == case:
                assessed[address] = earlier
            else:
                card = assess(address, case)
                assessed[address] = case, earlier[1] if earlier and earlier[1] == card else card
        self._assessed = assessed
        return {address: card for address, (_, card) in assessed.items()}

    def _select_anew(self) -> set[str]:
        self.pools = Pools(self.config, self._name, self.state.node_labels)
        return self._discover(self.snapshot.cards)

    def _take_snapshot(self, snapshot: Snapshot) -> set[str]:
        """Returns the cards that changed."""
        if snapshot is self.snapshot:
            return set()
        self.snapshot, cards, known = snapshot, snapshot.cards, self._sightings
        touched = {address for address in known if cards.get(address) is not known[address].seen}
        for address in touched:
            for member in (*known[address].seen.functions, *known[address].seen.mdevs):
                if self._card_of.get(member) == address:
                    del self._card_of[member]
            if address not in cards:
                del known[address], self._discoveries[address]
        self.ledger.reconcile(snapshot)
        return touched | self._discover(
            {key: seen for key, seen in cards.items() if key in touched or key not in known}
        )

    def _discover(self, cards: Mapping[str, Snapshot]) -> set[str]:
        for address, seen in cards.items():
            discovery = self._discoveries.setdefault(address, Discovery(self._products, self._type_names))
            self._sightings[address] = sight(address, seen, discovery.devices(seen, self.config), self.pools)
            self._card_of |= dict.fromkeys((*seen.functions, *seen.mdevs), address)
        return set(cards)

    def _count_cards(self, changed: Set[str] | None = None) -> None:
        """The cards that have not `changed` are left as they are."""
        read = {
            key: one for key, one in self._sightings.items() if not one.unread and (changed is None or key in changed)
        }
        present = [(one.card, one.devices) for one in read.values() if one.card]
        as_they_are = {key for key, one in self._sightings.items() if key not in read and (one.card or one.unread)}
        for address in self._register.count(present, as_they_are, self.pools):
            self.ledger.forget_past(address)
        self._counted = True

    def _with_past(self, case: Case, address: str, sighting: Discovered, cordoned: Mapping[str, str]) -> Case:
        card, cordons = self.state.cards.get(address), {**sighting.cordons, **cordoned}
        if card and card.missing_since is not None and (why := self.pools.cordon_of(as_device(card))):
            cordons.setdefault(address, why)
        if card is None or self._is_excluded(card):
            return case._replace(known=card, cordons=cordons, excluded=card is not None)
        serves = sighting.unread or any(not device.is_companion for device in sighting.devices.values())
        concerns = tuple(self._register.concerns(address, serves, self.config.timings.warning_lasts))
        return case._replace(known=card, cordons=cordons, concerns=concerns)

    def _with_progress(self, case: Case, address: str) -> Case:
        own, concerns = self.progress.get(address), case.concerns
        if own and own.is_problem:
            concerns += (finding(reasons.NOT_AS_DECLARED, address, f"{address} is not as declared: {own.detail}"),)
        elif own and own.stage is Stage.AS_DECLARED:  # it may be meant to serve no VM
            concerns = tuple(one for one in concerns if one.reason != reasons.CARD_IDLE)
        at_work = (key for key, one in self.progress.items() if address in one.withholds)
        withheld = [Fault(address, reasons.PROVISIONING, f"{key} is being provisioned") for key in islice(at_work, 1)]
        if side := self.moving.get(address):
            withheld.append(Fault(address, reasons.CHANGING_SIDES, f"{address} moves to {side} once it is free"))
        return case._replace(concerns=concerns, progress=own, withheld=tuple(withheld))

    def _is_excluded(self, card: KnownCard) -> bool:
        return bool(self.config.exclude) and self.pools.excludes(as_device(card))

    def _cordons_by_card(self) -> Mapping[str, Mapping[str, str]]:
        by_card: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for subject, cordon in self.state.cordons.items():
            by_card[self._card_of.get(subject, subject)][subject] = cordon.reason
        return by_card

    def _take_reading(self, reading: Reading) -> None:
        gpu = self.snapshot.functions.get(reading.gpu)
        if gpu and gpu.driver == NVIDIA_DRIVER:
            self._nvml.take(reading)
            self._type_names.learn(gpu, reading.vgpu_types)
            if self._register.learn(gpu, reading.identity):
                self._count_cards()
            if reading.remap_failed is False:
                self._register.note_defects(gpu.address, {})

    def _let_time_pass(self, touched: set[str], news: bool) -> None:
        boot, timings = self.state.boot, self.config.timings
        self.ledger.expire()
        if news:
            self.ledger.reconcile(self.snapshot)
        for gpu in filter(links.is_watched, self._gpus()):
            links.note_link(self.ledger, gpu, timings.warning_lasts)
        for fault in [fault for fault in boot.faults if fault.reason == reasons.REMAP_FAILED]:
            # It is the card's for life, so it outlasts this boot and this driver.
            if fault.subject in self.state.cards:
                self._register.note_defects(fault.subject, {fault.reason: fault.message})
                self.ledger.drop(fault.subject, [fault.reason])
        unread = [*self.snapshot.unidentified, *self._unreadable(fault.subject for fault in boot.faults)]
        self._nvml.keep_only((*self.gpus_for_nvml(), *unread) if self.config.nvml != "off" else ())
        # A card that has not changed can be failing only if something is remembered of it.
        remembered, faulty = self._remembered(), set[flapping.Scope]()
        flapped = {self._card_of.get(record.subject) for record in boot.flapping}
        for address in self._sightings.keys() & {*touched, *remembered, *flapped}:
            faulty |= Findings(self._sightings[address].seen, remembered.get(address, ()), self.config).failing()
        flapping.note_faulty(boot, faulty, timings, self._clock())
        self._released_at = {key: at for key, at in self._released_at.items() if self._may_be_closing(key, at)}

    def _unreadable(self, addresses: Iterable[str]) -> list[str]:
        return [one for one in addresses if (function := self.snapshot.functions.get(one)) and function.trouble]

    def _may_be_closing(self, device_id: str, released_at: float) -> bool:
        """Only a read from after the pod's end shows that its VM has outlived it."""
        address = self._card_of.get(device_id, "")
        one = self._sightings.get(address)
        if one is None or device_id not in one.devices or self._read_at[address] >= released_at + _CLOSING_TAKES:
            return False
        return open_by(one.devices[device_id], one.seen, self.state.boot.idle_counts) is not None

    def _gpus(self) -> list[Function]:
        return [gpu for one in self._sightings.values() for gpu in one.gpus]

    def _remembered(self) -> Mapping[str, list[Fault]]:
        by_card = defaultdict(list)
        boot, cards = self.state.boot, self.state.cards
        dead = {record.subject for record in boot.flapping if record.faulty}
        ignored = {
            key for key, card in cards.items() if (key in dead or card.missing_since) and self._is_excluded(card)
        }
        for fault in (
            *recall(boot, self._gpus(), self.config, self._clock()),
            *self._register.switch_warnings(dead, ignored),
            *self._register.defects(),
            *(Fault(card, reasons.DRA_UNUSABLE, why) for card, why in self.obstructed.items()),
        ):
            if address := self._card_of.get(fault.subject):
                by_card[address].append(fault)
        return by_card

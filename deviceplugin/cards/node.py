"""The node's cards over time. `advance` is the one step that changes memory, and `assess` changes none."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from deviceplugin.cards.assess import Case, assess, open_by
from deviceplugin.cards.observations import Cleared, Configured, Cordoned, Held, Observation, Polled, Reported, Scanned
from deviceplugin.cards.record import Card, Holders
from deviceplugin.config.schema import Config
from deviceplugin.discovery.devices import Discovery, as_passthrough
from deviceplugin.discovery.pools import Pools
from deviceplugin.discovery.type_names import TypeNames
from deviceplugin.health import flapping, links
from deviceplugin.health.assessor import Findings, recall
from deviceplugin.health.ledger import Ledger
from deviceplugin.health.nvml_verdicts import NvmlVerdicts
from deviceplugin.health.triage import Triage
from deviceplugin.host.nvml.messages import Reading
from deviceplugin.host.snapshot import NVIDIA_DRIVER, Function, Snapshot
from deviceplugin.host.sysfs import is_vfio_driver
from deviceplugin.model import COMPANION_CLASSES, Device
from deviceplugin.state.format import Boot, Fault, State

_CLOSING_TAKES = 0.2  # from a pod's end to its VM's


class _Known(NamedTuple):
    """What follows from one card's snapshot and the configuration."""

    seen: Snapshot
    discovery: Discovery
    devices: Mapping[str, Device]
    gpus: list[Function]
    for_nvml: list[str]
    passed_through: list[str]
    in_doubt: bool


class Node:
    """Owns the saved faults, hold-downs, cordons and vGPU type names. Its clock is injected."""

    def __init__(
        self,
        state: State,
        boot_id: str,
        products: Mapping[str, str],
        config: Config,
        name: str | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        if state.boot.id != boot_id:
            state.boot = Boot(boot_id)
        self.state = state
        self.config = config
        self.pools = Pools(config, name)
        self.snapshot = Snapshot()
        self.holders = Holders()
        self.ledger = Ledger(state.boot, clock)
        self.triage = Triage(self.ledger)
        self._name = name
        self._products = products
        self._clock = clock
        self._nvml = NvmlVerdicts(self.ledger)
        self._type_names = TypeNames(state.vgpu_type_names)
        self._known: dict[str, _Known] = {}
        self._card_of: dict[str, str] = {}  # by function and mdev
        self._read_at: Mapping[str, float] = {}
        self._released_at: dict[str, float] = {}  # open devices whose pods have just ended
        self._assessed: dict[str, tuple[Case, Card]] = {}

    @property
    def devices(self) -> Mapping[str, Mapping[str, Device]]:
        """By card."""
        return {address: known.devices for address, known in self._known.items()}

    @property
    def unsettled(self) -> set[str]:
        """What to read again soon, because only time will tell."""
        return {address for address, known in self._known.items() if known.in_doubt}.union(self._released_at)

    def gpus_for_nvml(self) -> tuple[str, ...]:
        return tuple(sorted(gpu for known in self._known.values() for gpu in known.for_nvml))

    def passed_through(self) -> list[str]:
        """The physical functions that are on a VFIO driver and not excluded."""
        return [address for known in self._known.values() for address in known.passed_through]

    def would_occupy_group(self, address: str) -> bool:
        """Whether a holder of this function keeps the GPUs of its group from other VMs. A finished unbind ends that."""
        function = self.snapshot.functions.get(address)
        if function is None or function.pci_class in COMPANION_CLASSES:
            return False
        return bool(is_vfio_driver(function.driver) or function.vgpu_type or function.still_enabled or function.trouble)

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
                case Reported(incident, at, history):
                    self.triage.take(incident, self.snapshot, self.config, history, at)
                case Polled(reading):
                    self._take_reading(reading)
                case Held(holders, at):
                    self._released_at |= dict.fromkeys(self.holders.by_device.keys() - holders.by_device.keys(), at)
                    self.holders = holders
                case Configured(config) if config is not self.config:
                    self.config, self.pools = config, Pools(config, self._name)
                    touched |= self._discover(self.snapshot.by_card())
                case Cordoned(subject, None):
                    self.state.cordons.pop(subject, None)
                case Cordoned(subject, cordon) if cordon:
                    self.state.cordons[subject] = cordon
                case Cleared(subjects):
                    for subject in subjects:
                        self.ledger.clear(subject)
        if revision != self._type_names.revision:  # one card can name another's vGPUs
            self._discover(self.snapshot.by_card())
        self._let_time_pass(touched, bool(touched) or any(isinstance(one, Reported) for one in observations))

    def assess(self, holders: Holders | None = None) -> Mapping[str, Card]:
        """By address. Only the cards whose cases have changed are worked out again."""
        holders, boot = holders or self.holders, self.state.boot
        remembered, (held, busy_groups) = self._remembered(), self._holders_by_card(holders)
        nobody, assessed = replace(holders, by_device={}, whole_groups=frozenset()), {}
        just_released = frozenset(self._released_at)
        for address, known in self._known.items():
            idle = {key: boot.idle_counts[key] for key in known.seen.uses if key in boot.idle_counts}
            memory = remembered.get(address, []), held.get(address, nobody), busy_groups.get(address, {})
            case = Case(known.seen, known.devices, idle, self.config, *memory, just_released)
            earlier = self._assessed.get(address)
            if earlier and earlier[0] == case:
                assessed[address] = earlier
            else:
                card = assess(address, case)
                assessed[address] = case, earlier[1] if earlier and earlier[1] == card else card
        self._assessed = assessed
        return {address: card for address, (_, card) in assessed.items()}

    def _take_snapshot(self, snapshot: Snapshot) -> set[str]:
        """Returns the cards that changed."""
        if snapshot is self.snapshot:
            return set()
        self.snapshot, cards, known = snapshot, snapshot.by_card(), self._known
        touched = {address for address in known if cards.get(address) is not known[address].seen}
        for address in touched:
            for member in (*known[address].seen.functions, *known[address].seen.mdevs):
                if self._card_of.get(member) == address:
                    del self._card_of[member]
            if address not in cards:
                del known[address]
        self.ledger.reconcile(snapshot)
        return touched | self._discover(
            {key: seen for key, seen in cards.items() if key in touched or key not in known}
        )

    def _discover(self, cards: Mapping[str, Snapshot]) -> set[str]:
        for address, seen in cards.items():
            earlier, gpus = self._known.get(address), seen.gpus
            discovery = earlier.discovery if earlier else Discovery(self._products, self._type_names)
            for_nvml = [gpu.address for gpu in gpus if gpu.driver == NVIDIA_DRIVER and not self.excludes(gpu)]
            devices = discovery.devices(seen, self.config)
            physical = (devices[key] for key, one in seen.functions.items() if key in devices and not one.physfn)
            passed = [device.id for device in physical if not self.pools.excludes(device)]
            self._known[address] = _Known(seen, discovery, devices, gpus, for_nvml, passed, seen.in_doubt)
            self._card_of |= dict.fromkeys((*seen.functions, *seen.mdevs), address)
        return set(cards)

    def _take_reading(self, reading: Reading) -> None:
        gpu = self.snapshot.functions.get(reading.gpu)
        if gpu and gpu.driver == NVIDIA_DRIVER:
            self._nvml.take(reading)
            self._type_names.learn(gpu, reading.vgpu_types)

    def _let_time_pass(self, touched: set[str], news: bool) -> None:
        boot, timings = self.state.boot, self.config.timings
        self.ledger.expire()
        if news:
            self.ledger.reconcile(self.snapshot)
        for gpu in filter(links.is_watched, self._gpus()):
            links.note_link(self.ledger, gpu, timings.warning_lasts)
        unread = [*self.snapshot.unidentified, *self._unreadable(fault.subject for fault in boot.faults)]
        self._nvml.keep_only((*self.gpus_for_nvml(), *unread) if self.config.nvml != "off" else ())
        # A card that has not changed can be failing only if something is remembered of it.
        remembered, faulty = self._remembered(), set[flapping.Scope]()
        flapped = {self._card_of.get(record.subject) for record in boot.flapping}
        for address in self._known.keys() & {*touched, *remembered, *flapped}:
            faulty |= Findings(self._known[address].seen, remembered.get(address, ()), self.config).failing()
        flapping.note_faulty(boot, faulty, timings, self._clock())
        self._released_at = {key: at for key, at in self._released_at.items() if self._may_be_closing(key, at)}

    def _unreadable(self, addresses: Iterable[str]) -> list[str]:
        return [one for one in addresses if (function := self.snapshot.functions.get(one)) and function.trouble]

    def _may_be_closing(self, device_id: str, released_at: float) -> bool:
        """Only a read from after the pod's end shows that its VM has outlived it."""
        address = self._card_of.get(device_id, "")
        known = self._known.get(address)
        if known is None or device_id not in known.devices or self._read_at[address] >= released_at + _CLOSING_TAKES:
            return False
        return open_by(known.devices[device_id], known.seen, self.state.boot.idle_counts) is not None

    def _gpus(self) -> list[Function]:
        return [gpu for known in self._known.values() for gpu in known.gpus]

    def _remembered(self) -> Mapping[str, list[Fault]]:
        by_card = defaultdict(list)
        for fault in recall(self.state.boot, self.state.cordons, self._gpus(), self.config, self._clock()):
            if address := self._card_of.get(fault.subject):
                by_card[address].append(fault)
        return by_card

    def _holders_by_card(self, holders: Holders) -> tuple[Mapping[str, Holders], Mapping[str, Mapping[str, str]]]:
        """A holder concerns its device's card, and every card that shares the device's group."""
        concerning: defaultdict[str, list[str]] = defaultdict(list)
        busy_groups: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for device_id in holders.by_device.keys() & self._card_of.keys():
            function = self.snapshot.functions.get(device_id)
            group = (device_id, *(function.mates if function else ()))
            for address in {self._card_of[member] for member in group if member in self._card_of}:
                concerning[address].append(device_id)
                if function and function.group and self.would_occupy_group(device_id):
                    busy_groups[address][function.group] = max(device_id, busy_groups[address].get(function.group, ""))
        held = {
            address: replace(
                holders,
                by_device={key: holders.by_device[key] for key in sorted(ids)},
                whole_groups=holders.whole_groups.intersection(ids),
            )
            for address, ids in concerning.items()
        }
        return held, busy_groups

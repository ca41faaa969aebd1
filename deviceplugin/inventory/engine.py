"""Computes the inventory from what is true now. It does no I/O, and its clock is injected."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from deviceplugin import reasons
from deviceplugin.config.schema import Config
from deviceplugin.discovery.devices import Discovery, as_passthrough
from deviceplugin.discovery.pools import Pools
from deviceplugin.discovery.type_names import TypeNames
from deviceplugin.health import checks, occupancy
from deviceplugin.health.assessor import Assessment
from deviceplugin.health.ledger import Ledger
from deviceplugin.health.nvml_verdicts import NvmlVerdicts
from deviceplugin.health.triage import Triage
from deviceplugin.host.nvml.messages import Reading
from deviceplugin.host.snapshot import NVIDIA_DRIVER, Function, Snapshot
from deviceplugin.inventory.naming import Naming
from deviceplugin.inventory.not_offered import not_offered
from deviceplugin.inventory.roster import Roster
from deviceplugin.inventory.takeover import Resolver, is_group_number
from deviceplugin.kubelet.claims import Claim, Claims, Slot
from deviceplugin.model import Device, Finding, Holder, Inventory, Kind, Offer
from deviceplugin.reasons import REASONS, Nature, Severity
from deviceplugin.state.format import Boot, State

# The kernel takes a moment to finish a new device, and the kubelet to drop a renamed one.
_SETTLE = 0.2


class Engine:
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
        if state.boot.id != boot_id:
            state.boot = Boot(boot_id)
        self.state = state
        self.claims = claims
        self.config = config
        self.ledger = Ledger(state.boot, clock)
        self.triage = Triage(self.ledger)
        self.snapshot = Snapshot()
        self.inventory = Inventory()
        self.held: dict[str, list[Claim]] = {}
        self._node_name = node_name
        self._clock = clock
        self._nvml = NvmlVerdicts(self.ledger)
        self._discovery = Discovery(products, TypeNames(state.vgpu_type_names))
        self._roster = Roster()
        self._resolver = Resolver(state.held_as, claims.release)
        self._naming = Naming(Pools(config, node_name))
        self._settling: dict[str, float] = {}
        self._first = True
        self._seen_at = float("-inf")
        self._left_open: dict[str, tuple[str, float | None]] = {}  # by group: its holder, and when that let go

    @property
    def unsettled(self) -> bool:
        let_go = any(at is not None for _, at in self._left_open.values())
        return bool(self._settling) or let_go or self.snapshot.in_doubt

    def see(self, snapshot: Snapshot) -> None:
        self.snapshot, self._seen_at = snapshot, self._clock()
        self.ledger.follow(snapshot)

    def take_reading(self, reading: Reading) -> None:
        gpu = self.snapshot.functions.get(reading.gpu)
        if gpu and gpu.driver == NVIDIA_DRIVER:
            self._nvml.take(reading)
            self._discovery.type_names.learn(gpu, reading.vgpu_types)

    def gpus_for_nvml(self) -> tuple[str, ...]:
        on_nvidia = [gpu for gpu in self.snapshot.gpus if gpu.driver == NVIDIA_DRIVER]
        return tuple(sorted(gpu.address for gpu in on_nvidia if not self.excludes(gpu)))

    def excludes(self, function: Function) -> bool:
        return bool(self.config.exclude) and self._naming.pools.excludes(as_passthrough(function, {}))

    def todays_resource(self, device: Device) -> str | None:
        return self._naming.pools.resource_of(device)

    def may_be_held(self, device_id: str) -> bool:
        offer = self.inventory.offers.get(device_id)
        slot = (offer.resource, offer.listed_id) if offer else ("", device_id)
        return device_id in self.held or self.claims.unknowable(slot) or self.claims.of(slot) is not None

    def evaluate(self) -> Inventory:
        """Returns the previous object if nothing changed."""
        snapshot, config, now, earlier = self.snapshot, self.config, self._clock(), self.inventory
        if config is not self._naming.pools.config:
            self._naming = Naming(Pools(config, self._node_name))
        self._nvml.keep_only(self.gpus_for_nvml() if config.nvml != "off" else ())
        present = self._discovery.devices(snapshot, config)
        self._roster.follow(present, earlier.offers.__contains__, now)
        devices = self._roster.devices
        self.held = self._resolver.resolve(self.claims.current(), devices, snapshot, self._naming.pools.names())
        self._roster.add_unseen(self.held)
        self._roster.forget(now - config.timings.forget_after, self.may_be_held)

        assessment = Assessment(snapshot, self.ledger, self.state.cordons, config)
        offers = self._offers(present, assessment, now)
        listed = offers.keys() | self._settling.keys() if self._settling else offers.keys()
        explained = tuple(not_offered(snapshot, present, listed, self._naming.pools, assessment))
        self._first = False
        self.triage.keep_counts_of(snapshot.functions, (device.gpu for device in devices.values()))
        if offers != earlier.offers or explained != earlier.notices:
            resources: defaultdict[str, dict[str, Offer]] = defaultdict(dict)
            for offer in offers.values():
                resources[offer.resource][offer.listed_id] = offer
            self.inventory = Inventory(offers, dict(resources), explained)
        return self.inventory

    def _offers(self, present: Mapping[str, Device], assessment: Assessment, now: float) -> dict[str, Offer]:
        devices, earlier = self._roster.devices, self.inventory.offers
        busy_groups = self._busy_groups(present)
        occupied = self._occupied(present, now)
        suspects = assessment.suspects(present) | self.held.keys() | self._roster.lost | occupied.keys()
        offers, settling = {}, {}
        for device_id, slot in self._naming.slots(devices, self.held).items():
            device, was = devices[device_id], earlier.get(device_id)
            if (
                was is not None
                and not (was.findings or was.holder or device_id in suspects or device.group in busy_groups)
                and was.device == device
                and was.resource == slot[0]
            ):
                offers[device_id] = was  # as for nearly every device, in nearly every pass
                continue
            found = assessment.of_present(device) if device_id in present else assessment.of_lost(device)
            if device.group in busy_groups and device_id in present and device_id not in self.held:
                holder, whole_group = busy_groups[device.group]
                if whole_group or not device.is_companion:
                    found.append(checks.group_in_use(device, holder))
            if device_id in occupied and not any(one.reason == reasons.GROUP_IN_USE for one in found):
                found += assessment.configured([occupied[device_id]])
            offer = self._offer(device, slot, found, was)
            if offer is not was and self._must_settle(offer, was):
                until = self._settling.get(device_id, now + _SETTLE)
                if now < until:
                    settling[device_id] = until
                    continue
            offers[device_id] = offer
        self._settling = settling
        return offers

    def _occupied(self, present: Mapping[str, Device], now: float) -> dict[str, Finding]:
        """For each free device whose group is open."""
        snapshot, idle = self.snapshot, self.state.boot.idle_counts
        groups: dict[str, tuple[str, list[Device]]] = {}
        for device in present.values():
            if device.group and (device.id in snapshot.uses or device.group in snapshot.openers):
                function, opener = snapshot.functions.get(device.id), snapshot.openers.get(device.group)
                if evidence := occupancy.evidence_of_use(function, snapshot.uses, opener, idle):
                    groups.setdefault(device.group, (evidence, []))[1].append(device)
        found, earlier, self._left_open = {}, self._left_open, {}
        for group, (evidence, members) in groups.items():
            free = [device for device in members if not self.may_be_held(device.id)]
            holder = next((device.id for device in members if device not in free), None)
            if holder:
                self._left_open[group] = holder, None
            elif group in earlier:
                # Only a scan from after the pod's end shows that its VM has outlived it.
                since = earlier[group][1] or now
                if self._seen_at < since + _SETTLE:
                    holder = earlier[group][0]
                    self._left_open[group] = holder, since
            for device in free:
                if holder is None:
                    found[device.id] = occupancy.open_elsewhere(device.id, group, evidence)
                elif device.id != holder:
                    found[device.id] = checks.group_in_use(device, holder)
        return found

    def _must_settle(self, offer: Offer, was: Offer | None) -> bool:
        if self._first or offer.holder:
            return False
        if was:
            return was.resource != offer.resource
        return not offer.healthy or offer.device.id in self._settling

    def _busy_groups(self, present: Mapping[str, Device]) -> dict[str | None, tuple[str, bool]]:
        """By group: the GPU that a pod holds, and whether it was given out as the whole group."""
        busy: dict[str | None, tuple[str, bool]] = {}
        for device_id, claims in self.held.items():
            device = present.get(device_id)
            if device and device.group and device.kind is not Kind.MDEV and not device.is_companion:
                busy[device.group] = device_id, is_group_number(claims[0].device_id)
        return busy

    def _offer(self, device: Device, slot: Slot, found: list[Finding], was: Offer | None) -> Offer:
        claims = self.held.get(device.id)
        deferred = False
        if claims or self.claims.unknowable(slot):
            # The kubelet would count a withdrawn device twice, and refuse its pod at the next restart.
            softened = [_deferred(one) for one in found]
            deferred, found = softened != found, softened
        found.sort(key=lambda one: one.severity is not Severity.UNHEALTHY)
        healthy = not found or found[0].severity is not Severity.UNHEALTHY
        offer = Offer(
            device,
            *slot,
            healthy=healthy,
            findings=tuple(found),
            since=was.since if was and was.healthy == healthy else time.time(),
            holder=_holder(claims[0]) if claims else None,
            kept_name=bool(claims) and not self._naming.is_todays(device, slot),
            withdraw_when_free=deferred,
        )
        return was if was and offer == was else offer


def _deferred(found: Finding) -> Finding:
    if REASONS[found.reason].nature is Nature.PRECAUTION and found.severity is Severity.UNHEALTHY:
        return replace(found, severity=Severity.WARNING, message=f"{found.message} (withdrawn once it is free)")
    return found


def _holder(claim: Claim) -> Holder:
    namespace, pod = claim.pod or (None, None)
    return Holder(claim.source, namespace, pod, claim.entry.pod_uid if claim.entry else None)

"""One card's part of the kubelet's lists."""

import time
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from msgspec.structs import replace

from deviceplugin.api.reasons import Severity
from deviceplugin.cards.notices import explain
from deviceplugin.cards.record import Card, Holders
from deviceplugin.health import checks
from deviceplugin.health.finding import Finding
from deviceplugin.host.device import Device
from deviceplugin.host.snapshot import Snapshot
from deviceplugin.inventory.naming import Naming, Wish, grant
from deviceplugin.kubelet.claims import Claim, Slot
from deviceplugin.model import Holder, Offer

# The kernel takes a moment to finish a new device, and the kubelet to drop a renamed one.
_SETTLE = 0.2
_NOTHING = Snapshot()


class Basis(NamedTuple):
    """All that a card's listing depends on, apart from the other cards' names."""

    card: Card | None  # None once it has gone
    lost: Mapping[str, Device]
    claims: Mapping[str, Sequence[Claim]]
    naming: Naming
    cordoned: Set[str]  # for its lost devices, of which the card knows nothing
    lost_but_claimed: Set[str] = frozenset()  # likewise, over DRA


class Listing:
    """Made anew when its basis changes. `list_devices` then gives the offers."""

    def __init__(self, basis: Basis, earlier: "Listing | None") -> None:
        self.basis = basis
        self._present = basis.card.devices if basis.card else {}
        self._seen = basis.card.seen if basis.card else _NOTHING
        self._devices = {**basis.lost, **self._present}
        self.wish: Wish = basis.naming.wish(self._devices, basis.claims)
        self.offers: Mapping[str, Offer] = earlier.offers if earlier else {}
        self.by_resource: Mapping[str, Mapping[str, Offer]] = earlier.by_resource if earlier else {}
        self.notices: tuple[Finding, ...] = ()
        self.planned: frozenset[str] = frozenset()  # of the notices' subjects
        self.settling: Mapping[str, float] = earlier.settling if earlier else {}

    def list_devices(
        self,
        winners: Mapping[str, bool],
        holders: Holders,
        published: Mapping[str, Offer] | None,
        saved_since: Mapping[str, tuple[bool, float]],
        now: float,
    ) -> None:
        """`published` is None for the first list, which holds nothing back and goes by `saved_since`."""
        offers, settling = {}, {}
        by_resource: dict[str, dict[str, Offer]] = {}
        for device_id, slot in grant(self.wish, self._devices, self.basis.claims, winners).items():
            was = published.get(device_id) if published else None
            offer = self._offer(self._devices[device_id], slot, holders, was)
            if published is None and (saved := saved_since.get(device_id)) and saved[0] == offer.healthy:
                offer = replace(offer, since=saved[1])
            if published is not None and offer is not was and self._must_settle(offer, was):
                until = self.settling.get(device_id, now + _SETTLE)
                if now < until:
                    settling[device_id] = until
                    continue
            offers[device_id] = by_resource.setdefault(offer.resource, {})[offer.listed_id] = offer
        self.offers, self.by_resource, self.settling = offers, by_resource, settling
        listed = offers.keys() | settling.keys()
        self.notices = tuple(explain(self._seen, self._present, listed, self.basis.naming.pools, self._findings))
        if card := self.basis.card:
            self.notices += (*card.concerns, *self._of_idle_switch(card, listed))
            sound = all(one.severity is not Severity.UNHEALTHY for one in self.notices)
            is_meant = card.is_as_declared or (card.was_moved_to_host and not card.progress)
            on_purpose = card.is_planned_work or (is_meant and sound)
            self.planned = frozenset(one.subject for one in self.notices if on_purpose)

    def _of_idle_switch(self, card: Card, listed: Set[str]) -> Sequence[Finding]:
        """An NVSwitch need not be offered, but its faults count."""
        function = card.seen.functions.get(card.address)
        idle = function and not (function.is_gpu or card.excluded or card.address in listed)
        return self._findings(card.address) if idle else ()

    def _is_planned(self, device: Device, holder: Holder | None) -> bool:
        """A fault under a running VM never is."""
        card, lost = self.basis.card, device.id not in self._present
        if holder and holder.is_certain:
            return False
        subjects = {device.id, device.gpu, device.parent}
        if subjects & {*self.basis.cordoned, *(card.cordons if card else ())} or self.basis.naming.pools.cordon_of(
            device
        ):
            return True
        return card is not None and (card.is_planned_work or (lost and card.has_moved_on_from(device)))

    def _findings(self, subject: str) -> Sequence[Finding]:
        return self.basis.card.findings.get(subject, ()) if self.basis.card else ()

    def _must_settle(self, offer: Offer, was: Offer | None) -> bool:
        if offer.holder:
            return False
        if was:
            return was.resource != offer.resource
        return not offer.healthy or offer.device.id in self.settling

    def _offer(self, device: Device, slot: Slot, holders: Holders, was: Offer | None) -> Offer:
        found = list(self._findings(device.id)) if device.id in self._present else [checks.of_lost(device, self._seen)]
        deferred, holder = False, holders.by_device.get(device.id)
        # A free device that was withdrawn has not been given out since, whatever can or cannot be read now.
        known_free = holder is None and was is not None and not (was.healthy or was.holder)
        if found and holders.may_hold(device.id) and not known_free:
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
            holder=holder,
            kept_name=holder is not None and not self.basis.naming.is_todays(device, slot),
            withdraw_when_free=deferred,
            planned=not healthy and self._is_planned(device, holder),
        )
        return was if was and offer == was else offer


def _deferred(found: Finding) -> Finding:
    if found.withdraws(held=False) and not found.withdraws(held=True):
        return replace(found, severity=Severity.WARNING, message=f"{found.message} (withdrawn once it is free)")
    return found

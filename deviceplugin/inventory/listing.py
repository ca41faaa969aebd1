"""One card's part of the kubelet's lists."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from deviceplugin.cards.record import Card, Holders
from deviceplugin.health import checks
from deviceplugin.host.snapshot import Snapshot
from deviceplugin.inventory.naming import Naming, Wish, grant
from deviceplugin.inventory.not_offered import explain
from deviceplugin.kubelet.claims import Claim, Slot
from deviceplugin.model import Device, Finding, Offer
from deviceplugin.reasons import Severity

# The kernel takes a moment to finish a new device, and the kubelet to drop a renamed one.
_SETTLE = 0.2
_NOTHING = Snapshot()


class Basis(NamedTuple):
    """All that a card's listing depends on, apart from the other cards' names."""

    card: Card | None  # None once it has gone
    lost: Mapping[str, Device]
    claims: Mapping[str, Sequence[Claim]]
    naming: Naming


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
        self.settling: Mapping[str, float] = earlier.settling if earlier else {}

    def list_devices(
        self, winners: Mapping[str, bool], holders: Holders, published: Mapping[str, Offer] | None, now: float
    ) -> None:
        """`published` is None for the first list, which holds nothing back."""
        offers, settling = {}, {}
        by_resource: dict[str, dict[str, Offer]] = {}
        for device_id, slot in grant(self.wish, self._devices, self.basis.claims, winners).items():
            was = published.get(device_id) if published else None
            offer = self._offer(self._devices[device_id], slot, holders, was)
            if published is not None and offer is not was and self._must_settle(offer, was):
                until = self.settling.get(device_id, now + _SETTLE)
                if now < until:
                    settling[device_id] = until
                    continue
            offers[device_id] = by_resource.setdefault(offer.resource, {})[offer.listed_id] = offer
        self.offers, self.by_resource, self.settling = offers, by_resource, settling
        listed = offers.keys() | settling.keys()
        self.notices = tuple(explain(self._seen, self._present, listed, self.basis.naming.pools, self._findings))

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
        )
        return was if was and offer == was else offer


def _deferred(found: Finding) -> Finding:
    if found.withdraws(held=False) and not found.withdraws(held=True):
        return replace(found, severity=Severity.WARNING, message=f"{found.message} (withdrawn once it is free)")
    return found

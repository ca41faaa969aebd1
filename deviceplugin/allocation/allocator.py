"""Answers the kubelet's Allocate and GetPreferredAllocation from the inventory."""

import time
from collections.abc import Callable, Mapping, Sequence

from deviceplugin.allocation import placement
from deviceplugin.allocation.gate import Gate, why_refused
from deviceplugin.allocation.nodes import NotReady
from deviceplugin.api.status import Kind
from deviceplugin.cards.holding import occupies_group
from deviceplugin.config.names import variable
from deviceplugin.health import checks
from deviceplugin.health.finding import Finding
from deviceplugin.host.attributes import trouble_from
from deviceplugin.host.paths import HostPaths
from deviceplugin.inventory.engine import Engine
from deviceplugin.kubelet.claims import ADMISSION_TAKES, Claim
from deviceplugin.kubelet.contract import Grant, Refused, UnknownDevice
from deviceplugin.model import Offer
from deviceplugin.text import some


class Allocator:
    """Gives out only what it has just checked, and refuses when in doubt.

    `reconsider` recomputes and publishes the inventory at once. `rescan` asks for a look at the host, and
    `reread` for one that reads the device named.
    """

    def __init__(
        self,
        engine: Engine,
        paths: HostPaths,
        reconsider: Callable[[], None],
        rescan: Callable[[], None],
        reread: Callable[[str], None] | None = None,
    ) -> None:
        self._engine = engine
        self._gate = Gate(engine.node, paths, reread or (lambda _: rescan()))
        self._reconsider = reconsider
        self._rescan = rescan
        self._changed_lists_at = float("-inf")

    async def prepare(self, resource: str, containers: Sequence[Sequence[str]]) -> None:
        offers = {offer.device.id: offer for ids in containers for offer in (self._offer(resource, i) for i in ids)}
        try:
            await self._gate.check_types([offer.device for offer in offers.values() if offer.healthy])
        except NotReady as problem:
            raise _refusal(offers[problem.finding.subject], [problem.finding]) from problem

    def allocate(self, resource: str, containers: Sequence[Sequence[str]]) -> list[Grant]:
        claims = self._engine.claims
        slots = [(resource, listed_id) for ids in containers for listed_id in ids]
        offered = [[self._offer(resource, listed_id) for listed_id in dict.fromkeys(ids)] for ids in containers]
        if not all(offered):
            raise Refused("a container asked for no device")
        self._refresh_claims()
        claims.release(slots)  # the kubelet asks only for what is free
        try:
            mates = {offer.listed_id: self._group_mates(offer) for offers in offered for offer in offers}
            for offers in offered:
                self._check(offers, [other for others in offered if others is not offers for other in others], mates)
            grants = [self._grant(resource, offers) for offers in offered]
        except OSError as error:
            self._reconsider()
            raise Refused(f"the device cannot be checked: {trouble_from(error, None, 0).message}") from error
        except NotReady as problem:
            refusal = _refusal(self._engine.inventory.offers[problem.finding.subject], [problem.finding])
            self._reconsider()
            raise refusal from problem
        except Refused:
            self._reconsider()
            raise
        claims.allocated(slots)
        if any(mates.values()):
            self._changed_lists_at = time.monotonic()
            self._reconsider()
        return grants

    def prefer(self, resource: str, available: Sequence[str], required: Sequence[str], size: int) -> list[str]:
        engine = self._engine
        spread = engine.config.vgpu_placement == "spread"
        return placement.prefer(
            engine.inventory,
            resource,
            available,
            required,
            size,
            spread=spread,
            just_given=self._just_given(),
            is_held=self._claim_on,
        )

    def _just_given(self) -> list[str]:
        """The kubelet saves its checkpoint after each container, so what is not there yet is this one's.

        It also saves after each list, so that says nothing if the last Allocate caused one.
        """
        claims, resources = self._engine.claims, self._engine.inventory.resources
        self._refresh_claims()
        unsure = time.monotonic() - self._changed_lists_at < ADMISSION_TAKES
        recent = [
            (allocation.at, slot)
            for slot, allocation in claims.allocations.items()
            if not allocation.recorded or (unsure and abs(allocation.at - self._changed_lists_at) < 0.1)
        ]
        offers = (resources.get(name, {}).get(listed_id) for _, (name, listed_id) in sorted(recent, reverse=True))
        return [offer.device.id for offer in offers if offer]

    def _refresh_claims(self) -> None:
        """Pods are admitted back to back, quicker than the checkpoint's file event arrives."""
        if self._engine.claims.refresh():
            self._rescan()

    def _claim_on(self, offer: Offer) -> Claim | None:
        return self._engine.claims.of((offer.resource, offer.listed_id))

    def _offer(self, resource: str, listed_id: str) -> Offer:
        offer = self._engine.inventory.resources.get(resource, {}).get(listed_id)
        if offer is None:
            raise UnknownDevice(f"{resource} has no device {listed_id[:80]!r} on this node")
        return offer

    def _group_mates(self, offer: Offer) -> list[Offer]:
        """The other GPUs of its IOMMU group."""
        device, offers = offer.device, self._engine.inventory.offers
        if device.is_companion:
            return []
        members = [offers[i] for i in self._gate.finder.group_members(device) if i in offers and i != device.id]
        return [member for member in members if occupies_group(self._engine.snapshot.functions.get(member.device.id))]

    def _check(self, offers: list[Offer], other_containers: list[Offer], mates: Mapping[str, list[Offer]]) -> None:
        claims = self._engine.claims
        for offer in offers:
            if not offer.healthy or offer.withdraw_when_free:
                raise _refusal(offer, offer.faults or offer.findings)
            for claim in self._engine.held.get(offer.device.id, ()):
                if claims.of(claim[:2]):
                    raise Refused(f"{offer.listed_id} may be held by a pod as {claim.resource} {claim.device_id}")
            for mate in mates[offer.listed_id]:
                held = self._claim_on(mate) or mate in other_containers
                if held and mate not in offers:
                    raise _refusal(offer, [checks.group_in_use(offer.device, mate.device.id)])
            self._check_knowable(offer, [mate for mate in mates[offer.listed_id] if mate not in offers])
            self._gate.check_closed(offer.device)

    def _check_knowable(self, offer: Offer, mates: list[Offer]) -> None:
        """The kubelet vouches only for the name and ID that it asks for."""
        claims = self._engine.claims
        doubts = [mate.device.id for mate in mates if claims.unknowable((mate.resource, mate.listed_id))]
        renamed = offer.resource != offer.device.default_name
        if claims.sourceless and renamed and not self._engine.state.follows_holders:
            doubts.append(f"{offer.device.id} under another name")
        if doubts:
            why = f"{claims.checkpoint_problem}, and pod-resources gives no whole list"
            raise Refused(f"{offer.listed_id} is not known to be free: a pod may hold {some(doubts)} ({why})")

    def _grant(self, resource: str, offers: list[Offer]) -> Grant:
        # The kubelet's order is arbitrary, and KubeVirt attaches devices in ours.
        devices = sorted((offer.device for offer in offers), key=lambda device: device.id)
        nodes = self._gate.nodes_for(devices)
        name = variable(resource, mdev=devices[0].kind is Kind.MDEV)
        return Grant({name: ",".join(device.id for device in devices)}, nodes)


def _refusal(offer: Offer, findings: Sequence[Finding]) -> Refused:
    return Refused(why_refused(offer.listed_id, findings))

"""Who holds what over DRA: the claims that we prepared, and what pod-resources shows beside them."""

import time
from collections.abc import Iterator, Mapping

from deviceplugin.api.saved import PreparedClaim
from deviceplugin.dra.devices import name_of
from deviceplugin.inventory.engine import Engine, prepared_holders
from deviceplugin.kubelet.claims import Dynamic
from deviceplugin.model import Holder

_UNPREPARE_TAKES = 30.0  # from a pod's end; only after that is a claim taken for abandoned


class DraHolders:
    """Owns `dra_claims` in the saved state."""

    def __init__(self, engine: Engine, driver: str) -> None:
        self._engine = engine
        self._driver = driver
        self._claims = engine.state.dra_claims
        self._podless_since: dict[str, float] = {}
        self._ended: set[tuple[str, str]] = set()  # that pod-resources may still list

    def add(self, uid: str, claim: PreparedClaim) -> None:
        self._claims[uid] = claim
        self._podless_since.pop(uid, None)

    def drop(self, uid: str, name: tuple[str, str]) -> None:
        self._claims.pop(uid, None)
        self._ended.add(name)

    def by_device(self) -> Mapping[str, Holder]:
        return {device: Holder("dra", *one.pod) for device, one in self._unrecorded()} | prepared_holders(
            self._engine.state
        )

    def others(self, uid: str, name: tuple[str, str]) -> dict[str, str]:
        """By device, the claim that has it, of all but this one."""
        listed = {device: "/".join(one.claim) for device, one in self._unrecorded() if one.claim != name}
        others = (claim for key, claim in self._claims.items() if key != uid)
        return listed | {device.id: f"{one.namespace}/{one.name}" for one in others for device in one.devices}

    def is_listed(self, name: tuple[str, str]) -> bool:
        return any(one.claim == name for _, one in self._unrecorded())

    def abandoned(self) -> list[str]:
        """The claims whose pods have gone with no Unprepare, as when the driver was turned off first."""
        running, claims = self._engine.claims.running, self._engine.claims
        if running is None:
            return []
        in_use = {one.claim for one in claims.dynamic}
        self._podless_since = {
            uid: self._podless_since.get(uid, time.monotonic())
            for uid, claim in self._claims.items()
            if (claim.namespace, claim.name) not in in_use
            and running.pods.isdisjoint((claim.namespace, pod) for pod, _ in claim.pods)
        }
        return [uid for uid, since in self._podless_since.items() if running.asked > since + _UNPREPARE_TAKES]

    def _unrecorded(self) -> Iterator[tuple[str, Dynamic]]:
        """There are none unless the saved state was lost."""
        listed = [one for one in self._engine.claims.dynamic if one.driver == self._driver]
        self._ended &= {one.claim for one in listed}
        known = self._ended | {(claim.namespace, claim.name) for claim in self._claims.values()}
        if strangers := [one for one in listed if one.claim not in known]:
            ids = {name_of(one): one.id for devices in self._engine.node.devices.values() for one in devices.values()}
            yield from ((ids[one.device], one) for one in strangers if one.device in ids)

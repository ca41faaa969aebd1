"""Gives a claim its devices, and takes them back."""

import asyncio
import contextlib
import logging
import re
import weakref
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from deviceplugin.allocation.gate import Gate, why_refused
from deviceplugin.allocation.nodes import NotReady
from deviceplugin.api import reasons
from deviceplugin.api.saved import PreparedClaim, PreparedDevice
from deviceplugin.dra.claim_files import ClaimFiles
from deviceplugin.dra.devices import Served
from deviceplugin.dra.holders import DraHolders
from deviceplugin.host.attributes import trouble_from
from deviceplugin.inventory.engine import Engine
from deviceplugin.kubelet.contract import Refused
from deviceplugin.logs import fields
from deviceplugin.tasks import on_own_thread
from deviceplugin.text import cause

_log = logging.getLogger(__name__)

_T = TypeVar("_T")

_POD_CLAIM_NAME = "resource.kubernetes.io/pod-claim-name"
_FILE_NAME = re.compile(r"[A-Za-z0-9][-A-Za-z0-9]{0,62}")  # a UID, or a request's name
_MAX_PODS = 8  # of those that a claim is reserved for. A VFIO device serves one
_SAVE_TAKES = 10.0


class Parts(NamedTuple):
    """What preparing needs of the rest of the driver."""

    driver: str
    pool: str
    served: Callable[[], Mapping[str, Served]]  # by name, as of now
    fetch: Callable[[str, str], dict[str, Any]]  # a claim; it blocks
    reconsider: Callable[[], None]  # at once
    save: Callable[[], Awaitable[str | None]]  # returns why it could not


async def _off_the_loop(work: Callable[[], _T]) -> _T:
    """Not on the loop's pool, whose few threads a slow API server would take from the state file."""
    results: list[_T] = []
    await on_own_thread("dra-claim", lambda: results.append(work()))
    return results[0]


class Preparer:
    """A claim is on disk before the kubelet hears that it is prepared."""

    def __init__(self, engine: Engine, gate: Gate, holders: DraHolders, files: ClaimFiles, parts: Parts) -> None:
        self._engine = engine
        self._gate = gate
        self._holders = holders
        self._files = files
        self._parts = parts
        self._turns = weakref.WeakValueDictionary[str, asyncio.Lock]()

    async def prepare(self, uid: str, namespace: str, name: str) -> PreparedClaim:
        """Raises Refused."""
        if not _FILE_NAME.fullmatch(uid):
            raise Refused("that is not a claim's UID")
        async with self._turns.setdefault(uid, asyncio.Lock()):
            state = self._engine.state
            earlier = claim = state.dra_claims.get(uid)
            if claim is None or claim.boot != state.boot.id:
                claim = await self._admit(uid, await self._fetch(uid, namespace, name))
            try:
                await self._make_durable(uid, claim)
            except Refused:
                if claim is not earlier:
                    await self._forget(uid, namespace, name)
                raise
            return claim

    async def unprepare(self, uid: str, namespace: str, name: str) -> None:
        """It never fails, and never asks a device or the API server: the pod's deletion waits for it."""
        if _FILE_NAME.fullmatch(uid):
            async with self._turns.setdefault(uid, asyncio.Lock()):
                await self._forget(uid, namespace, name)

    async def _forget(self, uid: str, namespace: str, name: str) -> None:
        self._holders.drop(uid, (namespace, name))
        self._parts.reconsider()
        with contextlib.suppress(OSError, RuntimeError, TimeoutError):
            async with asyncio.timeout(_SAVE_TAKES):
                await _off_the_loop(lambda: self._files.remove(uid))
                await asyncio.shield(self._parts.save())

    async def _fetch(self, uid: str, namespace: str, name: str) -> dict[str, Any]:
        try:
            found = await _off_the_loop(lambda: self._parts.fetch(namespace, name))
        except Exception as error:
            raise Refused(f"cannot get the claim from the API server: {cause(error)[:300]}") from error
        if found["metadata"]["uid"] != uid:
            raise Refused("the claim has been replaced by another of its name")
        return found

    async def _admit(self, uid: str, found: dict[str, Any]) -> PreparedClaim:
        metadata, status = found["metadata"], found.get("status", {})
        name, requests = (metadata["namespace"], metadata["name"]), self._requests(status)
        try:
            await self._gate.check_types([one.device for one in self._check(uid, name, requests).values()])
            served = self._check(uid, name, requests)  # again, and from here to the record with no pause
            devices = self._with_nodes(served, requests, in_use_by_it=self._holders.is_listed(name))
        except NotReady as problem:
            raise Refused(why_refused(problem.finding.subject, [problem.finding])) from problem
        except OSError as error:
            raise Refused(f"the device cannot be checked: {trouble_from(error, None, 0).message}") from error
        pods = tuple((one["name"], one["uid"]) for one in status.get("reservedFor", ()) if one["resource"] == "pods")
        # A tenant can write anything there. It becomes a path, and is saved, so only what Kubernetes writes counts.
        template_name = _FILE_NAME.fullmatch(metadata.get("annotations", {}).get(_POD_CLAIM_NAME, ""))
        claim = PreparedClaim(
            *name, template_name and template_name[0], pods[:_MAX_PODS], devices, self._engine.state.boot.id
        )
        self._holders.add(uid, claim)
        self._parts.reconsider()
        _log.info("prepared", extra=fields(claim="/".join(name), devices=",".join(one.id for one in devices)))
        return claim

    def _requests(self, status: dict[str, Any]) -> dict[str, str]:
        """By device. A subrequest's name is left out, as the kubelet and KubeVirt need."""
        results = status.get("allocation", {}).get("devices", {}).get("results", ())
        ours = [one for one in results if one["driver"] == self._parts.driver]
        if not ours or any(one["pool"] != self._parts.pool for one in ours):
            raise Refused("the claim is not allocated on this node")
        if any(one.get("adminAccess") for one in ours):
            raise Refused("adminAccess is not served: a VFIO device can be opened only once")
        requests = {one["device"]: one["request"].partition("/")[0] for one in ours}
        if not all(map(_FILE_NAME.fullmatch, requests.values())):
            raise Refused("a request's name is not a DNS label")
        return requests

    def _check(self, uid: str, name: tuple[str, str], requests: Mapping[str, str]) -> dict[str, Served]:
        served, others, chosen = self._parts.served(), self._holders.others(uid, name), {}
        for device_name in sorted(requests):
            if (one := served.get(device_name)) is None:
                raise Refused(f"{device_name[:80]} is not on this node now, or is no longer served over DRA")
            for member in {one.device.id, *self._gate.finder.group_members(one.device)}:
                if member in others:
                    # This goes into the pod's events, so it does not name another tenant's claim.
                    raise Refused(f"another claim holds {member}, which {one.device.id} is or shares a group with")
                if member in self._engine.held:
                    raise Refused(f"a pod may hold {member} through the device plugin")
            if faults := [found for found in one.faults(held=False) if found.reason != reasons.CHANGING_SIDES]:
                raise Refused(why_refused(one.device.id, faults))
            chosen[device_name] = one
        return chosen

    def _with_nodes(
        self, served: Mapping[str, Served], requests: Mapping[str, str], in_use_by_it: bool
    ) -> tuple[PreparedDevice, ...]:
        for one in () if in_use_by_it else served.values():
            self._gate.check_closed(one.device)
        own = {name: self._gate.nodes_for([one.device]) for name, one in served.items()}
        # An EGM node goes only with all of its GPUs.
        of_all = self._gate.nodes_for([one.device for one in served.values()])
        shared = [node for node in of_all if not any(node in nodes for nodes in own.values())]
        return tuple(
            PreparedDevice(one.device.id, name, one.device.card, requests[name], (*own[name], *shared), one.attributes)
            for name, one in served.items()
        )

    async def _make_durable(self, uid: str, claim: PreparedClaim) -> None:
        try:
            async with asyncio.timeout(_SAVE_TAKES):
                await _off_the_loop(lambda: self._files.write(uid, claim))
                problem = await asyncio.shield(self._parts.save())
        except (OSError, RuntimeError) as error:  # a timeout is one; the second, if no thread can be started
            problem = f"{getattr(error, 'filename', None) or 'the disk'}: {cause(error)}"
        if problem:
            raise Refused(f"the claim cannot be recorded: {problem}")

"""The budget of the whole cluster, with no central component.

Each place is a Lease with a fixed name, so the API server's conflict check keeps their number. A stopped rule is one
more Lease. A node follows them with one watch, and only while it has or wants something.
"""

import asyncio
import contextlib
import math
import random
import time
from collections.abc import Callable, Set
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, NamedTuple

from deviceplugin.api.rollout import CARD, CHANGE, DRAIN, LABEL, STOP, WHY, lease_name
from deviceplugin.api.saved import State, Stop
from deviceplugin.api.status import SourceState, timestamp
from deviceplugin.cards.observations import Feedback
from deviceplugin.changes.budget import Budget
from deviceplugin.kube import Kube, KubeError
from deviceplugin.tasks import Prompt, backoff
from deviceplugin.text import cause

if TYPE_CHECKING:
    from deviceplugin.kube.client import KubeClient

# As parts of a Lease's duration: until it is renewed, until its holder stops trusting it, and the longest pause
# before a node tries for a free one.
_RENEW_AFTER, _SURE_FOR, _LONGEST_PAUSE = 1 / 4, 3 / 4, 1 / 30
_MOST_NODES = 5000
_LISTING_TAKES = 1.5  # until the kubelet is sure to know of a card that is back on sale
_MAX_RETRY, _MAX_WHY = 60.0, 1000


class _Lease(NamedTuple):
    document: dict[str, Any]
    seen_at: float  # when it last changed, by our clock: the nodes' clocks need not agree

    @property
    def name(self) -> str:
        return str(self.document["metadata"]["name"])

    @property
    def kind(self) -> str:
        return str(self.document["metadata"]["labels"][LABEL])

    @property
    def holder(self) -> str:
        return str(self.document.get("spec", {}).get("holderIdentity") or "")

    @property
    def place(self) -> str:
        return f"{self.kind} {self.annotation(CARD)}"

    @property
    def expires_at(self) -> float:
        return self.seen_at + float(self.document.get("spec", {}).get("leaseDurationSeconds") or math.inf) + 1

    def annotation(self, key: str) -> str:
        return str((self.document["metadata"].get("annotations") or {}).get(key, ""))


class ClusterBudget(Budget):
    """`run` does the talking, so a pass never waits. In doubt a card has no place."""

    def __init__(self, state: State, feedback: Feedback, kube: Kube, node: str, namespace: str) -> None:
        super().__init__(state, feedback)
        self._kube, self._node, self._namespace = kube, node, namespace
        self._leases: dict[str, _Lease] | None = None  # None while they are not followed
        self._wanted: set[str] = set(self._held)
        self._give_back_at = 0.0
        self._asked_of_stops = self._minds_stops = False
        self._lifted: set[str] = set()  # the names of our stops that are still to be deleted
        self._due: dict[str, float] = {}  # by free Lease: when we try for it
        self._problem: str | None = None
        self._prompted = Prompt()

    @property
    def source_states(self) -> list[SourceState]:
        if self._problem:
            return [SourceState("rollout", "reduced", f"{self._problem}; cards that need a place wait")]
        return [SourceState("rollout", "idle" if self._leases is None else "working")]

    @property
    def why_no_place(self) -> str:
        return f"a place in the budget ({self._problem})" if self._problem else super().why_no_place

    def take(self, kind: str, card: str) -> bool:
        self._asked.add(f"{kind} {card}")
        return self.has(kind, card)

    def has(self, kind: str, card: str) -> bool:
        return self._held.get(f"{kind} {card}", 0.0) > time.monotonic()

    def end_pass(self, rules: Callable[[], Set[str]]) -> None:
        if (self._asked, self._asked_of_stops) != (self._wanted, self._minds_stops):
            self._wanted, self._minds_stops = self._asked, self._asked_of_stops
            self._prompted.set()
        if not self._held.keys() <= self._asked:
            self._give_back_at = time.monotonic() + _LISTING_TAKES
        self._asked_of_stops = False
        super().end_pass(rules)

    def stop(self, rule: str, card: str, why: str) -> None:
        super().stop(rule, card, why)
        self._prompted.set()

    def why_stopped(self, rule: str) -> str | None:
        self._asked_of_stops = True
        if lease := (self._leases or {}).get(lease_name(STOP, rule)):
            return f"{lease.annotation(CARD)} on {lease.holder}: {lease.annotation(WHY)}"
        return super().why_stopped(rule)

    def _lift(self, rule: str) -> None:
        super()._lift(rule)
        self._lifted.add(lease_name(STOP, rule))
        self._prompted.set()

    @property
    def _has_business(self) -> bool:
        has_leases = any(lease.holder == self._node for lease in (self._leases or {}).values())
        return bool(self._wanted or self._minds_stops or self._stops or self._lifted or has_leases)

    @property
    def _lasts(self) -> int:
        return math.ceil(self._feedback.cards.config.timings.rollout_lease)

    async def run(self) -> None:
        failures = 0
        while True:
            started = time.monotonic()
            try:
                await self._serve(await self._kube.client())
            except Exception as error:
                failures = failures + 1 if time.monotonic() < started + self._lasts else 0
                if not (isinstance(error, KubeError) and error.code == HTTPStatus.GONE):
                    self._problem = f"cannot use the Leases: {cause(error)[:300]}"
                    self._feedback.tell()
                most = min(_MAX_RETRY, self._lasts * (_LONGEST_PAUSE if self._held else 1 / 2))
                await asyncio.sleep(backoff(failures, self._lasts * _LONGEST_PAUSE, most) * random.uniform(0.5, 1))
            while not self._has_business:
                self._problem = None
                await self._prompted.sleep(None)

    async def _serve(self, client: "KubeClient") -> None:
        async def follow() -> None:
            while True:
                async with contextlib.aclosing(client.leases(self._namespace, LABEL)) as changes:
                    async for documents in changes:
                        self._see(documents)

        following = asyncio.create_task(follow())
        following.add_done_callback(lambda _: self._prompted.set())
        try:
            while self._has_business:
                if following.done():
                    following.result()
                await self._prompted.sleep(None if self._leases is None else await self._act(client))
        finally:
            following.cancel()
            self._leases, self._due = None, {}  # time without a view must not count against a holder

    def _see(self, documents: dict[str, dict[str, Any]]) -> None:
        now, earlier, self._leases = time.monotonic(), self._leases or {}, {}
        for name, document in documents.items():
            is_same = name in earlier and earlier[name].document == document
            self._leases[name] = earlier[name] if is_same else _Lease(document, now)
        own = [lease for lease in self._leases.values() if lease.holder == self._node]
        for place in (lost := self._held.keys() - {lease.place for lease in own}):
            del self._held[place]
        for rule, stop in list(self._stops.items()):
            lease = self._leases.get(lease_name(STOP, rule))
            if lease.holder != self._node if lease else stop.is_published:  # another's stands, or ours was cleared
                del self._stops[rule]
        for lease in own:
            if lease.kind == STOP and lease.name not in self._lifted:
                stop = Stop(lease.annotation(CARD), lease.annotation(WHY))
                self._stops.setdefault(lease.name.removeprefix(lease_name(STOP, "")), stop).is_published = True
        if lost or earlier.keys() != self._leases.keys():
            self._feedback.tell()
        self._prompted.set()

    async def _act(self, client: "KubeClient") -> float:
        """Makes at most one request, since each may change the picture. Returns how long there is nothing to do."""
        try:
            rest = await self._next_request(client)
        except KubeError as error:
            if error.code not in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                raise
            self._due, rest = {}, self._lasts * _LONGEST_PAUSE  # another node was quicker, and the watch will tell
        self._problem = None
        return rest

    async def _next_request(self, client: "KubeClient") -> float:
        leases, now = self._leases or {}, time.monotonic()
        own = [lease for lease in leases.values() if lease.holder == self._node]
        self._lifted &= {lease.name for lease in own}
        for name in self._lifted:
            await client.delete_lease(self._namespace, name)
            self._see({key: lease.document for key, lease in (self._leases or {}).items() if key != name})
            return 0
        places = [lease for lease in own if lease.kind != STOP]
        if rule := next((rule for rule, stop in self._stops.items() if not stop.is_published), None):
            # Before its place is given back, or the next node would try the same rule.
            name, stop = lease_name(STOP, rule), self._stops[rule]
            wait = 0 if places else self._due.setdefault(name, now + self._pause()) - now
            return (
                wait if wait > 0 else await self._put(client, name, STOP, {CARD: stop.card, WHY: stop.why[:_MAX_WHY]})
            )
        times = [now + self._lasts]
        for lease in places:
            is_wanted = lease.place in self._wanted
            renew_at = self._held.get(lease.place, 0.0) - self._lasts * (_SURE_FOR - _RENEW_AFTER)
            times.append(renew_at if is_wanted else self._give_back_at)
            if times[-1] <= now:
                about = {CARD: lease.annotation(CARD)} if is_wanted else None
                return await self._put(client, lease.name, lease.kind, about)
        lacking, due = sorted(self._wanted - {lease.place for lease in places}), {}
        for kind in (CHANGE, DRAIN):
            card = next((place.partition(" ")[2] for place in lacking if place.startswith(kind)), None)
            taken = {name: lease.expires_at for name, lease in leases.items() if lease.kind == kind and lease.holder}
            taken = {name: until for name, until in taken.items() if until > now}
            times += taken.values()
            if card and len(taken) < self._limit:
                name = next(name for n in range(self._limit) if (name := lease_name(kind, n)) not in taken)
                due[name] = self._due.get(name) or now + self._pause()
                if due[name] <= now:
                    self._due = {}
                    return await self._put(client, name, kind, {CARD: card})
        self._due = due
        return max(min(*times, *due.values(), math.inf) - now, 0.01)

    def _pause(self) -> float:
        """Short pauses are rare, so however many nodes wait, only one or two try before they see a winner."""
        return self._lasts * _LONGEST_PAUSE * max(0.0, 1 + math.log(1 - random.random(), _MOST_NODES))

    async def _put(self, client: "KubeClient", name: str, kind: str, about: dict[str, str] | None) -> float:
        """With nothing `about` it, the Lease is given back."""
        metadata: dict[str, Any] = {"name": name, "namespace": self._namespace, "labels": {LABEL: kind}}
        if there := (self._leases or {}).get(name):
            metadata["resourceVersion"] = there.document["metadata"]["resourceVersion"]
        spec: dict[str, object] = {}
        if about:
            sent_at = f"{timestamp(now := time.time())[:-1]}.{int(now % 1 * 1e6):06}Z"
            metadata["annotations"], spec = about, {"holderIdentity": self._node, "renewTime": sent_at}
            spec |= {} if kind == STOP else {"leaseDurationSeconds": self._lasts}
        sure_until = time.monotonic() + self._lasts * _SURE_FOR
        written = await client.put_lease({"metadata": metadata, "spec": spec})
        if self._leases is not None and self._leases.get(name) is there:  # or else the watch has been quicker
            self._see({key: lease.document for key, lease in self._leases.items()} | {name: written})
        if about and kind != STOP:
            self._held[f"{kind} {about[CARD]}"] = sure_until
            self._feedback.tell()
        return 0

"""What to tell the cluster: events, and the Node's condition. No I/O."""

from collections.abc import Iterable
from typing import NamedTuple

from deviceplugin.api import reasons
from deviceplugin.api.reasons import Action, Severity
from deviceplugin.api.status import Identity
from deviceplugin.cards.card import Cards, Verdict
from deviceplugin.health.finding import Finding
from deviceplugin.holders.holder import Holder
from deviceplugin.report.log import Transition
from deviceplugin.report.samples import ActiveVgpu
from deviceplugin.text import printable, some

_MAX_MESSAGE = 1000
_CARD_EVENTS = {
    reasons.CARD_MISSING: "GPUMissing",
    reasons.CARD_IDLE: "GPUIdle",
    reasons.CARD_REPLACED: "GPUReplaced",
    reasons.NOT_AS_DECLARED: "GPUNotAsDeclared",
}


class Topic(NamedTuple):
    """Changes with one topic make one event."""

    gpu: str
    healthy: bool
    namespace: str | None = None  # with the next two, a pod; otherwise the Node
    pod: str | None = None
    pod_uid: str | None = None
    vm: str | None = None  # with this, the pod's VMI. It is only what the pod's name suggests


class Event(NamedTuple):
    topic: Topic
    type: str
    reason: str
    message: str


class Condition(NamedTuple):
    healthy: bool
    reason: str
    message: str


def topics(transitions: Iterable[Transition]) -> Iterable[tuple[Topic, Verdict]]:
    for verdict, _ in transitions:
        yield Topic(verdict.device.gpu, verdict.healthy), verdict
        yield from ((topic, verdict) for topic in _of_its_tenant(verdict.device.gpu, verdict.healthy, verdict.holder))


def _of_its_tenant(gpu: str, healthy: bool, held: Holder | None) -> Iterable[Topic]:
    if held and held.pod:
        yield (on_pod := Topic(gpu, healthy, held.namespace, held.pod, held.pod_uid))
        yield from [on_pod._replace(vm=held.vm)] * bool(held.vm)


def unlicensed(vgpus: Iterable[ActiveVgpu]) -> set[Event]:
    events = set()
    for vgpu in (own for own in vgpus if own.sample.is_slowed):
        message = (
            f"The vGPU {vgpu.device or vgpu.sample.instance} of {vgpu.gpu} has no licence, so NVIDIA slows it down."
        )
        for topic in (Topic(vgpu.gpu, False), *_of_its_tenant(vgpu.gpu, False, vgpu.holder)):
            events.add(Event(topic, "Warning", "GPUUnlicensed", _fit(f"{message} Check the guest's licence client.")))
    return events


def event(topic: Topic, verdicts: Iterable[Verdict], identity: Identity | None = None) -> Event:
    ordered = sorted(verdicts, key=lambda verdict: (not verdict.failures, verdict.device.id))
    first, names = ordered[0], some(sorted({verdict.reported_as for verdict in ordered}))
    what = f"{first.device.id} ({names}) is"
    if len(ordered) > 1:
        what = f"{len(ordered)} devices of GPU {topic.gpu} ({names}) are"
    holders = some(sorted({verdict.holder.name for verdict in ordered if verdict.holder}))
    whose = (f" Held by {holders}." if holders else "") + (f" Card: {identity.summary}." if identity else "")
    if topic.healthy:
        return Event(topic, "Normal", "GPUHealthy", _fit(f"{what} Healthy again.{whose}"))
    fault, kind = (first.failures or first.faults)[0], "Warning" if first.failures else "Normal"
    advice = f" {fault.remedy}" if first.failures or fault.action is Action.NONE else " This is planned work."
    why = fault.for_tenants if topic.pod else f"{fault.reason}: {fault.message}"
    return Event(topic, kind, "GPUUnhealthy", _fit(f"{what} Unhealthy: {why}.{whose}{advice}"))


def card_events(cards: Cards) -> set[Event]:
    """What stands against cards that have no listed device to speak for them, and the news of a swap."""
    problems = cards.card_problems
    listed = {verdict.device.card for verdict in cards.verdicts.values()} if problems else set()
    told = [("Warning", one) for one in problems if one.subject not in listed or one.reason == reasons.NOT_AS_DECLARED]
    told += [("Normal", one) for one in cards.notices if one.reason == reasons.CARD_REPLACED]
    return {
        Event(Topic(one.subject, False), kind, _CARD_EVENTS.get(one.reason, "GPUUnhealthy"), _fit(_said(one, cards)))
        for kind, one in told
    }


def steps_taken(card: str, writer: str, account: str) -> Event:
    """Never a Warning: if the card ends up wrong, that has an event of its own."""
    return Event(Topic(card, True), "Normal", f"GPU{writer.title().replace('-', '')}", _fit(f"{card}: {account}"))


def bad_config(problem: str, outcome: str) -> Event:
    return Event(Topic("", False), "Warning", "GPUPluginConfigInvalid", _fit(f"{outcome}: {problem}"))


def _said(notice: Finding, cards: Cards) -> str:
    identity = None if notice.reason in _CARD_EVENTS else cards.identity_of(notice.subject)
    return f"{notice.reason}: {notice.message}.{f' Card: {identity.summary}.' if identity else ''} {notice.remedy}"


def condition(cards: Cards) -> Condition:
    verdicts = cards.verdicts.values()
    failed = [
        (verdict.device.gpu, verdict.failures[0]) for verdict in verdicts if not verdict.healthy and verdict.failures
    ]
    idle = [(one.subject, one) for one in cards.card_problems if one.severity is Severity.UNHEALTHY]
    causes = some(sorted({f"{gpu} ({fault.reason})" for gpu, fault in (*failed, *idle)}), limit=8)
    if failed:
        return Condition(
            False, "DevicesUnhealthy", _fit(f"{len(failed)} of {len(verdicts)} devices have failed: {causes}")
        )
    if idle:
        reason = "CardsMissing" if any(one.reason == reasons.CARD_MISSING for _, one in idle) else "CardsUnhealthy"
        return Condition(False, reason, _fit(f"Missing or failed, with nothing offered: {causes}"))
    if not verdicts:
        why = some(notice.message for notice in cards.notices)
        return Condition(True, "NoDevices", _fit(f"No device is offered: {why}"))
    return Condition(True, "DevicesHealthy", f"None of the {len(verdicts)} devices has failed")


def _fit(message: str) -> str:
    return printable(message).encode()[:_MAX_MESSAGE].decode(errors="ignore")

"""What to tell the cluster: events, and the Node's condition. No I/O."""

from collections.abc import Iterable
from typing import NamedTuple

from deviceplugin.api import reasons
from deviceplugin.api.reasons import Action, Severity
from deviceplugin.api.status import Identity
from deviceplugin.health.finding import Finding
from deviceplugin.model import Inventory, Offer
from deviceplugin.report.changes import Transition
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


class Event(NamedTuple):
    topic: Topic
    type: str
    reason: str
    message: str


class Condition(NamedTuple):
    healthy: bool
    reason: str
    message: str


def topics(transitions: Iterable[Transition]) -> Iterable[tuple[Topic, Offer]]:
    for offer, _ in transitions:
        yield Topic(offer.device.gpu, offer.healthy), offer
        held = offer.holder
        if held and held.pod:
            yield Topic(offer.device.gpu, offer.healthy, held.namespace, held.pod, held.pod_uid), offer


def event(topic: Topic, offers: Iterable[Offer], identity: Identity | None = None) -> Event:
    ordered = sorted(offers, key=lambda offer: (not offer.failures, offer.device.id))
    first, names = ordered[0], some(sorted({offer.resource for offer in ordered}))
    what = f"{first.device.id} ({names}) is"
    if len(ordered) > 1:
        what = f"{len(ordered)} devices of GPU {topic.gpu} ({names}) are"
    holders = some(sorted({offer.holder.name for offer in ordered if offer.holder}))
    whose = (f" Held by {holders}." if holders else "") + (f" Card: {identity.summary}." if identity else "")
    if topic.healthy:
        return Event(topic, "Normal", "GPUHealthy", _fit(f"{what} Healthy again.{whose}"))
    fault, kind = (first.failures or first.faults)[0], "Warning" if first.failures else "Normal"
    advice = f" {fault.remedy}" if first.failures or fault.action is Action.NONE else " This is planned work."
    why = fault.for_tenants if topic.pod else f"{fault.reason}: {fault.message}"
    return Event(topic, kind, "GPUUnhealthy", _fit(f"{what} Unhealthy: {why}.{whose}{advice}"))


def card_events(inventory: Inventory) -> set[Event]:
    """What stands against cards that have no listed device to speak for them, and the news of a swap."""
    problems = inventory.card_problems
    listed = {offer.device.card for offer in inventory.offers.values()} if problems else set()
    told = [("Warning", one) for one in problems if one.subject not in listed or one.reason == reasons.NOT_AS_DECLARED]
    told += [("Normal", one) for one in inventory.notices if one.reason == reasons.CARD_REPLACED]
    return {
        Event(
            Topic(one.subject, False), kind, _CARD_EVENTS.get(one.reason, "GPUUnhealthy"), _fit(_said(one, inventory))
        )
        for kind, one in told
    }


def steps_taken(card: str, writer: str, account: str) -> Event:
    """Never a Warning: if the card ends up wrong, that has an event of its own."""
    return Event(Topic(card, True), "Normal", f"GPU{writer.capitalize()}", _fit(f"{card}: {account}"))


def bad_config(problem: str, outcome: str) -> Event:
    return Event(Topic("", False), "Warning", "GPUPluginConfigInvalid", _fit(f"{outcome}: {problem}"))


def _said(notice: Finding, inventory: Inventory) -> str:
    identity = None if notice.reason in _CARD_EVENTS else inventory.identities.get(notice.subject)
    return f"{notice.reason}: {notice.message}.{f' Card: {identity.summary}.' if identity else ''} {notice.remedy}"


def condition(inventory: Inventory) -> Condition:
    offers = inventory.offers.values()
    failed = [(offer.device.gpu, offer.failures[0]) for offer in offers if not offer.healthy and offer.failures]
    cards = [(one.subject, one) for one in inventory.card_problems if one.severity is Severity.UNHEALTHY]
    causes = some(sorted({f"{gpu} ({fault.reason})" for gpu, fault in (*failed, *cards)}), limit=8)
    if failed:
        return Condition(
            False, "DevicesUnhealthy", _fit(f"{len(failed)} of {len(offers)} devices have failed: {causes}")
        )
    if cards:
        reason = "CardsMissing" if any(one.reason == reasons.CARD_MISSING for _, one in cards) else "CardsUnhealthy"
        return Condition(False, reason, _fit(f"Missing or failed, with nothing offered: {causes}"))
    if not offers:
        why = some(notice.message for notice in inventory.notices)
        return Condition(True, "NoDevices", _fit(f"No device is offered: {why}"))
    return Condition(True, "DevicesHealthy", f"None of the {len(offers)} devices has failed")


def _fit(message: str) -> str:
    return printable(message).encode()[:_MAX_MESSAGE].decode(errors="ignore")

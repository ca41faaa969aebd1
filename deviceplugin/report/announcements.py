"""What to tell the cluster: events, and the Node's condition. No I/O."""

from collections.abc import Iterable
from typing import NamedTuple

from deviceplugin import reasons
from deviceplugin.model import Inventory, Offer
from deviceplugin.report.changes import Transition
from deviceplugin.text import printable, some

CONDITION_TYPE = "GPUDevicesHealthy"
_MAX_MESSAGE = 1000
# Out of service by design, not by fault.
_INTENDED = (reasons.GROUP_IN_USE, reasons.CORDONED)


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


def event(topic: Topic, offers: Iterable[Offer]) -> Event:
    ordered = sorted(offers, key=lambda offer: offer.device.id)
    first, names = ordered[0], some(sorted({offer.resource for offer in ordered}))
    what = f"{first.device.id} ({names}) is"
    if len(ordered) > 1:
        what = f"{len(ordered)} devices of GPU {topic.gpu} ({names}) are"
    if topic.healthy:
        return Event(topic, "Normal", "GPUHealthy", _fit(f"{what} Healthy again."))
    fault = first.faults[0]
    kind = "Normal" if fault.reason in _INTENDED else "Warning"
    return Event(
        topic,
        kind,
        "GPUUnhealthy",
        _fit(f"{what} Unhealthy: {fault.reason}: {fault.message}. {fault.remedy}"),
    )


def condition(inventory: Inventory) -> Condition:
    offers = inventory.offers.values()
    failed = [
        (o.device.gpu, faults[0]) for o in offers if (faults := [f for f in o.faults if f.reason not in _INTENDED])
    ]
    if failed:
        causes = some(sorted({f"{gpu} ({fault.reason})" for gpu, fault in failed}), limit=8)
        return Condition(
            False, "DevicesUnhealthy", _fit(f"{len(failed)} of {len(offers)} devices have failed: {causes}")
        )
    if not offers:
        why = some(notice.message for notice in inventory.notices)
        return Condition(True, "NoDevices", _fit(f"No device is offered: {why}"))
    return Condition(True, "DevicesHealthy", f"None of the {len(offers)} devices has failed")


def _fit(message: str) -> str:
    return printable(message).encode()[:_MAX_MESSAGE].decode(errors="ignore")

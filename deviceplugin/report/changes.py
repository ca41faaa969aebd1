"""What differs between two inventories, and the log lines that say so, once each."""

import logging
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from deviceplugin.api.reasons import CARD_REPLACED
from deviceplugin.api.status import SourceState
from deviceplugin.health.finding import Finding
from deviceplugin.logs import fields
from deviceplugin.model import Inventory, Offer

_log = logging.getLogger(__name__)


class Transition(NamedTuple):
    """A device turned Healthy or Unhealthy, or was Unhealthy when first listed."""

    offer: Offer
    was: Offer | None


class _Line(NamedTuple):
    """What there is to say of one device."""

    offer: Offer
    message: str
    found: Finding | None = None
    cleared: str | None = None


def log_changes(old: Inventory, new: Inventory) -> list[Transition]:
    """The same news of several vGPUs of one GPU makes one line."""
    transitions = []
    lines: list[_Line] = []
    for offer in changed_offers(new, old):
        was = old.offers.get(offer.device.id)
        lines += _news_of(offer, was)
        if offer.healthy != (was.healthy if was else True):
            transitions.append(Transition(offer, was))
    lines += [_Line(o, "device is no longer listed") for o in changed_offers(old, new) if o.device.id not in new.offers]
    alike: dict[object, list[_Line]] = {}
    for line in lines:
        device = line.offer.device
        key = device.gpu if device.is_vgpu else device.id, line.message, line.found and line.found.reason, line.cleared
        alike.setdefault(key, []).append(line)
    for same in alike.values():
        _log_once(same)
    known = set(old.notices)
    for notice in new.notices:
        if notice not in known:
            _log_finding(
                "card has changed" if notice.reason == CARD_REPLACED else "not offered", notice, device=notice.subject
            )
    return transitions


def changed_offers(one: Inventory, other: Inventory) -> list[Offer]:
    """The offers of `one` that `other` does not have. A resource that has not changed is the same object."""
    resources = one.resources or {"": one.offers}
    differing = (offers for name, offers in resources.items() if offers is not other.resources.get(name))
    return [
        offer for offers in differing for offer in offers.values() if offer is not other.offers.get(offer.device.id)
    ]


def _news_of(offer: Offer, was: Offer | None) -> Iterator[_Line]:
    about = {"device": offer.device.id, "resource": offer.resource}
    before = was.findings if was else ()
    if offer.kept_name and not (was and was.kept_name):
        message = "device keeps the name and ID under which a pod may hold it"
        _log.info(message, extra=fields(**about, listed_id=offer.listed_id))
    if offer.healthy and was is None:
        _log.info("device is Healthy", extra=fields(**about))
    elif offer.healthy and was and not was.healthy:
        yield _Line(offer, "device is Healthy", cleared=",".join(dict.fromkeys(found.reason for found in was.faults)))
    elif set(offer.findings) < set(before):
        ended = {found.reason for found in before if found not in offer.findings}
        yield _Line(offer, "a finding ended", cleared=",".join(sorted(ended)))
    for found in offer.findings:
        if found not in before:
            yield _Line(offer, "device is Unhealthy" if found in offer.faults else "device has a warning", found)


def _log_once(lines: list[_Line]) -> None:
    first, ids = lines[0], list(dict.fromkeys(line.offer.device.id for line in lines))
    about = {"device": ids[0], "resource": ",".join(sorted({line.offer.resource for line in lines}))}
    if len(ids) > 1:
        about |= {"device": first.offer.device.gpu, "devices": ",".join(ids)}
    about["holders"] = ", ".join(sorted({holder.name for line in lines if (holder := line.offer.holder)}))
    own = [line.found for line in lines if line.found and line.offer is first.offer]
    for found in own:
        _log_finding(first.message, found, **about)
    if not own:
        _log.info(first.message, extra=fields(**about, cleared=first.cleared))


def _log_finding(message: str, found: Finding, **about: str) -> None:
    _log.warning(message, extra=fields(**about, reason=found.reason, detail=found.message, remedy=found.remedy))


class SourceLog:
    """Says when a source of knowledge stops working, and when it works again."""

    def __init__(self) -> None:
        self._reduced: dict[str, str] = {}

    def log_changes(self, sources: Iterable[SourceState]) -> None:
        for source in sources:
            if source.state == "reduced" and self._reduced.get(source.source) != source.detail:
                self._reduced[source.source] = source.detail
                _log.warning("%s", source.detail, extra=fields(source=source.source, coverage="reduced"))
            elif source.state == "working" and self._reduced.pop(source.source, None) is not None:
                _log.info("source works again", extra=fields(source=source.source, coverage="working"))

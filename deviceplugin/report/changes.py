"""What differs between two inventories, and the log lines that say so, once each."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

from deviceplugin.logs import fields
from deviceplugin.model import Coverage, Finding, Inventory, Offer

_log = logging.getLogger(__name__)


class Transition(NamedTuple):
    """A device turned Healthy or Unhealthy, or was Unhealthy when first listed."""

    offer: Offer
    was: Offer | None


def log_changes(old: Inventory, new: Inventory) -> list[Transition]:
    transitions = []
    for device_id, offer in new.offers.items():
        was = old.offers.get(device_id)
        if offer is not was:
            _log_offer(offer, was)
            if offer.healthy != (was.healthy if was else True):
                transitions.append(Transition(offer, was))
    for device_id in sorted(old.offers.keys() - new.offers.keys()):
        _log.info(
            "device is no longer listed",
            extra=fields(device=device_id, resource=old.offers[device_id].resource),
        )
    known = set(old.notices)
    for notice in new.notices:
        if notice not in known:
            _log_finding("not offered", notice, device=notice.subject)
    return transitions


def _log_offer(offer: Offer, was: Offer | None) -> None:
    about = {"device": offer.device.id, "resource": offer.resource}
    before = was.findings if was else ()
    if offer.kept_name and not (was and was.kept_name):
        message = "device keeps the name and ID under which a pod may hold it"
        _log.info(message, extra=fields(**about, listed_id=offer.listed_id))
    if offer.healthy and not (was and was.healthy):
        cleared = ",".join(dict.fromkeys(found.reason for found in was.faults)) if was else None
        _log.info("device is Healthy", extra=fields(**about, cleared=cleared))
    elif set(offer.findings) < set(before):
        ended = {found.reason for found in before if found not in offer.findings}
        _log.info("a finding ended", extra=fields(**about, cleared=",".join(sorted(ended))))
    for found in offer.findings:
        if found not in before:
            _log_finding("device is Unhealthy" if found in offer.faults else "device has a warning", found, **about)


def _log_finding(message: str, found: Finding, **about: str) -> None:
    _log.warning(message, extra=fields(**about, reason=found.reason, detail=found.message, remedy=found.remedy))


class CoverageLog:
    def __init__(self) -> None:
        self._reduced: dict[str, str] = {}

    def follow(self, sources: Iterable[Coverage]) -> None:
        for source in sources:
            if source.state == "reduced" and self._reduced.get(source.source) != source.detail:
                self._reduced[source.source] = source.detail
                _log.warning("%s", source.detail, extra=fields(source=source.source, coverage="reduced"))
            elif source.state == "working" and self._reduced.pop(source.source, None) is not None:
                _log.info("source works again", extra=fields(source=source.source, coverage="working"))

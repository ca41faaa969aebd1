"""What the operator's commands do to the daemon's state."""

import logging
import time

from deviceplugin import addresses, reasons
from deviceplugin.cards.observations import Cleared, Cordoned
from deviceplugin.inventory.engine import Engine
from deviceplugin.logs import fields
from deviceplugin.model import Offer
from deviceplugin.report.admin import Request
from deviceplugin.state.format import Cordon
from deviceplugin.text import nearest, some

_log = logging.getLogger(__name__)

_MAX_REASON = 500


class CommandError(Exception):
    """A refusal, in words for the operator."""


def _find(engine: Engine, typed: str) -> tuple[str, list[Offer]]:
    """The device or GPU that was meant, and the offers that it covers."""
    wanted, offers = addresses.device_id(typed), engine.inventory.offers.values()
    wanted = next((offer.device.id for offer in offers if offer.listed_id == wanted), wanted)
    known = {
        *engine.snapshot.functions,
        *engine.snapshot.mdevs,
        *engine.state.cordons,
        *engine.inventory.offers,
    }
    known |= {*engine.state.boot.repairs, *(offer.device.gpu for offer in offers)}
    if wanted not in known:
        guess = nearest(wanted, known)
        raise CommandError(f"this node has no device {typed!r}" + (f"; did you mean {guess}?" if guess else ""))
    return wanted, [offer for offer in offers if wanted in (offer.device.id, offer.device.gpu, offer.device.parent)]


def cordon(engine: Engine, typed: str, reason: str) -> str:
    subject, covered = _find(engine, typed)
    if not reason.strip() or len(reason) > _MAX_REASON:
        raise CommandError(f"the reason must have 1 to {_MAX_REASON} characters")
    engine.advance(Cordoned(subject, Cordon(reason.strip(), time.time())))
    _log.info("cordoned", extra=fields(device=subject, detail=reason))
    held = sum(engine.may_be_held(offer.device.id) for offer in covered)
    return f"cordoned {subject}: {len(covered) - held} withdrawn now, {held} once their pods end"


def uncordon(engine: Engine, typed: str) -> str:
    subject, covered = _find(engine, typed)
    if subject not in engine.state.cordons:
        gpus = {offer.device.gpu for offer in covered} & engine.state.cordons.keys()
        raise CommandError(f"{subject} is not cordoned" + (f", but its GPU {some(gpus)} is" if gpus else ""))
    engine.advance(Cordoned(subject, None))
    _log.info("uncordoned", extra=fields(device=subject))
    return f"uncordoned {subject}"


def clear(engine: Engine, typed: str) -> str:
    """Forgets faults. Only if there are none does it drop a claim, which is the riskier of the two."""
    subject, covered = _find(engine, typed)
    ledger, subjects = engine.ledger, {subject, *(offer.device.id for offer in covered)}
    narrowed = {f.reason for offer in covered for f in offer.findings if f.reason == reasons.LINK_NARROWED}
    cleared = sorted(narrowed.union(*map(ledger.clearable, subjects)))
    engine.advance(Cleared(frozenset(subjects)))
    if cleared:
        _log.info("cleared by the operator", extra=fields(device=subject, cleared=",".join(cleared)))
        return f"cleared {subject}: {', '.join(cleared)}"
    on_gpu = {fault.subject for fault in ledger.boot.faults} & {offer.device.gpu for offer in covered}
    if on_gpu:
        raise CommandError(f"the fault is on its GPU; run deviceplugin clear {some(on_gpu)}")
    claims = engine.held.get(subject, [])
    if stale := [claim[:2] for claim in claims if claim.source != "pod-resources"]:
        engine.claims.release(stale)
        _log.info("cleared by the operator", extra=fields(device=subject, cleared="claim"))
        return f"cleared {subject}: it no longer counts as held, and takes today's name and ID"
    holder = "; pod-resources says that a pod holds it" if claims else ""
    return f"nothing is latched on {subject}{holder}"


def carry_out(engine: Engine, request: Request) -> str:
    if request.command == "cordon":
        return cordon(engine, request.id, request.reason)
    if request.command == "uncordon":
        return uncordon(engine, request.id)
    if request.command == "clear":
        return clear(engine, request.id)
    engine.state.nvml_paused = request.command == "nvml-pause"
    message = "NVML is paused until deviceplugin nvml resume" if engine.state.nvml_paused else "NVML is resumed"
    _log.info(message)
    return message

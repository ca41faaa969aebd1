"""What the operator's commands do to the daemon's state."""

import logging
import time
from collections.abc import Callable

from deviceplugin import addresses
from deviceplugin.api import reasons
from deviceplugin.api.admin import Request
from deviceplugin.api.saved import Cordon, HistoryEntry
from deviceplugin.cards.assess import open_by
from deviceplugin.cards.history import entries_of
from deviceplugin.cards.observations import Cleared, Cordoned, Forgotten
from deviceplugin.config.schema import MAX_REASON
from deviceplugin.host.device import Device
from deviceplugin.inventory.engine import Engine
from deviceplugin.logs import fields
from deviceplugin.model import Offer
from deviceplugin.text import cause, some

_log = logging.getLogger(__name__)

# Asks the host whether a device is open now. Raises OSError if it cannot tell.
IsOpen = Callable[[Device], object]


class CommandError(Exception):
    """A refusal, in words for the operator."""


def _find(engine: Engine, typed: str) -> tuple[str, list[Offer]]:
    """The device or card that was meant, and the offers that it covers."""
    wanted, offers, state = addresses.device_id(typed), engine.inventory.offers.values(), engine.state
    wanted = next((offer.device.id for offer in offers if offer.listed_id == wanted), wanted)
    known = {*engine.snapshot.functions, *engine.snapshot.mdevs, *engine.inventory.offers}
    known |= {*state.cordons, *state.cards, *state.boot.repairs, *(offer.device.gpu for offer in offers)}
    if wanted not in known:
        wanted = _by_identity(engine, typed, wanted)
    return wanted, [offer for offer in offers if wanted in (offer.device.id, offer.device.gpu, offer.device.parent)]


def _by_identity(engine: Engine, typed: str, wanted: str) -> str:
    def names(slot: str | None, *numbers: str | None) -> set[str]:
        return {name.lower() for name in (slot, slot and f"slot {slot}", *numbers) if name}

    cards = {key: card.identity for key, card in engine.state.cards.items()}
    meant = [
        key for key, one in cards.items() if wanted in names(one.slot, one.board_serial, one.pcie_serial, one.uuid)
    ]
    if len(meant) > 1:
        raise CommandError(f"{typed!r} stands for several cards: {some(meant)}")
    if meant:
        return meant[0]
    # An address that is merely alike is another card's. One on the same bus can only be a slip for this one.
    on_its_bus = [key for key in cards if addresses.is_address(wanted) and key[:-4] == wanted[:-4]]
    hint = f"did you mean {on_its_bus[0]}?" if len(on_its_bus) == 1 else "deviceplugin status --all lists them"
    raise CommandError(f"this node has no device {typed!r}; {hint}")


def _card_of(engine: Engine, subject: str) -> str:
    offer, snapshot = engine.inventory.offers.get(subject), engine.snapshot
    function = snapshot.functions.get(mdev.parent if (mdev := snapshot.mdevs.get(subject)) else subject)
    return function.card if function else offer.device.card if offer else subject


def _note(engine: Engine, subject: str, event: str, detail: str) -> None:
    engine.node.history.note(_card_of(engine, subject), event, detail, [subject])


def cordon(engine: Engine, typed: str, reason: str) -> str:
    subject, covered = _find(engine, typed)
    if not reason.strip() or len(reason) > MAX_REASON:
        raise CommandError(f"the reason must have 1 to {MAX_REASON} characters")
    engine.advance(Cordoned(subject, Cordon(reason.strip(), time.time())))
    holders = some(sorted({offer.holder.name for offer in covered if offer.holder}), limit=32)
    _log.info("cordoned", extra=fields(device=subject, detail=reason, holders=holders))
    _note(engine, subject, "cordon", reason.strip())
    held = sum(engine.may_be_held(offer.device.id) for offer in covered)
    answer = f"cordoned {subject}: {len(covered) - held} withdrawn now, {held} once their pods end"
    return f"{answer} ({holders})" if holders else answer


def uncordon(engine: Engine, typed: str) -> str:
    subject, covered = _find(engine, typed)
    if subject not in engine.state.cordons:
        gpus = {offer.device.gpu for offer in covered} & engine.state.cordons.keys()
        if not gpus and _cordoned_by_file(engine, subject):
            raise CommandError(f"{subject} is cordoned by the configuration; remove it from `cordon` there")
        raise CommandError(f"{subject} is not cordoned" + (f", but its GPU {some(gpus)} is" if gpus else ""))
    engine.advance(Cordoned(subject, None))
    _log.info("uncordoned", extra=fields(device=subject))
    _note(engine, subject, "uncordon", "by the operator")
    return f"uncordoned {subject}" + (
        ", but the configuration cordons it too" if _cordoned_by_file(engine, subject) else ""
    )


def _cordoned_by_file(engine: Engine, subject: str) -> bool:
    card = engine.node.assess().get(_card_of(engine, subject))
    return card is not None and bool({subject, card.address} & card.cordons.keys() - engine.state.cordons.keys())


def clear(engine: Engine, typed: str) -> str:
    subject, covered = _find(engine, typed)
    ledger, subjects = engine.ledger, {subject, *(offer.device.id for offer in covered)}
    narrowed = {f.reason for offer in covered for f in offer.findings if f.reason == reasons.LINK_NARROWED}
    defects = {reason for key, card in engine.state.cards.items() if key in subjects for reason in card.defects}
    cleared = sorted(narrowed.union(defects, *map(ledger.clearable, subjects)))
    engine.advance(Cleared(frozenset(subjects)))
    if cleared:
        _log.info("cleared by the operator", extra=fields(device=subject, cleared=",".join(cleared)))
        _note(engine, subject, "clear", ", ".join(cleared))
        return f"cleared {subject}: {', '.join(cleared)}"
    faulty = {fault.subject for fault in ledger.boot.faults} | {
        k for k, one in engine.state.cards.items() if one.defects
    }
    on_gpu = faulty & {offer.device.gpu for offer in covered}
    if on_gpu:
        raise CommandError(f"the fault is on its GPU; run deviceplugin clear {some(on_gpu)}")
    return f"nothing is latched on {subject}"


def release(engine: Engine, typed: str, is_open: IsOpen | None = None) -> str:
    subject, covered = _find(engine, typed)
    if _drop_stale_claims(engine, subject, is_open):
        return f"released {subject}: it no longer counts as held, and takes today's name and ID"
    if held := {offer.device.id: offer.holder for offer in covered if offer.holder}:
        if subject in held and held[subject].source == "dra":
            raise CommandError(f"{held[subject].name} holds {subject} over DRA, which ends by itself with the pod")
        if subject in held:
            raise CommandError(f"pod-resources says that {held[subject].name} holds {subject}; stop that first")
        raise CommandError(f"{subject} is a whole GPU; name the vGPU to release, of {some(held)}")
    return f"{subject} is not held"


def _drop_stale_claims(engine: Engine, subject: str, is_open: IsOpen | None) -> bool:
    stale = [claim for claim in engine.held.get(subject, []) if claim.source != "pod-resources"]
    # To say that a pod has ended frees all of its devices.
    pods = {claim.entry.pod_uid for claim in stale if claim.entry}
    freed = {key for key, claims in engine.held.items() if any(c.entry and c.entry.pod_uid in pods for c in claims)}
    for offer in filter(None, map(engine.inventory.offers.get, sorted({subject, *freed}) if stale else ())):
        _refuse_if_open(engine, offer.device, is_open)
    if stale:
        engine.claims.release([claim[:2] for claim in stale])
        _log.info("released by the operator", extra=fields(device=subject))
        _note(engine, subject, "release", "the operator says that its pod has ended")
    return bool(stale)


def _refuse_if_open(engine: Engine, device: Device, is_open: IsOpen | None) -> None:
    function = engine.snapshot.functions.get(device.id)
    try:
        found = is_open(device) if is_open else open_by(device, engine.snapshot, engine.state.boot.idle_counts)
    except OSError as error:
        raise CommandError(f"cannot tell whether {device.id} is open: {error.filename}: {cause(error)}") from error
    if found or (function and function.still_enabled):
        raise CommandError(f"the host shows that {device.id} is open, so its VM is still running; stop that first")


def forget(engine: Engine, typed: str) -> str:
    subject, _ = _find(engine, typed)
    card = engine.state.cards.get(subject)
    if card is None:
        raise CommandError(f"{subject} is not a GPU or NVSwitch; forget takes a card's own address")
    standing = {found.reason for found in engine.cards[subject].concerns} if subject in engine.cards else set()
    if card.missing_since is None and not standing:
        raise CommandError(f"{subject} is there and in order, so there is nothing to forget")
    _note(engine, subject, "forget", card.shown_identity.summary)
    engine.advance(Forgotten(subject))
    engine.forget_lost(subject)
    _log.info("forgotten by the operator", extra=fields(device=subject, detail=card.shown_identity.summary))
    if card.missing_since is None:
        return f"forgot what {subject} did before: {', '.join(sorted(standing))}"
    return f"forgot {subject} ({card.shown_identity.summary})"


def history(engine: Engine, typed: str) -> list[HistoryEntry]:
    entries, wanted = engine.state.history, addresses.device_id(typed)
    if not wanted:
        return entries
    if not any(wanted in (one.card, *one.devices) for one in entries):  # it may have been forgotten since
        wanted, _ = _find(engine, typed)
    return entries_of(entries, wanted, _card_of(engine, wanted))


def carry_out(engine: Engine, request: Request, is_open: IsOpen | None = None) -> str:
    if request.command == "cordon":
        return cordon(engine, request.id, request.reason)
    if request.command == "uncordon":
        return uncordon(engine, request.id)
    if request.command == "clear":
        return clear(engine, request.id)
    if request.command == "release":
        return release(engine, request.id, is_open)
    if request.command == "forget":
        return forget(engine, request.id)
    engine.state.nvml_paused = request.command == "nvml-pause"
    message = "NVML is paused until deviceplugin nvml resume" if engine.state.nvml_paused else "NVML is resumed"
    _log.info(message)
    return message

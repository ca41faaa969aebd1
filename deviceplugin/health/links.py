"""Warnings from comparing a passthrough GPU's link with how it was before."""

from collections.abc import Iterator

from deviceplugin import reasons
from deviceplugin.health.ledger import Ledger
from deviceplugin.host.snapshot import Function
from deviceplugin.model import Finding, finding
from deviceplugin.state.format import Fault


def follow_link(ledger: Ledger, gpu: Function, warning_lasts: float) -> Iterator[Finding]:
    address, vitals = gpu.address, gpu.vitals
    counts = (vitals.aer_correctable, vitals.aer_uncorrectable)
    # A few corrected errors from link training at boot are normal. A port keeps its counts when its GPU is removed.
    before = ledger.boot.aer_counts.get(address, counts if address in ledger.boot.replugged else (counts[0], 0))
    ledger.boot.replugged.discard(address)
    ledger.boot.aer_counts[address] = counts
    if counts[0] > before[0] or counts[1] > before[1]:
        kind = "uncorrectable" if counts[1] > before[1] else "corrected"
        message = f"{kind} PCIe errors were counted on {address} or its port"
        ledger.record(Fault(address, reasons.AER_ERRORS, message), warning_lasts)
    # Not the card's maximum, because a slot may be narrower than the card.
    if width := vitals.link_width:
        widest = ledger.boot.link_widths[address] = max(width, ledger.boot.link_widths.get(address, 0))
        if width < widest:
            yield finding(reasons.LINK_NARROWED, address, f"the link of {address} went from x{widest} to x{width}")

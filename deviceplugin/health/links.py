"""Warnings from comparing a passthrough GPU's link with how it was before."""

from collections.abc import Iterator

from deviceplugin.api import reasons
from deviceplugin.api.saved import Boot, Fault
from deviceplugin.health.ledger import Ledger
from deviceplugin.host.snapshot import Function
from deviceplugin.host.sysfs import is_vfio_driver


def is_watched(gpu: Function) -> bool:
    return is_vfio_driver(gpu.driver) and gpu.vitals.silent_since is None


def note_link(ledger: Ledger, gpu: Function, warning_lasts: float) -> None:
    address, vitals = gpu.address, gpu.vitals
    counts = (vitals.aer_correctable, vitals.aer_uncorrectable)
    # A few corrected errors from link training at boot are normal. A port keeps its counts when its GPU is removed.
    before = ledger.boot.aer_counts.get(address, counts if address in ledger.boot.replugged else (counts[0], 0))
    ledger.boot.replugged.discard(address)
    ledger.boot.aer_counts[address] = counts
    if counts[0] > before[0] or counts[1] > before[1]:
        graver = counts[1] > before[1]
        message = f"{'uncorrectable' if graver else 'corrected'} PCIe errors were counted on {address} or its port"
        ledger.record(Fault(address, reasons.AER_ERRORS, message), warning_lasts, reword=graver)
    if vitals.link_width:
        ledger.boot.link_widths[address] = max(vitals.link_width, ledger.boot.link_widths.get(address, 0))


def narrowed(boot: Boot, gpu: Function) -> Iterator[Fault]:
    """Against the widest in this boot and not the card's maximum, because a slot may be narrower than the card."""
    width, widest = gpu.vitals.link_width, boot.link_widths.get(gpu.address, 0)
    if width and width < widest:
        yield Fault(gpu.address, reasons.LINK_NARROWED, f"the link of {gpu.address} went from x{widest} to x{width}")

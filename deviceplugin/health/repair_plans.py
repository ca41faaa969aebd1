"""Decides what repair would do for a GPU. It does nothing itself."""

from collections.abc import Callable, Iterable

from deviceplugin.addresses import first_function
from deviceplugin.api import reasons
from deviceplugin.api.reasons import Severity
from deviceplugin.api.saved import Boot, Offered
from deviceplugin.config.schema import Config
from deviceplugin.host.rebind import Binding, Plan
from deviceplugin.host.snapshot import Function, Snapshot
from deviceplugin.host.sysfs import is_vfio_driver


class Forbidden(Exception):
    """The GPU needs repair, but it would not be safe."""


def remember_offered(boot: Boot, snapshot: Snapshot, offered: Iterable[str]) -> None:
    for address in offered:
        function = snapshot.functions.get(address)
        if function and function.pci_id and not function.physfn and function.driver and is_vfio_driver(function.driver):
            boot.offered[address] = Offered(function.pci_id, function.driver, function.inode, function.port)
    for address, was in list(boot.offered.items()):
        function = snapshot.functions.get(address)
        if function and function.pci_id and _is_someone_elses(function, was):
            del boot.offered[address]


def _is_someone_elses(function: Function, was: Offered) -> bool:
    claimed = function.driver is not None and not is_vfio_driver(function.driver)
    return claimed or function.pci_id != was.pci_id


def plan_for(
    gpu: str, boot: Boot, snapshot: Snapshot, may_be_held: Callable[[str], bool], broken: bool = False
) -> Plan | None:
    """None if the card in the slot of `gpu` needs nothing. A `broken` one has a fault that a removal may cure."""
    offered = {address: was for address, was in sorted(boot.offered.items()) if first_function(address) == gpu}
    present = {address: snapshot.functions[address] for address in offered if address in snapshot.functions}
    bindings = {address: Binding(address, was.pci_id, was.driver) for address, was in offered.items()}
    bridge = next(iter(offered.values())).bridge
    tries = boot.repairs.get(gpu)

    if any(function.trouble and function.trouble.vital and not function.trouble.hangs for function in present.values()):
        raise Forbidden("its driver or group cannot be read")
    if any((broken or function.vitals.off_bus) and function.driver for function in present.values()):
        card = [f for f in snapshot.functions.values() if first_function(f.address) == gpu]
        for function in card:
            if function.driver and not is_vfio_driver(function.driver):
                raise Forbidden(f"{function.driver} has claimed {function.address}")
        if bridge is None:
            raise Forbidden("it has no bridge of its own to rescan")
        remove = tuple(sorted((function.address for function in card), reverse=True))
        plan = Plan(gpu, tuple(bindings.values()), remove, bridge)
    elif tries and tries.removed and not present:
        plan = Plan(gpu, tuple(bindings.values()), (), bridge)
    else:
        # The same inode would mean that someone unbound it on purpose.
        returned = [a for a, f in present.items() if f.driver is None and f.inode != offered[a].inode]
        if not returned:
            return None
        plan = Plan(gpu, tuple(bindings[address] for address in returned))

    groups = {function.group for function in present.values()} - {None}
    neighbours = [f.address for f in snapshot.functions.values() if f.group in groups]
    for address in (*offered, *neighbours):
        if may_be_held(address):
            raise Forbidden(f"a pod may hold {address}")
    return plan


def is_broken(gpu: str, boot: Boot, config: Config) -> bool:
    """By a failed reset, wake or PCIe recovery, of any of its functions."""
    return any(
        fault.reason in (reasons.RESET_FAILED, reasons.WAKE_FAILED, reasons.AER_FAILED)
        and first_function(fault.subject) == gpu
        and config.severity.of(fault.reason, Severity.UNHEALTHY) is Severity.UNHEALTHY
        for fault in boot.faults
    )

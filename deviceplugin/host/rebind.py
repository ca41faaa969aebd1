"""The helper process that writes to sysfs for a repair. Any of these writes can block for ever.

    python -m deviceplugin.host.rebind ROOT PLAN

It prints each write before making it, and a last line that starts with `failed:` if it gives up.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from deviceplugin.files import exists
from deviceplugin.host import sysfs
from deviceplugin.host.orphan import die_with_parent
from deviceplugin.host.paths import HostPaths

_SETTLE = 2.0


class Binding(msgspec.Struct, frozen=True):
    """A function, the model that it must still be, and the driver that it should get."""

    address: str
    pci_id: str
    driver: str


class Plan(msgspec.Struct, frozen=True):
    """The writes of one repair: removals, then a rescan, then bindings."""

    gpu: str
    bind: tuple[Binding, ...]
    remove: tuple[str, ...] = ()
    rescan_bridge: str | None = None

    def describe(self) -> str:
        steps = [f"remove {address}" for address in self.remove]
        steps += [f"rescan below {self.rescan_bridge}"] if self.rescan_bridge else []
        return ", ".join(steps + [f"bind {binding.address} to {binding.driver}" for binding in self.bind])


class _GiveUp(Exception):
    pass


def _write(path: Path, value: str) -> None:
    print(f"write {value} to {path}", flush=True)
    with open(path, "wb", buffering=0) as file:
        file.write(f"{value}\n".encode())


def _expect(condition: Callable[[], bool], otherwise: str) -> None:
    deadline = time.monotonic() + _SETTLE
    while not condition():
        if time.monotonic() > deadline:
            raise _GiveUp(otherwise)
        time.sleep(0.02)


def _remove(device: Path) -> None:
    driver = sysfs.link_name(f"{device}/driver")
    if driver and not sysfs.is_vfio_driver(driver):
        raise _GiveUp(f"{driver} has claimed {device.name}")
    _write(device / "remove", "1")
    _expect(lambda: not exists(device), f"{device.name} is still there")


def _bind(paths: HostPaths, binding: Binding) -> None:
    device = paths.pci_devices / binding.address
    _expect((device / "driver_override").exists, f"{binding.address} did not come back")
    if (device / "device").read_text().strip() != f"0x{binding.pci_id}":
        raise _GiveUp(f"{binding.address} is now another model")
    driver = sysfs.link_name(f"{device}/driver")
    if driver == binding.driver:
        return
    override = (device / "driver_override").read_text().strip()
    if driver or override not in ("", "(null)", binding.driver):
        raise _GiveUp(f"{driver or override} has claimed {binding.address}")
    _write(device / "driver_override", binding.driver)
    _write(paths.pci_drivers / binding.driver / "bind", binding.address)
    _expect(lambda: sysfs.link_name(f"{device}/driver") == binding.driver, f"{binding.address} did not bind")


def carry_out(paths: HostPaths, plan: Plan) -> None:
    for address in plan.remove:
        _remove(paths.pci_devices / address)
    if plan.rescan_bridge:
        # The bridge's own `rescan` would scan the bus it sits on, with all its neighbours.
        bus = plan.gpu.rpartition(":")[0]
        _write(paths.pci_devices / plan.rescan_bridge / "pci_bus" / bus / "rescan", "1")
    for binding in plan.bind:
        _bind(paths, binding)


if __name__ == "__main__":
    die_with_parent()
    try:
        carry_out(HostPaths(Path(sys.argv[1])), msgspec.json.decode(sys.argv[2], type=Plan))
    except (_GiveUp, OSError) as error:
        print(f"failed: {error}", flush=True)

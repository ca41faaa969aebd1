"""Things that go wrong on a fake node."""

from deviceplugin.addresses import first_function
from deviceplugin.host import sysfs
from deviceplugin.sim.node import AER_TOTALS, FakeNode, config_space
from deviceplugin.sim.tree import write

# What the kernel logs for each fault; {port} is the bridge above the device.
KERNEL_MESSAGES = {
    "reset-failed": "vfio-pci {id}: not ready 65535ms after FLR; giving up",
    "wake-failed": "vfio-pci {id}: Unable to change power state from D3cold to D0, device inaccessible",
    "aer-failed": "pcieport {port}: AER: device recovery failed",
    "aer-recovered": "pcieport {port}: AER: device recovery successful",
    "start-failed": "[nvidia-vgpu-vfio] {id}: start failed. status: 0x0 Timeout Occured",
}


def _card(node: FakeNode, address: str) -> list[str]:
    slot = first_function(node.part(address).address)[:-1]
    return [other for other in sysfs.names(node.tree.private / "parts") if other.startswith(slot)]


def fall_off_bus(node: FakeNode, address: str, for_good: bool = False) -> None:
    """The whole card goes silent, with no event. Unless it is `for_good`, a remove and rescan revives it."""
    for function in _card(node, address):
        if for_good:
            write(node.tree.private / f"dead-{function}", b"")
        if node.is_present(function):
            write(node.directory(function) / "config", b"\xff" * 64)
            write(node.directory(function) / "current_link_width", "63")


def return_to_bus(node: FakeNode, address: str) -> None:
    for function in _card(node, address):
        (node.tree.private / f"dead-{function}").unlink(missing_ok=True)
        if node.is_present(function):
            write(node.directory(function) / "current_link_width", "16")
            write(node.directory(function) / "config", config_space(node.part(function)))


def raise_xid(node: FakeNode, gpu: str, xid: int, text: str = "simulated", instance: int | None = None) -> None:
    where = node.part(gpu).address[:-2] + ("" if instance is None else f" GPU-I:{instance:02}")
    node.log(f"NVRM: Xid (PCI:{where}): {xid}, {text}")


def log_fault(node: FakeNode, fault: str, device_id: str) -> None:
    node.log(KERNEL_MESSAGES[fault].format(id=device_id, port=node.directory(device_id).parent.name))


def count_aer_error(node: FakeNode, address: str, kind: str) -> None:
    counter = node.directory(address) / f"aer_dev_{kind}"
    write(counter, f"{AER_TOTALS[kind]} {int(counter.read_text().split()[-1]) + 1}")


def set_link_width(node: FakeNode, address: str, lanes: int) -> None:
    write(node.directory(address) / "current_link_width", str(lanes))

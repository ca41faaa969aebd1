"""What follows from one card's snapshot and the configuration alone. It is worked out when either changes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from deviceplugin.cards.devices import as_passthrough
from deviceplugin.config.pools import Pools
from deviceplugin.host.device import Device
from deviceplugin.host.snapshot import NVIDIA_DRIVER, Function, Snapshot


class Discovered(NamedTuple):
    """The defaults are those of a card that is not there."""

    seen: Snapshot = Snapshot()
    devices: Mapping[str, Device] = {}
    card: Function | None = None  # the GPU or NVSwitch itself
    gpus: Sequence[Function] = ()
    for_nvml: Sequence[str] = ()
    passed_through: Sequence[str] = ()  # its physical functions that are on a VFIO driver, and not excluded
    cordons: Mapping[str, str] = {}  # by the configuration
    in_doubt: bool = False
    unread: bool = False  # something is at its address, and cannot be told


def sight(address: str, seen: Snapshot, devices: Mapping[str, Device], pools: Pools) -> Discovered:
    first, gpus = seen.functions.get(address), seen.gpus
    card = first if first and first.is_card else None
    physical = (devices[key] for key, one in seen.functions.items() if key in devices and not one.physfn)
    whole = card and pools.cordon_of(as_passthrough(card, {}))
    return Discovered(
        seen,
        devices,
        card,
        gpus,
        [gpu.address for gpu in gpus if gpu.driver == NVIDIA_DRIVER and not pools.excludes(as_passthrough(gpu, {}))],
        [device.id for device in physical if not pools.excludes(device)],
        {address: whole} if whole else {key: why for key, one in devices.items() if (why := pools.cordon_of(one))},
        seen.in_doubt,
        address in seen.unidentified or (first is not None and not first.pci_id),
    )

"""The three kinds of device. They differ here, and hardly anywhere else."""

from collections.abc import Mapping

from msgspec.structs import replace

from deviceplugin.addresses import first_function
from deviceplugin.api.status import Kind
from deviceplugin.cards.vgpu_types import TypeNames
from deviceplugin.config import names
from deviceplugin.config.schema import Config
from deviceplugin.host.device import COMPANION_CLASSES, Device
from deviceplugin.host.snapshot import Function, Mdev, Snapshot
from deviceplugin.host.sysfs import is_vfio_driver


def as_passthrough(function: Function, products: Mapping[str, str]) -> Device:
    companion = function.pci_class in COMPANION_CLASSES
    return Device(
        id=function.address,
        kind=Kind.PASSTHROUGH,
        gpu=function.physfn or (first_function(function.address) if companion else function.address),
        default_name=names.passthrough_name(function.pci_id, products.get(function.pci_id)),
        pci_id=function.pci_id,
        pci_class=function.pci_class,
        numa=function.numa,
        group=function.group,
        bridges=function.bridges,
    )


def _as_sriov(vf: Function, type_name: str | None) -> Device:
    return replace(
        as_passthrough(vf, {}),
        kind=Kind.SRIOV,
        default_name=names.vgpu_name(type_name) if type_name else None,
        vgpu_type=type_name,
        vgpu_type_id=str(vf.vgpu_type),
        mig_instance=vf.mig_instance,
    )


def _as_mdev(mdev: Mdev, type_name: str, parent: Function, gpu: Function) -> Device:
    return Device(
        id=mdev.uuid,
        kind=Kind.MDEV,
        gpu=parent.physfn or parent.address,
        default_name=names.vgpu_name(type_name),
        pci_id=gpu.pci_id,
        pci_class=gpu.pci_class,
        parent=parent.address,
        vgpu_type=type_name,
        vgpu_type_id=mdev.type_id,
        mig_instance=mdev.mig_instance,
        numa=parent.numa,
        group=mdev.group,
        bridges=parent.bridges,
    )


def possible_vgpus(gpu: Function, seen: Snapshot, sriov_types: Mapping[int, str]) -> list[Device]:
    """One of each type, with the GPU's address for an ID."""
    if types := seen.mdev_types.get(gpu.address):
        return [_as_mdev(Mdev(gpu.address, 0, gpu.address, key), name, gpu, gpu) for key, name in sorted(types.items())]
    if all(function.vgpu_type is None for function in seen.functions.values()):
        return []
    return [_as_sriov(replace(gpu, vgpu_type=key), name) for key, name in sorted(sriov_types.items())]


class Discovery:
    """Finds the devices in successive snapshots. Its only memory is the names of live vGPUs."""

    def __init__(self, products: Mapping[str, str], type_names: TypeNames) -> None:
        self.products = products
        self.type_names = type_names
        self._devices: dict[str, Device] = {}

    def devices(self, snapshot: Snapshot, config: Config) -> Mapping[str, Device]:
        """Returns the previous object if nothing changed."""
        self.type_names.learn_from(snapshot)
        found, functions = {}, snapshot.functions
        for address, function in functions.items():
            if function.pci_id and is_vfio_driver(function.driver):
                found[address] = as_passthrough(function, self.products)
            elif function.vgpu_type:
                gpu = functions.get(function.physfn or "")
                name = self.type_names.name(gpu, function.vgpu_type, config) if gpu else None
                found[address] = _as_sriov(function, self._name_in_use(function) or name)
        for uuid, mdev in snapshot.mdevs.items():
            if mdev.type_name and (parent := functions.get(mdev.parent)):
                found[uuid] = _as_mdev(mdev, mdev.type_name, parent, functions.get(parent.physfn or "", parent))
        if found != self._devices:
            self._devices = found
        return self._devices

    def _name_in_use(self, vf: Function) -> str | None:
        """A live vGPU is never renamed, whatever is learned later."""
        known = self._devices.get(vf.address)
        return (
            known.vgpu_type if known and (known.pci_id, known.vgpu_type_id) == (vf.pci_id, str(vf.vgpu_type)) else None
        )

"""The three kinds of device. They differ here, and hardly anywhere else."""

from collections.abc import Mapping

from msgspec.structs import replace

from deviceplugin.addresses import first_function
from deviceplugin.config.schema import Config
from deviceplugin.discovery import names
from deviceplugin.discovery.type_names import TypeNames
from deviceplugin.host.snapshot import Function, Mdev, Snapshot
from deviceplugin.host.sysfs import is_vfio_driver
from deviceplugin.model import COMPANION_CLASSES, Device, Kind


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


class Discovery:
    def __init__(self, products: Mapping[str, str], type_names: TypeNames) -> None:
        self.products = products
        self.type_names = type_names
        self._inputs: tuple[object, ...] = ()
        self._snapshot = Snapshot()
        self._devices: dict[str, Device] = {}

    def devices(self, snapshot: Snapshot, config: Config) -> Mapping[str, Device]:
        """Builds anew only the devices whose records changed."""
        self.type_names.learn_from(snapshot)
        inputs = (config.vgpu_type_names, self.type_names.revision)
        if inputs != self._inputs:
            self._inputs, self._snapshot = inputs, Snapshot()
        if snapshot is not self._snapshot:
            self._devices = {**self._on_pci(snapshot, config), **self._on_mdev_bus(snapshot)}
            self._snapshot = snapshot
        return self._devices

    def _on_pci(self, snapshot: Snapshot, config: Config) -> dict[str, Device]:
        found = {}
        for address, function in snapshot.functions.items():
            known = self._devices.get(address)
            if known and known.default_name and self._snapshot.functions.get(address) is function:
                found[address] = known
            elif function.pci_id and is_vfio_driver(function.driver):
                found[address] = as_passthrough(function, self.products)
            elif function.vgpu_type:
                gpu = snapshot.functions.get(function.physfn or "")
                # A live vGPU is never renamed, whatever is learned later.
                same = known and (known.pci_id, known.vgpu_type_id) == (
                    function.pci_id,
                    str(function.vgpu_type),
                )
                name = known.vgpu_type if known and same else None
                name = name or (self.type_names.name(gpu, function.vgpu_type, config) if gpu else None)
                found[address] = _as_sriov(function, name)
        return found

    def _on_mdev_bus(self, snapshot: Snapshot) -> dict[str, Device]:
        found, devices, earlier, functions = {}, self._devices, self._snapshot.mdevs, snapshot.functions
        for uuid, mdev in snapshot.mdevs.items():
            known, parent = devices.get(uuid), functions.get(mdev.parent)
            if known and known.pci_id and earlier.get(uuid) is mdev and (not parent or known.numa == parent.numa):
                found[uuid] = known
            elif mdev.type_name and parent:
                gpu = functions.get(parent.physfn or "", parent)
                found[uuid] = _as_mdev(mdev, mdev.type_name, parent, gpu)
        return found

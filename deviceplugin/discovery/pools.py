"""Which resource a device belongs to, by the configuration."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from deviceplugin.config.schema import Config, Selector
from deviceplugin.config.values import Glob, ResourceName
from deviceplugin.model import Device


class Pools:
    def __init__(self, config: Config, node_name: str | None) -> None:
        self.config = config
        self._node_name = node_name

    def resource_of(self, device: Device) -> str | None:
        """None if it is excluded, or has no name."""
        if self.excludes(device):
            return None
        for pool in self.config.pools:
            if _pool_takes_kind(pool.match, device) and self._matches(pool.match, device):
                return str(pool.name)
        if device.default_name is None:
            return None
        return str(self.config.aliases.get(ResourceName(device.default_name), device.default_name))

    def excludes(self, device: Device) -> bool:
        return any(self._matches(selector, device) for selector in self.config.exclude)

    def names(self) -> set[str]:
        return {*(pool.name for pool in self.config.pools), *self.config.aliases.values()}

    def _matches(self, selector: Selector, device: Device) -> bool:
        addresses = [device.parent or device.id] + ([] if device.is_companion else [device.gpu])
        types = [Glob.parse(name) for name in (device.vgpu_type, device.vgpu_type_id) if name and name.strip()]
        return (
            (not selector.pci_id or device.pci_id in selector.pci_id)
            and (not selector.pci_class or device.pci_class.startswith(selector.pci_class))
            and _any_fits(selector.address, addresses)
            and _any_fits(selector.vgpu_type, types)
            and _any_fits(selector.node, [(self._node_name or "").lower()])
        )


def _any_fits(patterns: Sequence[str], texts: Iterable[str]) -> bool:
    return not patterns or any(fnmatchcase(text, pattern) for text in texts for pattern in patterns)


def _pool_takes_kind(selector: Selector, device: Device) -> bool:
    """A VM that asks for a GPU must not be handed a vGPU, an audio function or an NVSwitch by accident."""
    if selector.vgpu_type or device.is_vgpu:
        return bool(selector.vgpu_type) and device.is_vgpu
    return device.pci_class.startswith("03") or bool(selector.pci_id or selector.pci_class)

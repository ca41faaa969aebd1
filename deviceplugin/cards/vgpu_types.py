"""Names for SR-IOV vGPU types. A full card no longer lists them, so they are remembered by GPU model."""

from collections import ChainMap
from collections.abc import Mapping

from deviceplugin.config.schema import Config
from deviceplugin.config.values import PciId
from deviceplugin.host.snapshot import Function, Snapshot


class TypeNames:
    """Owns the saved names. `revision` rises with each new one."""

    def __init__(self, saved: dict[str, dict[int, str]]) -> None:
        self._saved = saved
        self._by_card: dict[str, tuple[str, dict[int, str]]] = {}
        self.revision = 0

    def learn(self, gpu: Function, names: Mapping[int, str]) -> None:
        model, known = self._by_card.get(gpu.address, ("", {}))
        known = known if model == gpu.model else {}
        if gpu.pci_id and not names.items() <= known.items():
            self._by_card[gpu.address] = gpu.model, {**known, **names}
            self._saved.setdefault(gpu.model, {}).update(names)
            self.revision += 1

    def learn_from(self, snapshot: Snapshot) -> None:
        for address, names in snapshot.creatable_types.items():
            if address in snapshot.functions:
                self.learn(snapshot.functions[address], names)

    def name(self, gpu: Function, type_id: int, config: Config) -> str | None:
        return self.known(gpu, config).get(type_id)

    def known(self, gpu: Function, config: Config) -> Mapping[int, str]:
        """The card's own word first. Never another model's: IDs need not be unique between models."""
        model, own = self._by_card.get(gpu.address, ("", {}))
        configured = config.vgpu_type_names.get(PciId(gpu.pci_id), {})
        return ChainMap(own if model == gpu.model else {}, self._saved.get(gpu.model, {}), configured)

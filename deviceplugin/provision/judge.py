"""Holds each card against its rule, and says what stands in the way of changing it."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from deviceplugin.addresses import first_function
from deviceplugin.api.saved import Target, TypeFacts
from deviceplugin.api.status import Progress, Stage
from deviceplugin.cards.devices import as_passthrough
from deviceplugin.config.pools import names_exactly
from deviceplugin.config.schema import CardRule
from deviceplugin.config.settings import Settings
from deviceplugin.files import read_regular, unless_absent
from deviceplugin.host import sysfs
from deviceplugin.host.snapshot import Function, Mdev
from deviceplugin.host.writer.programs import VFIO_PCI
from deviceplugin.host.writer.steps import Surveyed
from deviceplugin.inventory.engine import Engine
from deviceplugin.provision.facts import PASSTHROUGH, VGPU, Facts, NotYet, Refusal
from deviceplugin.provision.planner import Plan, plan
from deviceplugin.text import cause, some

_OF_CONTAINERS = ("nvidia.com/gpu", "nvidia.com/mig-")
_UUID_LENGTH = 40  # with GPU-; a shared GPU's IDs go on after that


class Judge:
    """Owns `boot.catalogs`. Of the host it reads only links and flags, which cannot block."""

    def __init__(self, settings: Settings, engine: Engine) -> None:
        self._settings = settings
        self._engine = engine
        self._node = engine.node
        self._surveys: dict[str, tuple[object, Surveyed]] = {}

    def targets(self) -> Iterator[tuple[str, Target]]:
        for address, sighting in sorted(self._node.sightings.items()):
            if sighting.card and (rule := self._rule(sighting.card)):
                yield address, Target(rule.use, {name: int(count) for name, count in rule.vgpus.items()})

    def why_left_alone(self, card: str) -> str | None:
        sighting, pools = self._node.sightings[card], self._node.pools
        assert sighting.card
        if self._node.excludes(sighting.card) or any(pools.excludes(one) for one in self.facts(card).vgpus):
            return "it is excluded"
        return "it is cordoned" if self._node.cordons_of(card) else None

    def needs_survey(self, card: str, target: Target) -> bool:
        facts = self.facts(card)
        return target.use == VGPU and facts.on_nvidia and self._surveys.get(card, (None,))[0] != _footing(facts)

    def take_survey(self, card: str, surveyed: Surveyed) -> None:
        facts = self.facts(card)
        self._surveys[card] = _footing(facts), surveyed
        catalog = self._node.state.boot.catalogs.setdefault(facts.gpu.model, {})
        names = {one.id: name for name, one in facts.catalog.items()}
        for name, new in surveyed.types.items():
            old = catalog.get(known := names.get(name, name), new)
            profile = old.mig_profile if new.mig_profile is None else new.mig_profile
            catalog[known] = replace(new, most=new.most or old.most, mig_profile=profile)

    def forget_survey(self, card: str) -> None:
        self._surveys.pop(card, None)

    def facts(self, card: str) -> Facts:
        node, sighting = self._node, self._node.sightings[card]
        gpu = sighting.card
        assert gpu
        catalog = dict(node.state.boot.catalogs.get(gpu.model, {}))
        vgpus = [device for _, device in sorted(sighting.devices.items()) if device.is_vgpu]
        for one in (*node.vgpu_types(gpu), *vgpus):
            if one.vgpu_type and one.vgpu_type_id:
                catalog[one.vgpu_type] = replace(catalog.get(one.vgpu_type, TypeFacts("")), id=one.vgpu_type_id)
        surveyed = self._surveys.get(card, (None, Surveyed(nvml_problem="it has not been asked")))[1]
        return Facts(gpu, sighting.seen, vgpus, catalog, surveyed, self._settings.node_name or "")

    def plan(self, card: str, target: Target, vfio_driver: str = VFIO_PCI) -> Plan:
        """Raises Refusal."""
        facts = self.facts(card)
        planned = plan(target, facts, vfio_driver)
        if planned.steps:
            try:
                self._require_readable(facts)
                self._require_not_the_console(facts.gpu)
                self._require_the_group(facts, target)
            except OSError as error:
                raise NotYet(f"cannot read {error.filename}: {cause(error)}") from error
        return planned

    def standing(self, card: str, target: Target) -> Progress:
        """Where it stands while nothing is being done about it."""
        if why := self.why_left_alone(card):
            return Progress(Stage.LEFT_ALONE, why)
        try:
            planned = self.plan(card, target)
        except Refusal as refusal:
            return Progress(Stage.REFUSED, str(refusal))
        return Progress(Stage.DIFFERS, f"it would take: {planned}") if planned.steps else Progress(Stage.AS_DECLARED)

    def holders(self, card: str, names: Mapping[str, str] | None = None) -> str | None:
        """Whom the kubelet has, or may have, given a part of it. `names` can say better who holds a device."""
        if not self._engine.claims.has_source:
            return "a record of who holds what: neither the kubelet's checkpoint nor pod-resources can be read"
        held = self._engine.holders_on(self._node.sharing(card))
        found = {(names or {}).get(key, holder.name) for key, holder in held.items()}
        return some(sorted(found | set(self._containers(card)))) or None

    def _containers(self, card: str) -> Iterator[str]:
        """NVIDIA's container plugin may have given it to a pod that has not opened it yet."""
        known = self._node.state.cards.get(card)
        own = known.shown_identity.uuid if known else None
        ours = self._engine.inventory.resources
        for claim in self._engine.claims.current().values() if self.facts(card).on_nvidia else ():
            by_uuid = claim.device_id.startswith("GPU-")
            of_containers = by_uuid or (claim.resource.startswith(_OF_CONTAINERS) and claim.resource not in ours)
            if of_containers and not (by_uuid and own and claim.device_id[:_UUID_LENGTH] != own):
                yield f"pod {'/'.join(claim.pod)}" if claim.pod else f"a pod with {claim.resource}"

    def _rule(self, card: Function) -> CardRule | None:
        return self._node.pools.rule_of(as_passthrough(card, {}))

    def _require_readable(self, facts: Facts) -> None:
        records: list[Function | Mdev] = [*facts.seen.functions.values(), *facts.seen.mdevs.values()]
        troubles = [*facts.seen.unidentified.values(), *(one.trouble for one in records if one.trouble)]
        if troubles or any(one.is_silent for one in facts.physical):
            raise NotYet(troubles[0].message if troubles else "it does not answer on the bus")

    def _require_not_the_console(self, gpu: Function) -> None:
        rule, flag = self._rule(gpu), self._settings.paths.pci_devices / gpu.address / "boot_vga"
        with unless_absent():
            if read_regular(flag, 16).strip() == b"1" and not (rule and names_exactly(rule.match, gpu.address)):
                raise Refusal("it is the boot display, which only a rule with its own address may change")

    def _require_the_group(self, facts: Facts, target: Target) -> None:
        """A group is VFIO's as a whole or not at all, and nothing but a card is ours to move."""
        gpu, functions = facts.gpu, self._node.snapshot.functions
        if gpu.group is None:
            if target.use == PASSTHROUGH:
                raise Refusal("it has no IOMMU group")
            return
        groups, for_vfio = str(self._settings.paths.iommu_groups), target.use == PASSTHROUGH
        if for_vfio:
            in_the_way = dict(sysfs.group_blockers(groups, gpu.group, gpu.address))
        else:
            in_group = (one for one in functions.values() if one.group == gpu.group and not facts.on_nvidia)
            in_the_way = {one.address: one.driver or "" for one in in_group if sysfs.is_vfio_driver(one.driver)}
        for address, driver in in_the_way.items():
            other = functions.get(functions[address].card if address in functions else first_function(address))
            rule = self._rule(other) if other and other.is_card and address in functions else None
            goes_along = other is gpu or (other and rule and (rule.use == PASSTHROUGH) == for_vfio)
            if not (other and goes_along) or (other is not gpu and self.why_left_alone(other.address)):
                raise Refusal(f"it shares IOMMU group {gpu.group} with {address}, which stays on {driver}")


def _footing(facts: Facts) -> object:
    """A survey is void once this changes."""
    return facts.gpu.inode, facts.gpu.driver, len(facts.parents)

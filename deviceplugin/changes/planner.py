"""Holds each card against its rule, and says which steps it needs or why it cannot have them."""

from deviceplugin.addresses import first_function
from deviceplugin.api.saved import Target
from deviceplugin.api.status import Progress, Stage
from deviceplugin.cards.card import Cards
from deviceplugin.cards.devices import as_passthrough
from deviceplugin.cards.observations import TypesSurveyed
from deviceplugin.changes.facts import PASSTHROUGH, VGPU, Facts, NotYet, Refusal
from deviceplugin.changes.plans import Plan, plan
from deviceplugin.config.pools import names_exactly
from deviceplugin.config.schema import CardRule
from deviceplugin.config.settings import Settings
from deviceplugin.files import read_regular, unless_absent
from deviceplugin.host import sysfs
from deviceplugin.host.snapshot import Function, Mdev
from deviceplugin.host.writer.client import Outcome
from deviceplugin.host.writer.programs import VFIO_PCI
from deviceplugin.host.writer.steps import Surveyed
from deviceplugin.text import cause


class Planner:
    """Goes by `cards`, which its user keeps current. Of the host it reads only links and flags, which cannot block."""

    def __init__(self, settings: Settings, cards: Cards) -> None:
        self.cards = cards
        self._settings = settings
        self._surveys: dict[str, tuple[object, Surveyed]] = {}

    def targets(self) -> dict[str, Target]:
        rules = {key: self._rule(card.found.card) for key, card in self.cards.by_address.items() if card.found.card}
        return {
            key: Target(rule.use, {name: int(count) for name, count in rule.vgpus.items()})
            for key, rule in rules.items()
            if rule
        }

    def why_left_alone(self, address: str) -> str | None:
        card = self.cards.by_address[address]
        if card.excluded or any(
            device.is_vgpu and self.cards.pools.excludes(device) for device in card.devices.values()
        ):
            return "it is excluded"
        return "it is cordoned" if card.cordons else None

    def needs_survey(self, card: str, target: Target) -> bool:
        facts = self.facts(card)
        return target.use == VGPU and facts.on_nvidia and self._surveys.get(card, (None,))[0] != _footing(facts)

    def take_survey(self, card: str, outcome: Outcome) -> TypesSurveyed:
        """Returns what the catalogue is to learn."""
        surveyed = outcome.surveyed or Surveyed(nvml_problem=outcome.failure or "")
        self._surveys[card] = _footing(self.facts(card)), surveyed
        return TypesSurveyed(card, surveyed.types)

    def forget_survey(self, card: str) -> None:
        self._surveys.pop(card, None)

    def facts(self, card: str) -> Facts:
        found = self.cards.by_address[card].found
        assert found.card
        vgpus = [device for _, device in sorted(found.devices.items()) if device.is_vgpu]
        surveyed = self._surveys.get(card, (None, Surveyed(nvml_problem="it has not been asked")))[1]
        return Facts(found.card, found.seen, vgpus, found.all_types(), surveyed, self._settings.node_name or "")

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

    def _rule(self, card: Function) -> CardRule | None:
        return self.cards.pools.rule_of(as_passthrough(card, {}))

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
        gpu, functions = facts.gpu, self.cards.snapshot.functions
        if gpu.group is None:
            if target.use == PASSTHROUGH:
                raise Refusal("it has no IOMMU group")
            return
        groups, for_vfio = str(self._settings.paths.iommu_groups), target.use == PASSTHROUGH
        if for_vfio:
            in_the_way = dict(sysfs.group_blockers(groups, gpu.group, gpu.address))
        else:
            members = [] if facts.on_nvidia else sysfs.group_members(groups, gpu.group)
            drivers = {key: sysfs.link_name(f"{groups}/{gpu.group}/devices/{key}/driver") for key in members}
            in_the_way = {key: driver or "" for key, driver in drivers.items() if sysfs.is_vfio_driver(driver)}
        for address, driver in in_the_way.items():
            other = functions.get(functions[address].card if address in functions else first_function(address))
            rule = self._rule(other) if other and other.is_card and address in functions else None
            goes_along = other is gpu or (other and rule and (rule.use == PASSTHROUGH) == for_vfio)
            if not (other and goes_along) or (other is not gpu and self.why_left_alone(other.address)):
                raise Refusal(f"it shares IOMMU group {gpu.group} with {address}, which stays on {driver}")


def _footing(facts: Facts) -> object:
    """A survey is void once this changes."""
    return facts.gpu.inode, facts.gpu.driver, len(facts.parents)

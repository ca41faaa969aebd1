"""What a card is, what it does now and what it did before: all that its advice may go by."""

from deviceplugin.addresses import first_function, is_address
from deviceplugin.api import reasons
from deviceplugin.api.status import CardStatus
from deviceplugin.doctor.platform import Host
from deviceplugin.doctor.survey import Survey
from deviceplugin.host import sysfs
from deviceplugin.host.snapshot import Function
from deviceplugin.text import some


class Situation:
    """Of the card that `subject`, the subject of a finding, is on."""

    def __init__(self, survey: Survey, host: Host, subject: str) -> None:
        self.survey, self.host, self.subject = survey, host, subject
        status, functions = survey.status, survey.snapshot.functions
        self.device = next((one for one in status.devices if one.id == subject), None)
        self.function = functions.get(subject)
        owner = self.function.card if self.function else self.device.gpu if self.device else subject
        self.address = first_function(owner) if is_address(owner) else owner
        self.gpu = functions.get(self.address)
        unknown = CardStatus(self.address, "none", [], [], [], [], bridge=self.gpu.port if self.gpu else None)
        self.card = next((card for card in status.cards if card.address == self.address), unknown)
        self.devices = [one for one in status.devices if one.gpu == self.address]
        self.own = sorted((f for f in functions.values() if f.card == self.address), key=lambda f: f.address)

    @property
    def physical(self) -> list[Function]:
        return [function for function in self.own if not function.physfn]

    def blockers(self) -> list[tuple[str, str]]:
        """The members of its group that are on a host driver, with that driver. Not the card's first function."""
        if self.gpu and sysfs.is_vfio_driver(self.gpu.driver):
            return list(self.gpu.blockers)
        group = self.gpu.group if self.gpu else None
        return (
            list(sysfs.group_blockers(str(self.survey.settings.paths.iommu_groups), group, self.address))
            if group
            else []
        )

    def in_use(self) -> str | None:
        """Who would be harmed if the card left its driver now. In doubt, someone would."""
        groups = {function.group for function in self.own} - {None}
        near = [one for one in self.survey.status.devices if one.gpu == self.address or one.iommu_group in groups]
        if holders := sorted({_name(one.holder.vm, one.holder.pod) for one in near if one.holder}):
            return some(holders)
        is_open = any(found.reason == reasons.OPEN_ELSEWHERE for one in near for found in one.findings)
        if is_open or any(function.still_enabled for function in self.own):
            return "the process that has it open"
        return "any VM that uses it" if self.survey.status.holders_unknown else None


def _name(vm: str | None, pod: str | None) -> str:
    return f"VM {vm}" if vm else f"pod {pod}" if pod else "the pod that may hold it"

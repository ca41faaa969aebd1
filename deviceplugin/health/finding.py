"""One thing that is wrong, or worth knowing."""

from msgspec import Struct

from deviceplugin.api import reasons
from deviceplugin.api.reasons import CORDONED, REASONS, Action, Nature, Severity, remedy_of


class Finding(Struct, frozen=True):
    """One thing that is wrong, or worth knowing, about a device or a card."""

    reason: str
    message: str
    subject: str  # what is at fault: the device itself, or its physical GPU
    severity: Severity
    needs: Action | None = None  # where that is not the reason's usual action

    @property
    def action(self) -> Action:
        return self.needs or REASONS[self.reason].action

    def withdraws(self, held: bool) -> bool:
        """A precaution never touches a working VM."""
        return self.severity is Severity.UNHEALTHY and not (held and REASONS[self.reason].nature is Nature.PRECAUTION)

    def is_problem(self, planned: bool) -> bool:
        return reasons.gravity(self.reason, self.severity, self.action, planned) == "problem"

    @property
    def is_hardware_failure(self) -> bool:
        return self.severity is Severity.UNHEALTHY and REASONS[self.reason].nature is Nature.HARDWARE

    @property
    def for_tenants(self) -> str:
        """For a pod's events and status. A cordon's reason is among operators."""
        return f"{self.reason}: {f'{self.subject} is cordoned' if self.reason == CORDONED else self.message}"

    @property
    def remedy(self) -> str:
        return remedy_of(self.reason, self.action)


def finding(reason: str, subject: str, message: str) -> Finding:
    return Finding(reason, message, subject, REASONS[reason].severity)

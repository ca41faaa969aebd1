"""The immutable values that the layers share."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from deviceplugin.api.reasons import CARD_IDLE, NOT_AS_DECLARED, Action, Severity
from deviceplugin.api.status import Identity
from deviceplugin.health.finding import Finding
from deviceplugin.host.device import Device

# The API server cuts a generated pod name to fit, and keeps only its random end.
_LAUNCHER, _GENERATED_NAME, _RANDOM_SUFFIX = "virt-launcher-", 63, 5


class Holder(Struct, frozen=True, rename="camel"):
    """The pod that has a device, as far as that is known."""

    source: Literal["pod-resources", "checkpoint", "allocate", "saved", "dra"]
    namespace: str | None = None
    pod: str | None = None
    pod_uid: str | None = None

    @property
    def is_certain(self) -> bool:
        return self.source in ("pod-resources", "dra")

    @property
    def vm(self) -> str | None:
        """A name that may have been cut ends in three dots."""
        if not (self.pod and self.pod.startswith(_LAUNCHER)):
            return None
        if len(self.pod) == _GENERATED_NAME:
            return f"{self.pod[len(_LAUNCHER) : -_RANDOM_SUFFIX].rstrip('-')}..."
        return self.pod.removeprefix(_LAUNCHER).rpartition("-")[0] or None

    @property
    def name(self) -> str:
        """For people."""
        if self.pod:
            return f"VM {self.namespace}/{self.vm}" if self.vm else f"pod {self.namespace}/{self.pod}"
        return f"pod {self.pod_uid}" if self.pod_uid else "a pod"


class Offer(Struct, frozen=True, gc=False):
    """A device as the kubelet is told of it."""

    device: Device
    resource: str
    listed_id: str  # differs from the device's ID only while a pod holds it under an old one
    healthy: bool
    findings: tuple[Finding, ...]
    since: float
    holder: Holder | None = None
    kept_name: bool = False  # the name or ID is the one it was given out under, not today's
    withdraw_when_free: bool = False
    planned: bool = False  # whatever is wrong with it is the operator's doing, or in their hands

    @property
    def faults(self) -> list[Finding]:
        return [found for found in self.findings if found.severity is Severity.UNHEALTHY]

    @property
    def failures(self) -> list[Finding]:
        """The faults that someone should hear of."""
        return [] if self.planned else [found for found in self.faults if found.action is not Action.NONE]


class Inventory(Struct, frozen=True):
    """All that the kubelet is told, and why the rest is not offered."""

    offers: Mapping[str, Offer] = {}  # by device ID
    resources: Mapping[str, Mapping[str, Offer]] = {}  # by name, then by listed ID
    notices: tuple[Finding, ...] = ()  # about the node, and about GPUs that are not offered
    planned: frozenset[str] = frozenset()  # the subjects of notices that are no problem
    identities: Mapping[str, Identity] = {}  # by card
    by_card: Mapping[str, Mapping[str, Offer]] = {}  # the offers again

    @property
    def card_problems(self) -> list[Finding]:
        """The notices that someone should hear of."""
        heard = (CARD_IDLE, NOT_AS_DECLARED)
        grave = (one for one in self.notices if one.severity is Severity.UNHEALTHY or one.reason in heard)
        return [one for one in grave if one.subject not in self.planned and one.action is not Action.NONE]

"""Everything that can change what the daemon remembers of its cards. Times are on the monotonic clock."""

from collections.abc import Mapping
from typing import NamedTuple

from deviceplugin.api.saved import Cordon
from deviceplugin.api.status import Progress
from deviceplugin.cards.record import Holders
from deviceplugin.config.schema import Config
from deviceplugin.health.incidents import Incident
from deviceplugin.host.nvml.messages import Reading
from deviceplugin.host.snapshot import Snapshot


class Scanned(NamedTuple):
    """The host, with the time at which each card was read."""

    snapshot: Snapshot
    read_at: Mapping[str, float]


class Reported(NamedTuple):
    """By the kernel log, a uevent or NVML's events."""

    incident: Incident
    at: float
    history: bool = False  # from before the daemon first ran here


class Polled(NamedTuple):
    """NVML's answers about one GPU. The reading has the time at which it began."""

    reading: Reading


class Held(NamedTuple):
    """Who holds what."""

    holders: Holders
    at: float


class Configured(NamedTuple):
    """The configuration in force from now on."""

    config: Config


class Labelled(NamedTuple):
    """The Node's labels, as the API server has them."""

    labels: Mapping[str, str]


class Provisioned(NamedTuple):
    """Where each card that has a rule stands."""

    progress: Mapping[str, Progress]


class Moving(NamedTuple):
    """The cards that wait to change sides between DRA and the device plugin, each with where to."""

    cards: Mapping[str, str]


class Obstructed(NamedTuple):
    """The cards that cannot be given out in the way that they are served, each with why."""

    cards: Mapping[str, str]


class Cordoned(NamedTuple):
    """By the operator. None lifts the cordon."""

    subject: str
    cordon: Cordon | None


class Cleared(NamedTuple):
    """The operator says that the faults of these are over."""

    subjects: frozenset[str]


class Forgotten(NamedTuple):
    """The operator no longer expects this card to be there, or to serve."""

    card: str


Observation = (
    Scanned
    | Reported
    | Polled
    | Held
    | Configured
    | Labelled
    | Provisioned
    | Moving
    | Obstructed
    | Cordoned
    | Cleared
    | Forgotten
)

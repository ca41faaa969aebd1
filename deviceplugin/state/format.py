"""The saved state, format version 1.

Release 0.1.0 discards the whole file, cordons included, over a version, a fault's reason or a value's type
that it does not know. It ignores keys that it does not know. So, to keep the way back open, the version
stays 1 and whatever is new goes under a new key, with a default.
"""

from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from deviceplugin.model import Device, Identity, TypeFacts
from deviceplugin.reasons import REASONS
from deviceplugin.state.salvage import salvage

VERSION = 1
_MAX_LABEL = 63
# Never add to these: they are the reasons that release 0.1.0 accepts under `boot.faults`.
_FIRST_REASONS = frozenset(
    """
    gone unbound no-iommu-group no-device-node group-not-viable group-in-use unreadable unchecked off-bus
    aer-recovery-failed aer-recovered aer-errors link-narrowed reset-failed wake-failed xid-fatal xid-warning
    earlier-fault recovery-action recovery-advised gpu-lost reset-required no-handle nvml-no-answer remap-failed
    remap-pending retired-pages ecc-uncorrectable hw-slowdown mig-no-instances mig-mode-pending
    vgpu-start-failed vgpu-starts-failing held-down cordoned no-gpu no-vfio no-driver host-driver vfs-disabled
    no-vgpu vgpu-type-unnamed excluded
    """.split()  # noqa: SIM905
)
_LATER_FAULTS = "later_faults"  # the others, by their place in the whole list


class StateError(Exception):
    pass


class Fault(Struct, frozen=True):
    """Something that happened and still counts."""

    subject: str
    reason: str
    message: str
    instance: int | None = None  # the MIG instance that it is confined to
    xid: int | None = None
    until: float | None = None  # None: until evidence clears it
    needs_reboot: bool = False


class Flapping(Struct):
    """How often one function or MIG instance has failed lately, and until when it is held down."""

    subject: str
    instance: int | None = None
    strikes: list[float] = []
    faulty: bool = False
    holds: Annotated[int, Meta(ge=0, le=64)] = 0
    free_at: float = 0.0


class Offered(Struct, frozen=True):
    """A passthrough function as it was when last offered, which is what repair restores."""

    pci_id: str
    driver: str
    inode: int
    bridge: str | None


class RepairTries(Struct):
    count: int = 0
    next_at: float = 0.0
    removed: bool = False  # by us, so that it is ours to rescan


class Target(Struct, frozen=True):
    """What a card is to be set up for."""

    use: str  # passthrough, vgpu or host
    vgpus: dict[str, int] = {}  # by type; 0 is as many as fit
    driver: str | None = None  # where it is not the usual one for that use


class Work(Struct):
    """The provisioning of one card. It is saved before each write, so that the next start can go on."""

    goal: Target
    active: bool = False
    before: Target | None = None  # to roll back to
    torn_down: bool = False
    rolling_back: bool = False
    batches: int = 0  # in this try
    problem: str = ""
    failures: int = 0
    teardowns: int = 0  # the failures that cost the card something
    next_at: float = 0.0
    reached: int | None = None  # the card's inode when we last brought it to the goal
    undone: list[float] = []  # when someone else changed it after that


class Boot(Struct):
    """What a reboot makes void. Times are on the monotonic clock, which restarts with the node too."""

    id: str = ""
    log_cursor: int = -1
    log_time: int = -1  # of that record, in microseconds: syslog(2) gives no sequence numbers
    faults: list[Fault] = []
    inodes: dict[str, int] = {}
    flapping: list[Flapping] = []
    failed_starts: dict[str, list[float]] = {}  # only release 0.1.0 counts these: they do not say which vGPU
    link_widths: dict[str, int] = {}
    aer_counts: dict[str, tuple[int, int]] = {}
    offered: dict[str, Offered] = {}
    repairs: dict[str, RepairTries] = {}
    failed_vgpus: dict[str, dict[str, float]] = {}  # by GPU: when each vGPU last failed to start
    idle_counts: dict[str, tuple[int, int]] = {}  # see health/occupancy.py
    replugged: set[str] = set()  # their ports' error counters have not been read since
    unanswering: set[str] = set()  # silent since a failed reset or wake
    since: dict[str, tuple[bool, float]] = {}  # by listed device: its health, and the wall-clock time it began
    container_runtime: str = ""  # as the Node gives it
    work: dict[str, Work] = {}
    catalogs: dict[str, dict[str, TypeFacts]] = {}  # by GPU model and vGPU type name


class Cordon(Struct, frozen=True):
    reason: str
    at: float


class HeldAs(Struct, frozen=True):
    """The device that a resource and ID stood for when it was given out."""

    device: str
    model: str  # empty if the device has not been seen


class KnownCard(Struct, frozen=True):
    """A GPU or NVSwitch that this node has had. Times are on the wall clock, which a reboot does not reset."""

    address: str
    pci_id: str
    pci_class: str
    identity: Identity
    boot: str  # in which it was last seen
    bridge: str | None = None
    served: str | None = None  # a CardUse: what it last did for anyone
    missing_since: float | None = None
    replaces: str | None = None  # the card that was here before
    replaced_at: float = 0.0
    served_in: str = ""  # the boot
    maybe_swapped: bool = False  # it has been out of sight, and no serial or UUID has been read since
    defects: dict[str, str] = {}  # by reason: what NVML said that no reset, reboot or other driver cures

    @property
    def shown_identity(self) -> Identity:
        """What may have been a predecessor's is set apart."""
        known = self.identity
        if not self.maybe_swapped:
            return known
        return Identity(known.model, known.slot, unconfirmed=known.serial or (known.uuid and f"UUID {known.uuid}"))


class HistoryEntry(Struct, frozen=True):
    """One line of `deviceplugin history`."""

    at: float
    card: str
    event: str
    detail: str
    devices: tuple[str, ...] = ()


class PreparedDevice(Struct, frozen=True):
    id: str
    name: str  # in the ResourceSlice
    card: str
    request: str
    nodes: tuple[str, ...]
    attributes: dict[str, dict[str, str | int]]


class PreparedClaim(Struct, frozen=True):
    """A ResourceClaim whose devices have been given out, with all that it takes to write its files again."""

    namespace: str
    name: str
    pod_claim_name: str | None  # for one that was made from a template
    pods: tuple[tuple[str, str], ...]  # the name and UID of each that it was reserved for
    devices: tuple[PreparedDevice, ...]
    boot: str


class State(Struct):
    """The whole file. All but `boot` outlives a reboot."""

    version: int = VERSION
    boot: Boot = field(default_factory=Boot)
    cordons: dict[str, Cordon] = {}
    follows_kernel_log: bool = False  # so a backlog is news, not history
    nvml_paused: bool = False
    vgpu_type_names: dict[str, dict[int, str]] = {}  # by GPU model
    released_entries: set[str] = set()
    held_as: dict[str, HeldAs] = {}  # by resource and ID
    last_good_config: str | None = None
    follows_holders: bool = False  # so `held_as` can stand in for the kubelet's sources
    cards: dict[str, KnownCard] = {}  # by address, with a prefix for a missing card whose address another has
    history: list[HistoryEntry] = []
    standing: dict[str, dict[str, str]] = {}  # by card: the faults and holders whose end the history has yet to tell
    condition: tuple[bool, float] | None = None  # the Node's, and since when
    node_labels: dict[str, str] | None = None  # as last known
    name_owners: dict[str, Device] = {}  # by resource: a device that was listed under it
    last_listed: dict[str, dict[str, int]] = {}  # by card: how many devices of each resource
    dra_cards: set[str] = set()  # those that are served over DRA now, whatever the configuration wants
    dra_claims: dict[str, PreparedClaim] = {}  # by UID
    dra_driver: str | None = None  # the name under which those were prepared

    def enter_boot(self, boot_id: str) -> None:
        """An ID that is empty, now or as saved, is unknown. That is no sign of a reboot, which clears every fault."""
        if boot_id and self.boot.id and boot_id != self.boot.id:
            self.boot = Boot(boot_id)
        elif boot_id and not self.boot.id:
            self.boot.id = boot_id
            for key, card in self.cards.items():
                self.cards[key] = replace(card, boot=card.boot or boot_id, served_in=card.served_in or boot_id)
            for uid, claim in self.dra_claims.items():
                self.dra_claims[uid] = replace(claim, boot=claim.boot or boot_id)


class Opened(NamedTuple):
    state: State
    left_out: list[str]  # the records that this release cannot use
    version: int


class _Versioned(Struct):
    version: int


def encode(state: State) -> bytes:
    faults = state.boot.faults
    later = {place: fault for place, fault in enumerate(faults) if fault.reason not in _FIRST_REASONS}
    first = [fault for place, fault in enumerate(faults) if place not in later]
    boot = msgspec.structs.asdict(state.boot) | {"faults": first, _LATER_FAULTS: later}
    return msgspec.json.encode(msgspec.structs.asdict(state) | {"boot": boot})


def decode(content: bytes) -> State:
    state, _, version = open_records(content)
    if version != VERSION:
        raise StateError(_other_version(version))
    return state


def open_records(content: bytes) -> Opened:
    """Raises StateError only if this is no state file at all."""
    try:
        saved = msgspec.json.decode(content)
        version = msgspec.convert(saved, _Versioned).version
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise StateError(str(error)) from error
    left_out: list[str] = []
    if version != VERSION:
        # A cordon can only withdraw a free device, so it is safe to honour whatever else has changed its meaning.
        saved = {"cordons": saved.get("cordons", {})}
        left_out.append(f"all but the cordons ({_other_version(version)})")
    state: State = salvage(saved, State, (State, Boot), left_out)
    faults = _with_later_faults(state.boot.faults, saved.get("boot"), left_out)
    state.boot.faults = [fault for fault in faults if fault.reason in REASONS]
    left_out += [f"the fault {fault.reason} on {fault.subject}" for fault in faults if fault.reason not in REASONS]
    for uid, claim in state.dra_claims.items():
        if len(claim.pod_claim_name or "") > _MAX_LABEL:  # a tenant's annotation, which release 0.1.0 saved unchecked
            state.dra_claims[uid] = replace(claim, pod_claim_name=None)
    return Opened(state, left_out, version)


def _with_later_faults(faults: list[Fault], boot: Any, left_out: list[str]) -> list[Fault]:
    later = boot.get(_LATER_FAULTS, {}) if isinstance(boot, dict) else {}
    where = f"boot.{_LATER_FAULTS}"
    try:
        for place, fault in sorted(salvage(later, dict[int, Fault], (), left_out, where).items()):
            faults.insert(min(max(place, 0), len(faults)), fault)
    except msgspec.ValidationError:
        left_out.append(where)
    return faults


def _other_version(version: int) -> str:
    return f"its format is version {version}, and this release reads version {VERSION}"

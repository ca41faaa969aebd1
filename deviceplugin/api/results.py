"""The JSON output of doctor, plan, history and the fleet view."""

from enum import StrEnum
from typing import Literal

from msgspec import Struct

from deviceplugin.api.status import HolderStatus, Identity, Stage


class Result(Struct, frozen=True):
    """One check's outcome, with its evidence and what to do."""

    check: str
    outcome: Literal["ok", "problem", "unknown"]
    evidence: str = ""
    fix: str = ""  # a command, or nothing if none is safe
    advice: str = ""
    where: Literal["node", "pod", "cluster"] = "node"  # to run `fix`; `cluster` is anywhere with kubectl
    then: str = ""  # a command to run afterwards, in the plugin's pod
    warning: bool = False  # it passes, and there is something to know


def problem(check: str, evidence: str, fix: str, advice: str = "") -> Result:
    return Result(check, "problem", evidence, fix, advice)


def unknown(check: str, evidence: str, fix: str = "") -> Result:
    return Result(check, "unknown", evidence, fix)


class CardPlan(Struct, frozen=True, rename="camel"):
    """One entry of `deviceplugin plan --output json`."""

    address: str
    model: str
    stage: Stage
    detail: str = ""  # why it is refused, or left alone
    steps: tuple[str, ...] = ()
    then: str = ""  # what can be planned only after those steps
    waits_for: str = ""


class Preview(Struct, frozen=True):
    provision: str
    cards: list[CardPlan]


class Reach(StrEnum):
    """Only a node that has answered is counted."""

    ANSWERED = "answered"
    SILENT = "no-answer"
    OLD = "old-version"
    NO_POD = "no-pod"


class Group(Struct, frozen=True):
    """One finding. `results` has each node's own words and commands, and no key for the fleet as a whole."""

    check: str
    outcome: str
    warning: bool
    evidence: str
    results: dict[str, list[Result]]


class _Row(Struct, frozen=True, rename="camel"):
    pass


class ResourceRow(_Row, frozen=True):
    name: str
    nodes: int
    counts: dict[str, int]


class NodeRow(_Row, frozen=True):
    name: str
    reach: Reach
    detail: str
    version: str | None
    cards: int | None
    counts: dict[str, int] | None  # None unless it answered


class CardRow(_Row, frozen=True):
    node: str
    address: str
    use: str
    identity: Identity
    devices: int
    held: int
    reasons: list[str]


class HolderRow(_Row, frozen=True):
    holder: HolderStatus
    node: str
    resource: str
    device: str
    gpu: str
    healthy: bool


class Happening(Struct, frozen=True):
    """One entry of `deviceplugin history --output json`."""

    time: str
    card: str
    event: str
    detail: str
    devices: tuple[str, ...]

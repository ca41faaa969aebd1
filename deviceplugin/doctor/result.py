"""The outcome of one of doctor's checks."""

from typing import Literal, NamedTuple

from msgspec import Struct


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


class Advice(NamedTuple):
    """A command, words, or both. The fields are those of a Result."""

    fix: str = ""
    advice: str = ""
    where: Literal["node", "pod", "cluster"] = "node"
    then: str = ""

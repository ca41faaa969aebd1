"""The outcome of one of doctor's checks."""

from typing import Literal

from msgspec import Struct


class Result(Struct, frozen=True):
    """One check's outcome, with its evidence and what to do."""

    check: str
    outcome: Literal["ok", "problem", "unknown"]
    evidence: str = ""
    fix: str = ""  # a command, to run on the node
    advice: str = ""


def problem(check: str, evidence: str, fix: str, advice: str = "") -> Result:
    return Result(check, "problem", evidence, fix, advice)


def unknown(check: str, evidence: str, fix: str = "") -> Result:
    return Result(check, "unknown", evidence, fix)

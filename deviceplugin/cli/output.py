"""Printing that several commands share."""

import json
import shutil
import textwrap
from collections.abc import Sequence
from typing import NoReturn

import click
import msgspec

from deviceplugin.config.values import plain
from deviceplugin.doctor.result import Result
from deviceplugin.text import printable

_MARKS = {"ok": ("ok     ", "green"), "problem": ("PROBLEM", "red"), "unknown": ("UNKNOWN", "yellow")}
_EXIT_UNKNOWN = 3


def print_json(value: object, indent: int | None = 2) -> None:
    # Unlike msgspec, json escapes the C1 controls that a terminal would obey.
    click.echo(json.dumps(msgspec.to_builtins(value, enc_hook=plain), indent=indent))


def wrapped(text: str, first: str, rest: str | None = None) -> str:
    width = min(max(shutil.get_terminal_size().columns, 60), 120)
    indent = " " * len(first) if rest is None else rest
    return textwrap.fill(printable(text), width, initial_indent=first, subsequent_indent=indent, break_on_hyphens=False)


def finish_with(results: Sequence[Result], output: str) -> NoReturn:
    outcomes = [result.outcome for result in results]
    if output == "json":
        print_json({"ok": set(outcomes) <= {"ok"}, "results": results})
    else:
        for result in sorted(results, key=lambda result: result.outcome != "ok"):
            mark, colour = _MARKS[result.outcome]
            click.echo(f"{click.style(mark, fg=colour)} {result.check}")
            for line in filter(None, (result.evidence, result.advice)):
                click.echo(wrapped(line, " " * 8))
            if result.fix:
                click.echo(f"        $ {printable(result.fix)}")  # one line, to be pasted
        click.echo(f"\nProblems: {outcomes.count('problem')}. Could not be checked: {outcomes.count('unknown')}.")
    raise SystemExit(1 if "problem" in outcomes else _EXIT_UNKNOWN if "unknown" in outcomes else 0)

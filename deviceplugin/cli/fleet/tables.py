"""How the fleet's findings are printed."""

from collections.abc import Sequence

import click

from deviceplugin.api.results import Group
from deviceplugin.cli.output import mark_of, print_commands, wrapped
from deviceplugin.text import printable, some

_NODES_NAMED, _COMMANDS_SHOWN = 8, 3


def print_groups(groups: Sequence[Group], with_commands: bool = False) -> None:
    for group in groups:
        nodes = some(sorted(group.results), _NODES_NAMED)
        click.echo(f"{mark_of(group.outcome, group.warning)} {printable(group.check + (nodes and f' on {nodes}'))}")
        results = [(node, result) for node, own in sorted(group.results.items()) for result in own]
        others = sum(result.evidence != group.evidence for _, result in results)
        click.echo(wrapped(group.evidence + (f" (and {others} like it)" if others else ""), " " * 8))
        if with_commands and results:
            if results[0][1].advice:
                click.echo(wrapped(results[0][1].advice, " " * 8))
            # A command that is right on one node could take another node's working card.
            fixable = [(node, result) for node, result in results if result.fix]
            for node, result in fixable[:_COMMANDS_SHOWN]:
                print_commands(result, f"For {printable(node)} only. ")
            if len(fixable) > _COMMANDS_SHOWN:
                click.echo(f"        For the other {len(fixable) - _COMMANDS_SHOWN}, use --node or --output json.")

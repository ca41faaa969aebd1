"""The `plan` command."""

from typing import Any, BinaryIO

import click

from deviceplugin.api.results import CardPlan
from deviceplugin.api.status import Stage
from deviceplugin.cli.options import BadInput, input_errors, node_options, output_option, settings_from
from deviceplugin.cli.output import print_json, wrapped
from deviceplugin.config import load, yaml_text
from deviceplugin.config.schema import Config, ConfigError
from deviceplugin.config.source import ConfigSource
from deviceplugin.state.store import peek
from deviceplugin.text import printable

candidate_argument = click.argument("candidate", metavar="[FILE]", type=click.File("rb"), required=False)


def read_candidate(file: BinaryIO) -> tuple[bytes, Config]:
    content = file.read(yaml_text.MAX_BYTES + 1)
    try:
        return content, load.parse(yaml_text.decode(content))
    except (ConfigError, yaml_text.YamlError) as error:
        raise BadInput(f"{file.name}: {error}") from error


def print_card(card: CardPlan, indent: str = "") -> None:
    click.echo(printable(f"{indent}{card.address}  {card.model}  {card.stage}"))
    waits = card.waits_for and f"waits for {card.waits_for}"
    for line in filter(None, (card.detail, waits, *card.steps, card.then and f"then {card.then}")):
        click.echo(wrapped(line, indent + "  ", indent + "    "))


@click.command()
@candidate_argument
@node_options
@output_option("text", "json")
def plan(candidate: BinaryIO | None, output: str, **options: Any) -> None:
    """Show what provisioning would do to each card, and what blocks it. It changes nothing.

    FILE is a configuration to try in place of the one in force; - is standard input. The exit status
    is 1 if a card cannot be what its rule asks.
    """
    settings = settings_from(**options)
    with input_errors():
        if candidate:
            config = settings.apply_to(read_candidate(candidate)[1])
        else:
            config = ConfigSource(settings, peek(settings.state_dir).last_good_config).config
        from deviceplugin.doctor.preview import preview  # the fleet view uses this module, and needs none of that

        shown = preview(settings, config)
    if output == "json":
        print_json(shown)
    else:
        for card in shown.cards:
            print_card(card)
        click.echo(f"\nprovision: {shown.provision}" if shown.cards else "No card here has a rule under `cards`.")
    raise SystemExit(any(card.stage is Stage.REFUSED for card in shown.cards))

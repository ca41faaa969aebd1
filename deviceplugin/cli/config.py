"""The `config` commands."""

from pathlib import Path

import click

from deviceplugin.cli.options import BadInput, output_option
from deviceplugin.cli.output import print_json
from deviceplugin.config import load
from deviceplugin.config.json_schema import json_schema
from deviceplugin.config.names import name_warnings
from deviceplugin.config.schema import ConfigError
from deviceplugin.text import printable


@click.group()
def config() -> None:
    """Check a configuration file, or print its JSON Schema."""


@config.command()
@click.argument("file", type=click.Path(path_type=Path, readable=False), envvar="DEVICEPLUGIN_CONFIG")
@output_option("text", "json")
def check(file: Path, output: str) -> None:
    """Check FILE (default: $DEVICEPLUGIN_CONFIG). The exit status is 2 if it is bad.

    As JSON, the output has the whole configuration as the daemon understands it.
    """
    try:
        parsed = load.parse(load.read_text(file))
    except ConfigError as error:
        if output == "json":
            print_json({"ok": False, "error": str(error)})
        raise BadInput(f"{file}: {error}") from error
    warnings = name_warnings(parsed)
    if output == "json":
        print_json({"ok": True, "config": parsed, "warnings": warnings})
    else:
        click.echo(printable(f"{file} is valid"))
        for caution in warnings:
            click.echo(f"Warning: {caution}", err=True)


@config.command()
def schema() -> None:
    """Print the JSON Schema of the configuration file."""
    print_json(json_schema())

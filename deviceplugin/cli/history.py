"""The `history` command."""

from pathlib import Path

import click

from deviceplugin.cli.options import input_errors, output_option, state_directory, state_options
from deviceplugin.cli.output import print_json, wrapped
from deviceplugin.doctor.past import NoSuchDevice, read_history
from deviceplugin.text import printable, some, storable


@click.command()
@click.argument("device", metavar="[ID]", default="")
@output_option("text", "json")
@state_options
def history(device: str, output: str, plugin_dir: Path, state_dir: Path | None) -> None:
    """Show faults, clears, cordons, repairs and holders, oldest first.

    It works with or without a daemon. ID narrows it to one card or device.
    """
    try:
        with input_errors():
            entries = read_history(state_directory(plugin_dir, state_dir), storable(device)[:200])
    except NoSuchDevice as error:
        raise click.ClickException(printable(str(error))) from error
    if output == "json":
        print_json({"history": entries})
        return
    for entry in entries:
        devices = f" ({some(entry.devices, limit=2)})" if entry.devices else ""
        click.echo(wrapped(f"{entry.time} {entry.card} {entry.event}: {entry.detail}{devices}", "", "    "))
    if not entries:
        click.echo("Nothing has been recorded.")

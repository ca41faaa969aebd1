"""The `fleet kubevirt-config` command."""

import shlex

import click

from deviceplugin.api.results import unknown
from deviceplugin.cli.fleet.session import Session, fleet_options
from deviceplugin.cli.kubevirt_config import all_types_option, print_patch
from deviceplugin.cli.output import EXIT_UNKNOWN, finish_with
from deviceplugin.fleet.kubectl import Api
from deviceplugin.fleet.live_cr import live_cr
from deviceplugin.fleet.poll import Answer
from deviceplugin.kubevirt.check import Nodes, check_all
from deviceplugin.kubevirt.cr import Cr
from deviceplugin.kubevirt.patch import ALLOW_LIST, merged, needed
from deviceplugin.text import printable, some


@click.command("kubevirt-config")
@click.option("--check", is_flag=True, help="Check the live CR instead. The exit status is 1 on a problem.")
@all_types_option
@fleet_options(formats=("text", "json", "yaml"))
def kubevirt_config(check: bool, all_types: bool) -> None:
    """Print a merge patch that adds every node's devices to the live CR. It changes nothing itself."""
    session = Session()

    async def work(api: Api) -> tuple[tuple[Cr, str], list[Answer]]:
        return await live_cr(api), await session.answers(api)

    (cr, resource), answers = session.run(work)
    absent = [answer.member.name for answer in answers if answer.status is None]
    gap = f"The devices of {some(absent)} are left out: `nodes` says why."
    seen = [(answer.status, answer.member.labels) for answer in answers if answer.status]
    nodes = Nodes(seen, session.is_whole_fleet and not absent)
    if check:
        finish_with([*check_all([cr], nodes), *[unknown("no-answer", gap)] * bool(absent)], session.output)
    if not (wanted := needed(nodes.statuses, all_types)):
        raise click.ClickException("no node that answered offers a device")
    warnings = [*[ALLOW_LIST] * (not cr.has_list), *[gap] * bool(absent)]
    metadata = cr.document["metadata"]
    # With the version, the patch is refused if someone has changed the CR since.
    patch = {"metadata": {"resourceVersion": metadata["resourceVersion"]}, **merged(cr, wanted)}
    print_patch(patch, warnings, session.output)
    target = shlex.join(["-n", metadata["namespace"], resource, metadata["name"]])
    for warning in warnings if session.output != "json" else ():
        click.echo(printable(f"Warning: {warning}"), err=True)
    click.echo(printable(f"Apply it with: kubectl patch {target} --type merge --patch-file FILE"), err=True)
    raise SystemExit(EXIT_UNKNOWN if absent else 0)

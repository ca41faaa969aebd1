"""The `fleet plan` command."""

from typing import BinaryIO

import click

from deviceplugin.api.results import Preview
from deviceplugin.api.status import Stage
from deviceplugin.cli.fleet.session import Session, fleet_options
from deviceplugin.cli.output import exit_status, print_json, wrapped
from deviceplugin.cli.plan import candidate_argument, print_card, read_candidate
from deviceplugin.fleet.kubectl import Api, ClusterError
from deviceplugin.fleet.remote import ask_all
from deviceplugin.text import printable


@click.command()
@candidate_argument
@fleet_options()
def plan(candidate: BinaryIO | None) -> None:
    """Show what provisioning would do on every node. It changes nothing.

    FILE is a configuration to try in place of each node's own. Exit status: 1 if a card cannot be
    what its rule asks, or else 3 if a node gave no answer.
    """
    session, content = Session(), read_candidate(candidate)[0] if candidate else None

    async def work(api: Api) -> dict[str, Preview | ClusterError]:
        arguments, members = ["plan", *(["-"] if candidate else [])], await session.members(api)
        return await ask_all(
            session.kubectl, members, arguments, Preview, session.exec_deadline, session.progress, content
        )

    answers = session.run(work)
    previews = {node: one for node, one in answers.items() if isinstance(one, Preview)}
    absent = {node: str(one) for node, one in answers.items() if node not in previews}
    stages = [card.stage for one in previews.values() for card in one.cards]
    if session.output == "json":
        print_json({"nodes": previews, "noAnswer": absent})
    else:
        for node, shown in previews.items():
            if cards := [card for card in shown.cards if card.stage is not Stage.AS_DECLARED]:
                click.echo(printable(f"{node}  (provision: {shown.provision})"))
                for card in cards:
                    print_card(card, "  ")
        for node, why in absent.items():
            click.echo(wrapped(f"{node}  no answer: {why}", "", "    "))
        counts = ", ".join(f"{stages.count(stage)} {stage}" for stage in Stage if stage in stages)
        click.echo(f"\nCards on {len(previews)} of {len(answers)} nodes: {counts or 'none has a rule'}.")
    raise SystemExit(exit_status(["problem"] * (Stage.REFUSED in stages) + ["unknown"] * bool(absent)))

"""The one process that writes to the host. It takes one order."""

from collections.abc import Callable
from pathlib import Path

import msgspec

from deviceplugin.host import child
from deviceplugin.host.paths import HostPaths
from deviceplugin.host.writer import steps
from deviceplugin.host.writer.actions import Actions
from deviceplugin.host.writer.survey import survey
from deviceplugin.host.writer.users import who_uses
from deviceplugin.text import cause, storable


def _obey(say: Callable[[steps.Answer], None], order: steps.Order) -> None:
    paths = HostPaths(Path(order.root), Path(order.dev))
    if order.survey:
        return say(survey(paths, order.card, order.library))
    actions = Actions(paths, order, lambda what: say(steps.Wrote(storable(what))))
    unbinding, vgpus = steps.lets_go_of_the_driver(order.steps), steps.deleted_by(order.steps)
    for index, step in enumerate(order.steps):
        is_due = index == 0 or step.tears_down
        if is_due and (user := who_uses(paths, order.card, unbinding, vgpus if order.confined else None)):
            return say(steps.InUse(storable(user)))
        if order.only_look:
            return
        if index == 0:
            actions.tidy()
        actions.take(step)
        say(steps.Done())


def _main(say: Callable[[steps.Answer], None], order: str) -> None:
    try:
        _obey(say, msgspec.json.decode(order, type=steps.Order))
    except steps.StepFailed as error:
        say(steps.Failed(storable(str(error))))
    except OSError as error:
        say(steps.Failed(storable(f"{error.filename}: {cause(error)}")))


if __name__ == "__main__":
    child.serve(_main)

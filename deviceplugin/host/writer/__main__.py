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
    actions = Actions(paths, Path(order.driver_root), order.library, lambda what: say(steps.Wrote(storable(what))))
    unbinding = any(
        isinstance(one, steps.SetVfs) or (isinstance(one, steps.Bind) and one.leaves) for one in order.steps
    )
    for index, step in enumerate(order.steps):
        if (index == 0 or step.tears_down) and (user := who_uses(paths, order.card, unbinding)):
            return say(steps.InUse(storable(user)))
        if order.only_look:
            return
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

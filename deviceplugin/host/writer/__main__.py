"""python -m deviceplugin.host.writer ORDER. Each line of output is an answer."""

import os
import sys
from pathlib import Path

import msgspec

from deviceplugin.host.orphan import die_with_parent
from deviceplugin.host.paths import HostPaths
from deviceplugin.host.writer import steps
from deviceplugin.host.writer.actions import Actions
from deviceplugin.host.writer.survey import survey
from deviceplugin.host.writer.users import who_uses
from deviceplugin.text import cause, storable


def _say(answer: steps.Answer) -> None:
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(answer) + b"\n")  # NVML may have left a line unfinished
    sys.stdout.buffer.flush()


def _obey(order: steps.Order) -> None:
    paths = HostPaths(Path(order.root), Path(order.dev))
    if order.survey:
        return _say(survey(paths, order.card, order.library))
    actions = Actions(paths, Path(order.driver_root), order.library, lambda what: _say(steps.Wrote(storable(what))))
    unbinding = any(
        isinstance(one, steps.SetVfs) or (isinstance(one, steps.Bind) and one.leaves) for one in order.steps
    )
    for index, step in enumerate(order.steps):
        if (index == 0 or step.tears_down) and (user := who_uses(paths, order.card, unbinding)):
            return _say(steps.InUse(storable(user)))
        if order.only_look:
            return
        actions.take(step)
        _say(steps.Done())


if __name__ == "__main__":
    die_with_parent()
    try:
        _obey(msgspec.json.decode(sys.argv[1], type=steps.Order))
    except steps.StepFailed as error:
        _say(steps.Failed(storable(str(error))))
    except OSError as error:
        _say(steps.Failed(storable(f"{error.filename}: {cause(error)}")))
    os._exit(0)  # NVML's exit handlers are one more place to hang

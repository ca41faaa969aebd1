"""The helper process that calls NVML. It only reads.

python -m deviceplugin.host.nvml.helper poll|listen LIBRARY GPU...
"""

import os
import sys
import time

import msgspec
import pynvml as nvml

from deviceplugin.host.nvml import queries
from deviceplugin.host.nvml.messages import (
    MISMATCH,
    NO_PERMISSION,
    Begin,
    Listening,
    Message,
    Reading,
    Unusable,
    XidEvent,
)
from deviceplugin.host.orphan import die_with_parent
from deviceplugin.text import storable

_WAIT_MS = 5000
_CODES = {nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: MISMATCH, **dict.fromkeys(queries.DENIED, NO_PERMISSION)}


def _say(message: Message) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(message) + b"\n")
    sys.stdout.buffer.flush()


def _poll(gpus: list[str]) -> None:
    for gpu in gpus:
        _say(Begin(gpu))
        _say(Reading(gpu, began=time.monotonic(), **queries.examine(gpu)))


def _listen(gpus: list[str]) -> None:
    events, watched = queries.XidEvents(), []
    for gpu in gpus:
        _say(Begin(gpu))
        watched += [gpu] if events.watch(gpu) else []
    while True:
        _say(Listening(watched))  # also shows that the wait has not hung
        if not watched:
            return
        for event in events.wait(_WAIT_MS):
            _say(XidEvent(*event))


def main(mode: str, library: str, *gpus: str) -> None:
    try:
        queries.start(library)
        {"poll": _poll, "listen": _listen}[mode](list(gpus))
        queries.stop()
    except nvml.NVMLError as error:
        _say(Unusable(queries.UNUSABLE.get(error.value) or f"NVML failed: {error}", _CODES.get(error.value, "")))
    except OSError as error:
        _say(Unusable(storable(f"cannot load NVML: {error}")))


if __name__ == "__main__":
    die_with_parent()
    main(*sys.argv[1:])
    os._exit(0)  # the library's exit handlers are one more place to hang

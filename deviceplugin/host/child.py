"""The child's side of a helper process."""

import ctypes
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

import msgspec

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def serve(work: Callable[..., None]) -> NoReturn:
    """A helper's whole life. `work` gets a function that answers the daemon, and then the arguments."""
    die_with_parent()
    with open(int(sys.argv[1]), "wb", buffering=0) as pipe:
        os.set_inheritable(pipe.fileno(), False)
        work(lambda answer: pipe.write(msgspec.json.encode(answer) + b"\n"), *sys.argv[2:])
    os._exit(0)  # NVML's exit handlers are one more place to hang

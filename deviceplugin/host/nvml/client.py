"""Drives the NVML helper."""

import contextlib
from collections.abc import AsyncGenerator, Callable, Sequence
from pathlib import Path

from deviceplugin.host.helper import Helper, HelperError
from deviceplugin.host.nvml.messages import NO_PERMISSION, Begin, Message, Reading, Sample, Unusable
from deviceplugin.text import Coded

_ABOUT_THE_GPU = ("answered", "lost", "reset-required")


def nvml_helper(state_dir: Path, purpose: str) -> Helper:
    return Helper("deviceplugin.host.nvml.helper", state_dir / f"nvml-{purpose}.lock")


def messages(helper: Helper, mode: str, library: Path, gpus: Sequence[str], deadline: float) -> AsyncGenerator[Message]:
    return helper.answers([mode, str(library), *gpus], Message, deadline)


async def poll(
    helper: Helper,
    library: Path,
    gpus: Sequence[str],
    deadline: float,
    on_reading: Callable[[Reading], None],
    on_sample: Callable[[Sample], None] = lambda _: None,
) -> str | None:
    """Reads each GPU. Returns why NVML could not be used, if so.

    A GPU that hangs or crashes the helper is blamed, and a new helper goes on with the rest.
    """
    readings: list[Reading] = []

    def take(reading: Reading) -> None:
        readings.append(reading)
        if reading.outcome != "not-found":
            on_reading(reading)

    problem = await _poll_each(helper, library, gpus, deadline, take, on_sample)
    works = any(reading.outcome in _ABOUT_THE_GPU for reading in readings)
    for reading in readings:
        # If NVML finds no GPU at all, the fault may be NVML's.
        if works and reading.outcome == "not-found":
            on_reading(Reading(reading.gpu, "no-handle", reading.detail))
    if denied := [reading.gpu for reading in readings if reading.outcome == "no-permission"]:
        return problem or Coded(NO_PERMISSION, f"no permission on /dev/nvidia* for {', '.join(denied)}")
    return problem or (f"NVML answers for no GPU ({readings[0].detail})" if readings and not works else None)


async def _poll_each(
    helper: Helper,
    library: Path,
    gpus: Sequence[str],
    deadline: float,
    on_reading: Callable[[Reading], None],
    on_sample: Callable[[Sample], None],
) -> str | None:
    waiting = list(gpus)
    while waiting:
        current = None
        try:
            async with contextlib.aclosing(messages(helper, "poll", library, tuple(waiting), deadline)) as stream:
                async for message in stream:
                    if isinstance(message, Unusable):
                        return Coded(message.code, message.why)
                    if isinstance(message, Begin):
                        current = message.gpu
                    elif isinstance(message, Reading):
                        current = None
                        waiting.remove(message.gpu)
                        on_reading(message)
                    elif isinstance(message, Sample):
                        on_sample(message)
            break
        except HelperError as error:
            if current is None:
                return f"the NVML helper {error}" if waiting else None
            waiting.remove(current)
            on_reading(Reading(current, "no-answer", f"the NVML helper {error}"))
    return None

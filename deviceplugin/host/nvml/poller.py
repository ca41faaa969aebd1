"""Polls NVML from a short-lived helper, so that nothing holds a GPU open between polls."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from deviceplugin.api.status import SourceState
from deviceplugin.host.nvml import client
from deviceplugin.host.nvml.library import NAME, find_library
from deviceplugin.host.nvml.messages import Reading, Sample
from deviceplugin.tasks import Prompt
from deviceplugin.text import code_of

_SECOND_LOOK = 5.0


class NvmlUse(NamedTuple):
    """What to ask NVML about, and how."""

    gpus: tuple[str, ...]
    root: Path
    driver_root: Path
    interval: float
    deadline: float

    def library(self) -> Path | None:
        return find_library(self.root, self.driver_root)

    def no_library(self) -> str:
        return f"{NAME} is neither on the system nor under {self.driver_root}"


class Poller:
    """Polls each interval, and sooner when prompted or in doubt."""

    def __init__(
        self, state_dir: Path, on_reading: Callable[[Reading], None], on_samples: Callable[[list[Sample]], None]
    ) -> None:
        self.helper = client.nvml_helper(state_dir, "poll")
        self._on_reading = on_reading
        self._on_samples = on_samples
        self._prompted = Prompt()
        self._outcomes: dict[str, str] = {}
        self._doubt = False
        self.source_state = SourceState("nvml", "idle", "not polled yet")

    def prompt(self) -> None:
        self._prompted.set()

    async def run(self, use: NvmlUse) -> None:
        while True:
            self._prompted.clear()
            self._doubt = False
            library = use.library()
            # Last time's culprits go last, in case they leave the helper stuck for good.
            gpus = sorted(use.gpus, key=lambda gpu: self._outcomes.get(gpu) == "no-answer")
            samples: list[Sample] = []
            if library:
                problem = await client.poll(self.helper, library, gpus, use.deadline, self._take, samples.append)
            else:
                problem = use.no_library()
            self._on_samples(samples)
            detail = f"{problem}; memory, MIG and recovery checks are not made" if problem else ""
            self.source_state = SourceState("nvml", "reduced" if problem else "working", detail, code_of(problem))
            # Even a storm of prompts leaves the driver alone for a while.
            rest = min(use.interval, _SECOND_LOOK)
            await asyncio.sleep(rest)
            if library and not self._doubt:
                await self._prompted.sleep(use.interval - rest)

    def _take(self, reading: Reading) -> None:
        self._doubt |= reading.outcome == "no-handle" and self._outcomes.get(reading.gpu) != "no-handle"
        self._outcomes[reading.gpu] = reading.outcome
        self._on_reading(reading)

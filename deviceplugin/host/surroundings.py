"""Reads what belongs to no card: the platform, EGM nodes, and the processes that matter."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from deviceplugin.files import exists
from deviceplugin.host import processes, sysfs, use
from deviceplugin.host.attributes import Attributes, trouble_from
from deviceplugin.host.guard import Guard
from deviceplugin.host.paths import HostPaths
from deviceplugin.host.platform import PlatformReader
from deviceplugin.host.processes import VGPU_MANAGER
from deviceplugin.host.snapshot import Opener, Platform

_T = TypeVar("_T")

_SWEEP_EVERY = 5


class Surroundings(NamedTuple):
    """A part that cannot be read keeps its last value, and `problem` says so."""

    has_mdev_bus: bool = False
    platform: Platform = Platform()
    egm: Mapping[str, frozenset[str]] = {}
    openers: Mapping[str, Opener] = {}
    problem: str | None = None


class SurroundingsReader:
    """Looks through the node's processes at every fifth periodic check only."""

    def __init__(self, paths: HostPaths, guard: Guard) -> None:
        self._paths = paths
        self._guard = guard
        self._platform = PlatformReader(paths, guard)
        self._processes = processes.Processes(paths.proc)
        self._manager: str | None = None  # the PID of the vGPU manager
        self._full_reads = 0
        self._last = Surroundings()

    def read(self, full: bool, after_event: bool) -> Surroundings:
        last, problems = self._last, []
        sweep = full and self._full_reads % _SWEEP_EVERY == 0

        def either(read: Callable[[], _T], otherwise: _T) -> _T:
            try:
                return read()
            except OSError as error:
                problems.append(trouble_from(error, None, 0).message)
                return otherwise

        openers = either(lambda: use.still_open(self._paths, last.openers), last.openers)
        whole = sweep or after_event or last.problem is not None
        platform = either(lambda: self._platform.read(last.platform), last.platform) if whole else last.platform
        no_manager = last.platform.no_vgpu_manager
        if sweep or (after_event and no_manager) or either(self._manager_has_ended, False):
            found, no_manager = either(self._sweep, (dict(openers), no_manager))
            openers = {**openers, **found}
        self._last = Surroundings(
            either(lambda: exists(self._paths.mdev_devices), last.has_mdev_bus),
            replace(platform, no_vgpu_manager=no_manager),
            either(self._read_egm, last.egm),
            openers,
            next(iter(problems), None),
        )
        self._full_reads += full
        return self._last

    def _manager_has_ended(self) -> bool:
        return self._manager is not None and processes.command_of(self._paths.proc, self._manager) != VGPU_MANAGER

    def _sweep(self) -> tuple[dict[str, Opener], bool]:
        """Who has which group open, and whether the vGPU manager is known not to run."""
        commands = self._processes.commands()
        self._manager = next((pid for pid, command in commands.items() if command == VGPU_MANAGER), None)
        stopped = self._manager is None and processes.sees_the_node(self._paths.proc)
        return use.find_openers(self._paths, commands), stopped

    def _read_egm(self) -> Mapping[str, frozenset[str]]:
        egm = self._paths.egm
        nodes = {node: Attributes(self._guard, f"{egm}/{node}") for node in sysfs.names(egm)}
        return {node: frozenset(files.text_if_present("gpu_devices").lower().split()) for node, files in nodes.items()}

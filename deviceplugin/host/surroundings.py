"""Reads what belongs to no card: the platform, EGM nodes, and the processes that have a group open."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from deviceplugin.files import exists
from deviceplugin.host import sysfs
from deviceplugin.host.attributes import Attributes, trouble_from
from deviceplugin.host.guard import Guard
from deviceplugin.host.paths import HostPaths
from deviceplugin.host.platform import PlatformReader
from deviceplugin.host.snapshot import Opener, Platform
from deviceplugin.host.use import OpenerSearch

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
        self._openers = OpenerSearch(paths)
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

        openers = either(lambda: self._openers.confirm(last.openers.items()), last.openers)
        whole = sweep or after_event or last.problem is not None
        self._last = Surroundings(
            either(lambda: exists(self._paths.mdev_devices), last.has_mdev_bus),
            either(lambda: self._platform.read(last.platform), last.platform) if whole else last.platform,
            either(self._read_egm, last.egm),
            {**openers, **either(self._openers.sweep, {})} if sweep else openers,
            next(iter(problems), None),
        )
        self._full_reads += full
        return self._last

    def _read_egm(self) -> Mapping[str, frozenset[str]]:
        egm = self._paths.egm
        nodes = {node: Attributes(self._guard, f"{egm}/{node}") for node in sysfs.names(egm)}
        return {node: frozenset(files.text_if_present("gpu_devices").lower().split()) for node, files in nodes.items()}

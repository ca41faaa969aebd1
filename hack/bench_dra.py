"""The benchmark's figures for DRA, against a fake API server on loopback."""

import time
from statistics import median

from tests.fake_dra import FakeDra
from tests.rig import eventually

_CLAIMS, _FAULTS = 50, 15


def prepare(dra: FakeDra) -> float:
    """With the fetch of the claim, and its files and the state synced to disk."""
    times, names = [], sorted(dra.names().values())
    for number in range(_CLAIMS):
        claim = dra.allocate(f"vm-{number}", gpu=names[number % len(names)])
        started = time.perf_counter()
        assert not dra.prepare(claim).error
        times.append((time.perf_counter() - started) * 1000)
        dra.unprepare(claim)
    return median(times)


def removal_to_slice(dra: FakeDra, node, gpus: list[str]) -> float:
    times = []
    for number in range(_FAULTS):
        gpu, writes = gpus[number % len(gpus)], len(dra.slice_writes)
        started = time.perf_counter()
        node.remove(gpu)
        eventually(lambda writes=writes: len(dra.slice_writes) > writes)
        times.append((dra.slice_writes[writes][1] - started) * 1000)
        assert gpu not in dra.names()
        node.rescan()
        eventually(lambda gpu=gpu: gpu in dra.names(), every=0.2)
        time.sleep(0.7)
    return median(times)

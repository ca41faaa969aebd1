"""Chooses among the vGPUs or VFs of several physical GPUs."""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence

from deviceplugin.model import Device


def choose(
    free: Sequence[Device], taken: Sequence[Device], size: int, in_use: Mapping[str, int], spread: bool
) -> list[Device]:
    """`size` more from `free`, to join `taken`. `in_use` counts each physical GPU's busy vGPUs."""
    if size >= len(free):
        return list(free)
    by_gpu: dict[str, list[Device]] = {}
    for device in free:
        by_gpu.setdefault(device.gpu, []).append(device)
    load = Counter(in_use) + Counter(device.gpu for device in taken)
    pools = _on_one_numa_node(by_gpu, taken, size, load, spread)
    return _spread(pools, size, load) if spread else _pack(pools, size, load)


def _on_one_numa_node(
    by_gpu: dict[str, list[Device]], taken: Sequence[Device], size: int, load: Counter[str], spread: bool
) -> dict[str, list[Device]]:
    """Narrows the choice to the node of the best GPU, among the nodes that can serve the whole request."""
    room: Counter[int | None] = Counter()
    for devices in by_gpu.values():
        room[devices[0].numa] += len(devices)
    roomy = {node for node, count in room.items() if count >= size}
    nodes = roomy & {device.numa for device in taken} or roomy
    if not nodes:
        return by_gpu
    eligible = {gpu: devices for gpu, devices in by_gpu.items() if devices[0].numa in nodes}
    best = min(eligible, key=lambda gpu: (load[gpu], gpu)) if spread else _fullest(eligible, size, load)
    return {gpu: devices for gpu, devices in eligible.items() if devices[0].numa == eligible[best][0].numa}


def _fullest(pools: dict[str, list[Device]], size: int, load: Counter[str]) -> str:
    """The busiest GPU that can take the whole request, or else the one that can take most of it."""
    return min(pools, key=lambda gpu: (-min(len(pools[gpu]), size), -load[gpu], len(pools[gpu]), gpu))


def _pack(pools: dict[str, list[Device]], size: int, load: Counter[str]) -> list[Device]:
    chosen: list[Device] = []
    for gpu in sorted(pools, key=lambda gpu: (-len(pools[gpu]), -load[gpu], gpu)):
        if len(pools[gpu]) >= size - len(chosen):
            break
        chosen += pools.pop(gpu)
    rest = size - len(chosen)
    return chosen + pools[_fullest(pools, rest, load)][:rest]


def _spread(pools: dict[str, list[Device]], size: int, load: Counter[str]) -> list[Device]:
    queue = sorted((load[gpu], gpu, 0) for gpu in pools)
    chosen = []
    for _ in range(size):
        busy, gpu, index = queue[0]
        chosen.append(pools[gpu][index])
        if index + 1 < len(pools[gpu]):
            heapq.heapreplace(queue, (busy + 1, gpu, index + 1))
        else:
            heapq.heappop(queue)
    return chosen

"""Chooses among the vGPUs or VFs of several physical GPUs."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain, islice

from deviceplugin.host.device import Device


def choose(
    free: Sequence[Device], taken: Sequence[Device], size: int, in_use: Mapping[str, int], spread: bool
) -> list[Device]:
    """`size` more from `free`, to join `taken`. `in_use` counts each physical GPU's busy vGPUs."""
    if size >= len(free):
        return list(free)
    by_gpu: defaultdict[str, list[Device]] = defaultdict(list)
    for device in free:
        by_gpu[device.gpu].append(device)
    load = Counter(in_use)
    load.update([device.gpu for device in taken])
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
    """Each device is filed under how busy its GPU would be by its turn."""
    by_load: defaultdict[int, list[Device]] = defaultdict(list)
    for gpu in sorted(pools):
        for busy, device in enumerate(pools[gpu][:size], load[gpu]):
            by_load[busy].append(device)
    return list(islice(chain.from_iterable(by_load[busy] for busy in sorted(by_load)), size))

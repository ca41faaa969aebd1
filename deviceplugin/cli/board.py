"""Draws an HGX board's NVLink partitions in 80 columns."""

from collections.abc import Iterator, Sequence

from deviceplugin.api.status import PartitionStatus
from deviceplugin.cli.output import wrapped

_WIDTH = 76
_FILL = {"active": "#", "inactive": " ", "dropped": "x"}


def draw(partitions: Sequence[PartitionStatus]) -> Iterator[str]:
    """The modules are ordered so that each partition is one box. One that cannot be is only listed, while in use."""
    largest_first = sorted(partitions, key=lambda own: (-len(own.modules), own.id))
    gpus = {module: gpu for own in partitions for module, gpu in zip(own.modules, own.gpus, strict=False)}
    order = sorted(gpus, key=lambda module: [module not in own.modules for own in largest_first])
    column = _WIDTH // max(len(order), 1)
    for heads in ([f"module {module}" for module in order], [(gpus[m] or "?").removeprefix("0000:") for m in order]):
        yield "  " + "".join(head[: column - 1].ljust(column) for head in heads).rstrip()
    for size in dict.fromkeys(len(own.modules) for own in largest_first):
        boxes = {min(map(order.index, own.modules)): own for own in largest_first if len(own.modules) == size}
        line = ""
        for start, own in sorted(boxes.items()):
            if set(order[start : start + size]) == set(own.modules) and len(line) <= start * column:
                line = line.ljust(start * column) + f"[{f' {own.id} '.ljust(size * column - 3, _FILL[own.state])}]"
        yield f"  {line}"
    for own in largest_first:
        if own.holders or own.state != "inactive":
            yield wrapped(", ".join((f"partition {own.id} is {own.state}", *own.holders)), "  ", "    ")

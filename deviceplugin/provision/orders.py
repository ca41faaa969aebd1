"""Puts together what the writer is told."""

from collections.abc import Sequence

from deviceplugin.cards.node import Node
from deviceplugin.config.settings import Settings
from deviceplugin.host.nvml.library import find_library
from deviceplugin.host.writer.steps import Order, Step


def order_for(settings: Settings, node: Node, card: str, steps: Sequence[Step], only_read: bool = False) -> Order:
    """To read with no steps is to survey."""
    paths, may_use_nvml = settings.paths, node.config.nvml != "off" and not node.state.nvml_paused
    library = find_library(paths.root, settings.driver_root) if may_use_nvml else None
    return Order(
        root=str(paths.root),
        dev=str(paths.dev),
        driver_root=str(settings.driver_root),
        card=card,
        steps=tuple(steps),
        library=str(library) if library else None,
        only_look=only_read,
        survey=only_read and not steps,
    )

"""The real scanner and engine in this process, with a clock that the test moves."""

import asyncio
from unittest import mock

from deviceplugin.api.saved import State
from deviceplugin.config.schema import Config
from deviceplugin.host import guard
from deviceplugin.host.scanner import Scanner
from deviceplugin.inventory.engine import Engine
from deviceplugin.kubelet.claims import Claims
from deviceplugin.sim.hardware import PRODUCTS


def patient_reads():
    """A read's deadline goes by the real clock, so a busy disk would pass for a card that hangs."""
    return mock.patch.object(guard, "READ_DEADLINE", 60)


class World:
    def __init__(self, node, config=None):
        self.now = 1000.0
        self.node = node
        self.scanner = Scanner(node.paths, self.clock)
        claims = Claims(node.root, set(), self.clock)
        self.engine = Engine(State(), "boot", PRODUCTS, claims, config or Config(), None, self.clock)

    def clock(self):
        return self.now

    def look(self):
        with patient_reads():
            self.engine.see(asyncio.run(self.scanner.scan()))
        self.engine.claims.refresh()
        return self.engine.evaluate()

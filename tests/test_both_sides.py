"""Whatever happens, no device or IOMMU group is given out twice, and each card ends up on the side that is asked."""

import contextlib
import itertools
import tempfile
from pathlib import Path

import grpc
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from deviceplugin.sim import faults, presets
from deviceplugin.sim.presets import card, vgpu_id
from tests.fake_dra import serving_dra
from tests.rig import GPU_A, GPU_B, HOST_A, L40S_4Q, T4, T4_1Q, Rig, eventually

pytestmark = pytest.mark.timeout(900)

TWIN, SRIOV_HOST, VF = "0000:19:00.0", "0000:d8:00.0", "0000:d8:00.4"
# Each device's card, resource and name in a slice.
DEVICES = {gpu: (gpu, T4, f"pci-{gpu[:4]}-{gpu[5:7]}-00-0") for gpu in (GPU_A, TWIN, GPU_B)}
DEVICES |= {uuid: (HOST_A, T4_1Q, f"mdev-{uuid}") for uuid in (vgpu_id(HOST_A, 0), vgpu_id(HOST_A, 1))}
DEVICES[VF] = SRIOV_HOST, L40S_4Q, "vf-0000-d8-00-4-1150"
CARDS = sorted({own for own, _, _ in DEVICES.values()})
MATES = {GPU_A: TWIN, TWIN: GPU_A}


def unit(address):
    return {address, MATES.get(address, address)}


class BothSides(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack = contextlib.ExitStack()
        self.rig = Rig(Path(self.stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))))
        self.stack.callback(self.rig.close)
        self.selected, self.faulty, self.numbers = {GPU_B}, set(), itertools.count()
        self.held = {}  # by device: its claim, or None for the device plugin

    @initialize()
    def start(self):
        node = self.rig.node
        node.plug(card(GPU_A), card(TWIN, group_with=GPU_A), card(GPU_B))
        presets.t4_host(node, HOST_A, 2)
        presets.l40s_host(node, SRIOV_HOST, [1150, 0])
        self.rig.kubelet.start()
        self.dra = self.stack.enter_context(serving_dra(self.rig))
        self.rig.start(config=self.config(), dra=self.dra)

    def teardown(self):
        with self.stack:
            if self.rig.daemons:
                self.settle()

    def config(self):
        # The last matches nothing, and keeps the driver running.
        selectors = [{"address": address} for address in (*self.selected, "ff:00")]
        return f"dra: {selectors}\ntimings: {{forgetAfter: 0, holdDown: 0, kubeletWarmUp: 0}}"

    def sides_in_use(self, address):
        return {claim is not None for device, claim in self.held.items() if DEVICES[device][0] in unit(address)}

    def free_devices(self):
        """Over the device plugin, and over DRA."""
        kubelet = self.rig.kubelet
        listed = {device for resource in list(kubelet.plugins) for device in kubelet.healthy(resource)}
        return listed - self.held.keys(), self.dra.names().keys() - self.held.keys()

    @rule()
    def settle(self):
        expected = set(), set()
        for device, (address, _, _) in DEVICES.items():
            over_dra = bool(unit(address) & self.selected)
            is_blocked = unit(device) & self.held.keys() or self.sides_in_use(address) - {over_dra}
            if not (is_blocked or address in self.faulty):
                expected[over_dra].add(device)
        eventually(self.free_devices, expected)

    @rule(address=st.sampled_from(CARDS))
    def select_or_deselect(self, address):
        self.selected ^= {address}
        self.rig.configure(self.config())

    @rule(device=st.sampled_from(sorted(DEVICES)), over_dra=st.booleans())
    def ask_for(self, device, over_dra):
        """Whatever is listed, as a scheduler with a stale view would. The kubelet knows only its own side's holders."""
        (address, resource, name), claim = DEVICES[device], None
        if over_dra:
            claim = self.dra.allocate(f"vm-{next(self.numbers)}", gpu=name)
            if self.dra.prepare(claim).error:
                return
        else:
            if self.held.get(device, "") is None:
                return
            try:
                self.rig.kubelet.admit(device, {resource: [device]})
            except (grpc.RpcError, KeyError, ValueError):
                return
        assert not unit(device) & self.held.keys() and self.sides_in_use(address) <= {over_dra}
        self.held[device] = claim

    @rule(data=st.data())
    def take_a_free_one(self, data):
        self.settle()
        if free := [(device, bool(side)) for side, own in enumerate(self.free_devices()) for device in sorted(own)]:
            device, over_dra = data.draw(st.sampled_from(free))
            self.ask_for(device, over_dra)
            assert device in self.held

    @precondition(lambda self: self.held)
    @rule(data=st.data())
    def stop_vm(self, data):
        device = data.draw(st.sampled_from(sorted(self.held)))
        claim = self.held.pop(device)
        self.dra.unprepare(claim) if claim else self.rig.kubelet.finish(device)

    @rule(address=st.sampled_from([HOST_A, SRIOV_HOST]))
    def fail_or_clear(self, address):
        if address in self.faulty:
            eventually(lambda: "xid-fatal" in self.rig.ask("clear", address).message)
        else:
            faults.raise_xid(self.rig.node, address, 119)
        self.faulty ^= {address}

    @rule()
    def restart_kubelet(self):
        self.rig.kubelet.restart()
        for name in list(self.dra.slices):
            with contextlib.suppress(KeyError):
                self.dra.store(name, None)
        self.dra.register()

    @rule(gently=st.booleans())
    def restart_daemon(self, gently):
        self.rig.daemon.stop() if gently else self.rig.daemon.kill()
        self.rig.start(dra=self.dra)

    @invariant()
    def every_holder_is_known(self):
        if self.rig.daemons:
            eventually(lambda: self.held.keys() <= {one.id for one in self.rig.status().devices if one.holder})


BothSides.TestCase.settings = settings(max_examples=8, stateful_step_count=30, phases=[Phase.generate])
TestBothSides = pytest.mark.slow(BothSides.TestCase)

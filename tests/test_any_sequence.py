"""Whatever happens to the node, the kubelet and the daemon, the kubelet's view ends up as a model says."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from deviceplugin.sim import faults, presets
from deviceplugin.sim.presets import card, vgpu_id
from tests.rig import GPU_A, GPU_B, HOST_A, HOST_B, L40S_4Q, T4, T4_1Q, Rig, eventually

pytestmark = pytest.mark.timeout(900)

TWIN = "0000:19:00.0"  # in GPU_A's IOMMU group
SRIOV_HOST = "0000:d8:00.0"
GPUS, HOSTS = (GPU_A, TWIN, GPU_B), (HOST_A, HOST_B, SRIOV_HOST)
MDEVS = {vgpu_id(host, index): host for host in HOSTS[:2] for index in range(2)}
VFS = dict.fromkeys(("0000:d8:00.4", "0000:d8:00.5"), SRIOV_HOST)
VGPUS = MDEVS | VFS
ALIASES = {T4: "nvidia.com/gpu", T4_1Q: "nvidia.com/slice", L40S_4Q: "nvidia.com/vf"}
TIMINGS = "timings: {forgetAfter: 0, holdDown: 0, kubeletWarmUp: 0}\n"


class Model:
    """What the kubelet should be told, worked out with none of the daemon's code."""

    def __init__(self):
        self.present, self.unbound, self.faulty, self.cordoned = {*GPUS, *VGPUS}, set(), set(), set()
        self.held, self.aliased = {}, False

    def view(self):
        view = {}
        for device in (*GPUS, *VGPUS):
            there, gpu = device in self.present - self.unbound, VGPUS.get(device, device)
            name = T4_1Q if device in MDEVS else L40S_4Q if device in VFS else T4
            mate = {GPU_A: TWIN, TWIN: GPU_A}.get(device)
            withdrawn = {device, gpu} & self.cordoned or (mate in self.held and mate in self.present - self.unbound)
            working = there and gpu not in self.faulty
            if device in self.held:
                view[self.held[device], device] = working
            elif there:
                view[ALIASES[name] if self.aliased else name, device] = working and not withdrawn
        return view


class Story(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.scratch = tempfile.TemporaryDirectory(dir="/tmp")
        self.rig, self.model = Rig(Path(self.scratch.name)), Model()
        self.node, self.kubelet = self.rig.node, self.rig.kubelet

    @initialize()
    def start(self):
        self.node.plug(card(GPU_A), card(TWIN, group_with=GPU_A), card(GPU_B))
        for host in HOSTS[:2]:
            presets.t4_host(self.node, host, 2)
        presets.l40s_host(self.node, SRIOV_HOST, [1150, 1150, 0])
        self.kubelet.start()
        self.rig.start(config=TIMINGS)

    def teardown(self):
        try:
            if self.rig.daemons:
                self.settle()
        finally:
            self.rig.close()
            self.scratch.cleanup()

    def view(self):
        plugins = [(name, plugin) for name, plugin in list(self.kubelet.plugins.items()) if plugin.connected]
        return {(name, key): one.health == "Healthy" for name, plugin in plugins for key, one in plugin.devices.items()}

    @rule()
    def settle(self):
        self.rig.daemon.more_checks(1)
        eventually(self.view, self.model.view())

    @invariant()
    def no_id_is_healthy_under_two_names(self):
        healthy = [device for (_, device), is_healthy in self.view().items() if is_healthy]
        assert len(healthy) == len(set(healthy))

    @rule(device=st.sampled_from([*GPUS, *VGPUS]))
    def remove_or_return(self, device):
        if device in VFS:
            self.node.set_vgpu_type(device, 0 if device in self.model.present else 1150)
            self.model.present ^= {device}
        elif device in self.model.present:
            (self.node.remove_mdev if device in VGPUS else self.node.remove)(device)
            self.model.present.remove(device)
            self.model.unbound.discard(device)
            self.model.faulty.discard(device)
        elif device in VGPUS:
            self.node.create_mdev(VGPUS[device], "GRID T4-1Q", device)
            self.model.present.add(device)
        else:
            self.node.rescan()
            self.model.present.update(GPUS)

    @rule(gpu=st.sampled_from(GPUS))
    def unbind_or_bind(self, gpu):
        if gpu in self.model.present:
            self.node.bind(gpu, "vfio-pci") if gpu in self.model.unbound else self.node.unbind(gpu)
            self.model.unbound ^= {gpu}

    @rule(gpu=st.sampled_from(GPUS + HOSTS))
    def fail(self, gpu):
        if gpu in HOSTS:
            faults.raise_xid(self.node, gpu, 119)
            self.model.faulty.add(gpu)
        elif gpu in self.model.present:
            faults.log_fault(self.node, "reset-failed", gpu)
            self.model.faulty.add(gpu)

    @precondition(lambda self: self.model.faulty)
    @rule(data=st.data())
    def clear(self, data):
        gpu = data.draw(st.sampled_from(sorted(self.model.faulty)))
        self.settle()
        assert self.rig.ask("clear", gpu).ok
        self.model.faulty.remove(gpu)

    @rule(gpu=st.sampled_from(GPUS + HOSTS))
    def cordon_or_uncordon(self, gpu):
        assert self.rig.ask("uncordon" if gpu in self.model.cordoned else "cordon", gpu, "test").ok
        self.model.cordoned ^= {gpu}

    @rule(good=st.booleans())
    def reconfigure(self, good):
        self.model.aliased ^= good
        self.rig.configure(TIMINGS + (f"aliases: {ALIASES}" if self.model.aliased else "") if good else "alias: {}")
        # A file that is replaced before it was read never becomes the last good one.
        text = self.rig.config_file.read_text().encode("unicode_escape").decode()
        eventually(lambda: not good or f'"{text}"' in (self.rig.state_dir / "state.json").read_text())

    @rule()
    def restart_kubelet(self):
        self.kubelet.restart()

    @rule(gently=st.booleans())
    def restart_daemon(self, gently):
        self.rig.daemon.stop() if gently else self.rig.daemon.kill()
        self.rig.start()

    @rule(data=st.data())
    def start_vm(self, data):
        self.settle()
        free = sorted(slot for slot, healthy in self.model.view().items() if healthy and slot[1] not in self.model.held)
        if free:
            name, device = data.draw(st.sampled_from(free))
            (granted,) = self.kubelet.admit(f"vm-{device}", {name: [device]})
            self.model.held[device] = name
            assert list(granted.response.envs.values()) == [device]
            nodes = [node.host_path for node in granted.response.devices]
            assert nodes == ["/dev/vfio/vfio", f"/dev/vfio/{self.node.group(device)}"]

    @precondition(lambda self: self.model.held)
    @rule(data=st.data())
    def stop_vm(self, data):
        device = data.draw(st.sampled_from(sorted(self.model.held)))
        self.kubelet.finish(f"vm-{device}")
        del self.model.held[device]
        eventually(lambda: not any(one.holder for one in self.rig.status().devices if one.id == device))


# No shrinking: each try starts processes.
Story.TestCase.settings = settings(max_examples=15, stateful_step_count=30, phases=[Phase.generate])
TestAnySequence = Story.TestCase

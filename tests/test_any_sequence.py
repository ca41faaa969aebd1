"""Whatever happens to the node, the kubelet and the daemon, the kubelet's view ends up as a model says."""

import contextlib
import functools
import tempfile
import zlib
from pathlib import Path

import grpc
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from deviceplugin.sim import faults, presets
from deviceplugin.sim.presets import card, vgpu_id
from deviceplugin.sim.writes import acting
from tests.rig import GPU_A, GPU_B, HOST_A, HOST_B, L40S_4Q, T4, T4_1Q, Rig, eventually

pytestmark = pytest.mark.timeout(900)

TWIN = "0000:19:00.0"  # in GPU_A's IOMMU group
SRIOV_HOST = "0000:d8:00.0"
GPUS, HOSTS = (GPU_A, TWIN, GPU_B), (HOST_A, HOST_B, SRIOV_HOST)
MDEVS = {vgpu_id(host, index): host for host in HOSTS[:2] for index in range(2)}
VFS = dict.fromkeys(("0000:d8:00.4", "0000:d8:00.5"), SRIOV_HOST)
VGPUS = MDEVS | VFS
# The cards that are provisioned, each with rules to choose from. The last cannot be met.
RULED = {
    "0000:60:00.0": ("use: passthrough", "use: host", "vgpus: {A10-4Q: 2}", "vgpus: {A10-4Q: 3}", "vgpus: {A10-4Q: 7}"),
    "0000:61:00.0": ("use: passthrough", "use: host", "vgpus: {1153: 1}", "vgpus: {1153: 2}", "vgpus: {A10-5Q: 1}"),
}
ALIASES = {T4: "nvidia.com/gpu", T4_1Q: "nvidia.com/slice", L40S_4Q: "nvidia.com/vf"}
TIMINGS = "timings: {forgetAfter: 0, holdDown: 0, kubeletWarmUp: 0, repairBackoff: 100ms}\n"


class Model:
    """What the kubelet should be told, worked out with none of the daemon's code."""

    def __init__(self):
        self.present, self.unbound, self.faulty, self.cordoned = {*GPUS, *VGPUS}, set(), set(), set()
        self.held, self.aliased = {}, False
        self.rules, self.on_ruled = {}, {}  # by card, its rule; by device, the card and whether a pod still has it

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


def with_the_node_still(change):
    @functools.wraps(change)
    def locked(self, **arguments):
        with self.still:
            change(self, **arguments)

    return locked


class Story(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.scratch = tempfile.TemporaryDirectory(dir="/tmp")
        self.rig, self.model = Rig(Path(self.scratch.name)), Model()
        self.node, self.kubelet = self.rig.node, self.rig.kubelet
        self.harm, self.kernel = [], contextlib.ExitStack()

    def on_write(self, address, kind):
        if address not in RULED or any(address == card for card, _ in list(self.model.on_ruled.values())):
            self.harm.append((address, kind))

    @initialize()
    def start(self):
        self.node.plug(card(GPU_A), card(TWIN, group_with=GPU_A), card(GPU_B))
        for host in HOSTS[:2]:
            presets.t4_host(self.node, host, 2)
        presets.l40s_host(self.node, SRIOV_HOST, [1150, 1150, 0])
        mdev_host, vf_host = RULED
        self.node.plug(card(mdev_host, "2236", driver=None, mdev_types={"nvidia-1": "A10-4Q"}))
        presets.bare_sriov(self.node, card(vf_host, "26b9"), 3, vgpu_types=presets.L40S_TYPES)
        self.still = self.kernel.enter_context(acting(self.node, self.on_write))
        self.kubelet.start()
        self.rig.start(config=TIMINGS)

    def teardown(self):
        try:
            if self.rig.daemons:
                self.settle()
                self.ends_as_declared_or_says_why()
        finally:
            self.kernel.close()
            self.rig.close()
            self.scratch.cleanup()

    def view(self):
        plugins = [(name, plugin) for name, plugin in list(self.kubelet.plugins.items()) if plugin.connected]
        view = {(name, key): one.health == "Healthy" for name, plugin in plugins for key, one in plugin.devices.items()}
        return {slot: healthy for slot, healthy in view.items() if slot[0] in (*ALIASES, *ALIASES.values())}

    @rule()
    def settle(self):
        self.rig.daemon.more_checks(1)
        eventually(self.view, self.model.view())

    @invariant()
    def no_id_is_healthy_under_two_names(self):
        healthy = [device for (_, device), is_healthy in self.view().items() if is_healthy]
        assert len(healthy) == len(set(healthy))

    @rule(device=st.sampled_from([*GPUS, *VGPUS]))
    @with_the_node_still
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
    @with_the_node_still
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
        self.write_config(good)

    def write_config(self, good=True):
        rules = ", ".join(f"{{match: {{address: '{key}'}}, {rule}}}" for key, rule in self.model.rules.items())
        text = f"{TIMINGS}aliases: {ALIASES if self.model.aliased else {}}\nprovision: on\ncards: [{rules}]"
        self.rig.configure(text if good else "alias: {}")
        # A file that is replaced before it was read never becomes the last good one.
        text = self.rig.config_file.read_text().encode("unicode_escape").decode()
        eventually(lambda: not good or f'"{text}"' in (self.rig.state_dir / "state.json").read_text())

    @rule(address=st.sampled_from(sorted(RULED)), choice=st.integers(0, 4), wait=st.booleans())
    def declare(self, address, choice, wait):
        self.model.rules[address] = RULED[address][choice]
        self.write_config()
        if wait:
            self.ends_as_declared_or_says_why()

    @rule(address=st.sampled_from(sorted(RULED)))
    def start_vm_on_a_ruled_card(self, address):
        """At any moment, so that it races with the withdrawal."""
        for resource in self.rig.status().resources:
            for one in resource.devices:
                if one.gpu == address and one.id not in self.model.on_ruled:
                    with contextlib.suppress(grpc.RpcError, KeyError, ValueError):
                        self.kubelet.admit(f"vm-{one.id}", {resource.name: [one.id]})
                        self.model.on_ruled[one.id] = address, True
                        with self.still:
                            faults.set_open(self.node, one.id, True, self.pid_of(one.id))
                        return

    @staticmethod
    def pid_of(device):
        return 1000 + zlib.crc32(device.encode()) % 10**6

    @precondition(lambda self: self.model.on_ruled)
    @rule(orphaned=st.booleans())
    def stop_vm_on_a_ruled_card(self, orphaned):
        device, (address, _) = next(iter(self.model.on_ruled.items()))
        self.kubelet.finish(f"vm-{device}")
        self.model.on_ruled[device] = address, False
        if not orphaned:
            with self.still:
                del self.model.on_ruled[device]
                faults.set_open(self.node, device, False, self.pid_of(device))

    @invariant()
    def no_write_reaches_a_held_card_or_one_with_no_rule(self):
        assert self.harm == []

    def set_up_of(self, address):
        with self.still:
            types = [(self.node.directory(vf) / "nvidia/current_vgpu_type") for vf in self.node.vfs(address)]
            count = len(self.node.mdevs(address)) + sum(file.read_text() == "1153\n" for file in types)
            return self.node.driver(address), count

    def ends_as_declared_or_says_why(self):
        for address, declared in self.model.rules.items():
            choice = RULED[address].index(declared)
            wanted = "vfio-pci" if choice == 0 else "nvidia", int(declared[-2]) if choice > 1 else 0
            is_held = any(address == card for card, _ in self.model.on_ruled.values())

            def is_right(address=address, choice=choice, wanted=wanted, is_held=is_held):
                said = next(one.provisioning for one in self.rig.status().cards if one.address == address)
                if said.stage == "as-declared":
                    return self.set_up_of(address) == wanted
                waits_for_it = said.stage == "waiting" and any(who in said.detail for who in ("pod", "process"))
                return (is_held and waits_for_it) or (choice == 4 and said.stage == "refused")

            eventually(is_right, timeout=120)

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
TestAnySequence = pytest.mark.slow(Story.TestCase)

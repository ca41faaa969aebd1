"""Measures a device plugin as a process, on a fake node. docs/performance.md has the method."""

import contextlib
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import click

from deviceplugin.host import pci_ids
from deviceplugin.kubelet.api import deviceplugin_pb2 as api
from deviceplugin.sim import presets
from deviceplugin.sim.hardware import Part
from deviceplugin.sim.kubelet import FakeKubelet
from deviceplugin.sim.node import FakeNode
from deviceplugin.sim.nvml import FakeNvml
from hack.process_tree import cpu_seconds, resident_mib
from tests.fake_api import FakeApi
from tests.rig import T4, T4_1Q, free_port

OURS = f"{shlex.quote(sys.executable)} -m deviceplugin run --root {{root}} --plugin-dir {{plugin_dir}}"
GPUS, OTHER_FUNCTIONS, VGPUS_PER_GPU = 8, 300, 32
STARTS, ALLOCATES, REMOVALS, PREFERENCES = 5, 500, 15, 21
_SETTLE = 3.0
_FILLER_VENDORS = 2400  # as large as the real pci.ids, 1.5 MB


def build_node(root: Path, vgpus: int, gpus: int) -> FakeNode:
    node = FakeNode.create(root)
    names = root / pci_ids.USUAL_PLACES[0]
    devices = "".join(f"\t{n:04x}  {'Some Device ' * 3}\n" for n in range(14))
    names.write_text(
        "".join(f"{0x2000 + n:04x}  Vendor\n{devices}" for n in range(_FILLER_VENDORS)) + names.read_text()
    )
    for n in range(OTHER_FUNCTIONS):
        node.plug(Part(f"0001:{n // 32:02x}:{n % 32:02x}.0", "2020", "088000", "8086", driver=None))
    for n in range(gpus):
        bridges = (f"0000:00:{1 + n // 4:02x}.0", f"0000:{1 + n // 4:02x}:{n % 4 // 2:02x}.0")
        node.plug(Part(f"0000:{0x10 + n:02x}:00.0", numa=2 * n // gpus, bridges=bridges))
    for n in range(-(-vgpus // VGPUS_PER_GPU)):
        count = min(VGPUS_PER_GPU, vgpus - n * VGPUS_PER_GPU)
        presets.t4_host(node, f"0000:{0x40 + n:02x}:00.0", count, numa=n % 2)
    return node


def milliseconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return (time.perf_counter() - started) * 1000


class Bench:
    def __init__(self, node: FakeNode, kubelet: FakeKubelet, command: str, counts: dict[str, int]) -> None:
        self.node, self.kubelet, self.counts = node, kubelet, counts
        self.command = shlex.split(command.format(root=node.root, plugin_dir=kubelet.plugin_dir))
        self.resource = T4_1Q if counts[T4_1Q] else T4

    def wait_until_whole(self) -> None:
        counts = self.counts.items()
        self.kubelet.wait_for(lambda: all(self.kubelet.counts(name)[1] == count for name, count in counts), 60)

    @contextlib.contextmanager
    def running(self) -> Iterator[tuple[int, float]]:
        """Gives the plugin's PID, and the time it took to send complete lists."""
        self.kubelet.restart()
        environment = os.environ | {"KUBECONFIG": str(self.node.root / "kubeconfig")}
        with (self.node.root / "log").open("wb") as log:
            started = time.perf_counter()
            process = subprocess.Popen(self.command, stdout=log, stderr=log, env=environment)
        try:
            self.wait_until_whole()
            yield process.pid, (max(plugin.listed_at for plugin in self.kubelet.plugins.values()) - started) * 1000
        finally:
            process.terminate()
            process.wait()

    def allocate(self) -> float:
        stub, ids = self.kubelet.plugins[self.resource].stub, sorted(self.kubelet.healthy(self.resource))
        containers = (api.ContainerAllocateRequest(devices_ids=[ids[n % len(ids)]]) for n in range(ALLOCATES))
        requests = [api.AllocateRequest(container_requests=[container]) for container in containers]
        return median(milliseconds(lambda request=request: stub.Allocate(request)) for request in requests)

    def prefer(self) -> float:
        """The median of the slowest size of request."""
        stub, ids = self.kubelet.plugins[self.resource].stub, sorted(self.kubelet.healthy(self.resource))
        if not stub.GetDevicePluginOptions(api.Empty()).get_preferred_allocation_available:
            return float("nan")
        medians = []
        for size in {1, 2, 4, len(ids) // 2, len(ids) - 1}:
            container = api.ContainerPreferredAllocationRequest(available_deviceIDs=ids, allocation_size=size)
            request = api.PreferredAllocationRequest(container_requests=[container])
            medians.append(
                median(milliseconds(lambda r=request: stub.GetPreferredAllocation(r)) for _ in range(PREFERENCES))
            )
        return max(medians)

    def removal(self) -> float:
        """From the first change to the tree, to the kubelet having the list."""
        node, delays, plugin = self.node, [], self.kubelet.plugins[self.resource]
        for device in sorted(plugin.healthy)[:REMOVALS]:
            parent, started = node.directory(device).parent.name, time.perf_counter()
            (node.remove if self.resource == T4 else node.remove_mdev)(device)
            try:
                self.kubelet.wait_for(lambda device=device: device not in plugin.healthy)
                delays.append((plugin.listed_at - started) * 1000)
                time.sleep(0.3)
                node.rescan() if self.resource == T4 else node.create_mdev(parent, "GRID T4-1Q", device)
                self.wait_until_whole()
            except TimeoutError:  # a plugin that never notices, or never recovers
                return median(delays or [float("inf")])
            time.sleep(0.7)
        return median(delays)

    def measure(self, idle: float) -> dict[str, float]:
        starts = []
        for _ in range(STARTS - 1):
            with self.running() as (_, start):
                starts.append(start)
        with self.running() as (pid, start):
            time.sleep(_SETTLE)
            memory, cpu, began = [], cpu_seconds(pid), time.monotonic()
            while time.monotonic() - began < idle:
                memory.append(resident_mib(pid))
                time.sleep(0.02)
            cpu = (cpu_seconds(pid) - cpu) / (time.monotonic() - began)
            return {
                "start to complete first lists, ms": median([*starts, start]),
                "resident memory, MiB": median(memory),
                "highest resident memory, MiB": max(memory),
                "idle CPU, % of one core": cpu * 100,
                "removal to updated list, ms": self.removal(),
                "GetPreferredAllocation, ms": self.prefer(),
                "Allocate, ms": self.allocate(),
            }


@click.command()
@click.option("--command", default=OURS, help="The plugin's command; {root} and {plugin_dir} are filled in.")
@click.option("--vgpus", multiple=True, type=int, default=(0, 256, 2560), show_default=True)
@click.option("--gpus", default=GPUS, show_default=True, help="Passthrough GPUs.")
@click.option("--idle", default=60.0, show_default=True, help="Seconds over which memory and CPU are measured.")
@click.option("--full", is_flag=True, help="With NVML polls and events, the Kubernetes client and HTTP in use.")
def main(command: str, vgpus: tuple[int, ...], gpus: int, idle: float, full: bool) -> None:
    columns = []
    for count in vgpus:
        # In memory where possible, as sysfs is.
        with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else "/tmp") as scratch:
            node, extra = build_node(Path(scratch), count, gpus), ""
            if full:
                FakeNvml(node).install()
                node.paths.kmsg.unlink()  # so that the event set is held open too
                extra = f" --kube-api --node-name bench --http-address 127.0.0.1:{free_port()}"
            with FakeKubelet(node.root / "kubelet") as kubelet, FakeApi(node.root / "kubeconfig"):
                columns.append(Bench(node, kubelet, command + extra, {T4: gpus, T4_1Q: count}).measure(idle))
    click.echo(f"| vGPUs on the node | {' | '.join(map(str, vgpus))} |\n|---|{'---|' * len(vgpus)}")
    for row in columns[0]:
        click.echo(f"| {row} | {' | '.join(f'{column[row]:.3g}' for column in columns)} |")


if __name__ == "__main__":
    main()

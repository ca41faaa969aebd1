"""NVML as NVIDIA's driver really has it: which GPUs it finds, and when it must be left alone."""

import pytest

from deviceplugin.sim import faults
from deviceplugin.sim.hardware import NVIDIA
from deviceplugin.sim.presets import vgpu_id
from tests.rig import HOST_A, HOST_B, T4_2Q, eventually
from tests.test_nvml import QUICK, more_polls, users

VGPU_A = vgpu_id(HOST_A, 0)
SRIOV_HOST = "0000:d8:00.0"
NOT_FOUND = 6


@pytest.mark.parametrize("no_attach_works", [0, 1])
def test_gpus_are_found_by_old_and_new_drivers(mixed, nvml, no_attach_works):
    nvml.set(None, "no-attach-works", no_attach_works)
    nvml.set(HOST_A, "remap-failed", 1)
    mixed.start()
    mixed.expect_reasons(VGPU_A, "remap-failed")


def test_a_handle_that_stays_not_found_counts_only_while_nvml_finds_another(mixed, nvml):
    for gpu in (HOST_A, HOST_B, SRIOV_HOST):
        nvml.set(gpu, "handle", NOT_FOUND)
    mixed.start(config=QUICK)
    more_polls(nvml)
    assert mixed.source("nvml").state == "reduced" and "answers for no GPU" in mixed.source("nvml").detail
    assert not any(device.findings for device in mixed.status().devices)
    nvml.set(HOST_B, "handle", 0)
    mixed.expect_reasons(VGPU_A, "no-handle")
    mixed.expect(T4_2Q, 4, 2)
    assert mixed.source("nvml").state == "working"


def test_a_gpu_that_failed_to_initialise_is_out_until_nvml_hears_from_it(mixed, nvml):
    nvml.set(None, "init", 9)
    mixed.start(config=QUICK)
    faults.log_fault(mixed.node, "init-failed", HOST_A)
    mixed.expect_reasons(VGPU_A, "init-failed")
    mixed.expect(T4_2Q, 4, 2)
    nvml.set(None, "init", 0)
    mixed.expect(T4_2Q, 4, 4)


def test_nvml_stays_closed_while_sriov_manage_rebinds_each_gpu(mixed, nvml):
    mixed.node.paths.kmsg.unlink()
    daemon = mixed.start(config="timings: {nvmlPoll: 200ms, driverQuiet: 1h}")
    eventually(lambda: mixed.source("nvml-events").state, "working")
    mixed.node.unbind(HOST_A)
    eventually(lambda: "left alone" in mixed.source("nvml").detail and not users(nvml))
    opened = nvml.users()
    for gpu in (HOST_A, HOST_B, SRIOV_HOST):
        mixed.node.unbind(gpu)
        daemon.more_checks(1)
        mixed.node.bind(gpu, NVIDIA)
        daemon.more_checks(3)
    assert nvml.users() == opened
    mixed.configure("timings: {driverQuiet: 500ms}")
    eventually(lambda: mixed.source("nvml").state, "working")


def test_beside_the_operator_nvml_waits_for_its_vgpu_manager(mixed, nvml):
    validations = mixed.node.root / "run/nvidia/validations"
    validations.mkdir()
    mixed.start(config=QUICK).more_checks(6)
    assert "vgpu-manager-ready" in mixed.source("nvml").detail and mixed.kubelet.counts(T4_2Q) == (4, 4)
    mixed.daemon.stop()
    assert "vgpu-manager-ready" in mixed.cli("doctor").stdout
    assert nvml.users() == []
    mixed.start()
    (validations / "vgpu-manager-ready").touch()
    eventually(lambda: mixed.source("nvml").state, "working")

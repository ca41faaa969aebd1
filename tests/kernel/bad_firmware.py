"""Tests for the boot with hack/lab/kernel/bad_firmware.py's table."""

from pathlib import Path

from tests.kernel import guest
from tests.kernel.guest import ALONE, VFS, WITH_AUDIO
from tests.kernel.lab import L40S_4Q_ID, MDEV, PERIODIC, assert_starts, switch_to, why_it_fails


def test_no_interrupt_remapping_and_a_demand_for_a_direct_mapping(running):
    guest.create_mdev(MDEV)
    guest.set_vgpu_type(VFS[0], L40S_4Q_ID)
    switch_to(running, PERIODIC)
    for device in (ALONE, VFS[0]):
        running.expect_reasons(device, "no-interrupt-remapping")
        assert "not permitted" in why_it_fails(device)
    assert_starts(running, MDEV)

    Path("/sys/module/vfio_iommu_type1/parameters/allow_unsafe_interrupts").write_text("Y")
    for device in (ALONE, VFS[0]):
        assert_starts(running, device)
    running.expect_reasons(WITH_AUDIO, "direct-mapping")
    assert "not permitted" in why_it_fails(WITH_AUDIO)

"""A release's own tests are a program written against it."""

import os
import shutil
import subprocess
import sys

import pytest

# These compare the release's files with what its own code generates, or expect what has since been corrected.
OUTDATED = (
    "tests/test_packaging.py",
    "tests/test_reporting.py::test_alerts_dashboard_and_docs_use_real_metrics_and_labels",
    "tests/test_reporting.py::test_metrics_follow_a_device_and_go_with_it",  # a missing card now stays in the metrics
    # doctor no longer offers to take a card from NVIDIA's driver, where containers may be using it.
    "tests/test_doctor.py::test_each_finding_has_its_evidence_and_a_command[host-driver1]",
)


@pytest.mark.timeout(1500)
def test_they_pass_against_this_checkout(released, current, tmp_path):
    tree = shutil.copytree(released.tree, tmp_path / "tree", ignore=shutil.ignore_patterns("deviceplugin"))
    (tree / "deviceplugin").symlink_to(current.tree / "deviceplugin")
    command = [sys.executable, "-m", "pytest", "-q", "-n3", *(f"--deselect={test}" for test in OUTDATED)]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    assert subprocess.run(command, cwd=tree, env=environment, check=False).returncode == 0

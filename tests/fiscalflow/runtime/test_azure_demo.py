"""Runs the Azure demo as a process."""

import os
import subprocess
import sys

import pytest

COMMAND = [sys.executable, "-m", "fiscalflow.sandbox.demo.azure"]


@pytest.mark.slow
def test_the_demo_runs_every_function_whatever_the_users_own_settings(azure_emulators, tmp_path):
    (tmp_path / "user.toml").write_text("max_attempts = 0")
    user_settings = {"FISCALFLOW_SETTINGS": str(tmp_path / "user.toml"), "FISCALFLOW_LEASE_SECONDS": "none"}
    process = subprocess.run(
        COMMAND, cwd=tmp_path, env=os.environ | user_settings, capture_output=True, text=True
    )

    assert (process.returncode, process.stderr) == (0, "")
    assert "Every function ran, and each invoice was booked exactly once." in process.stdout


def test_the_demo_reports_that_node_is_missing(tmp_path):
    process = subprocess.run(
        COMMAND, env=os.environ | {"PATH": str(tmp_path)}, capture_output=True, text=True
    )

    assert process.returncode == 1
    assert process.stderr.startswith("Error: Azure's emulators need Node.js")

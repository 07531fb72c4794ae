"""Fixtures that run the command line in the test process."""

import logging
import os

import pytest
from typer.testing import CliRunner

from fiscalflow.cli import app
from tests.support.processes import start_process


@pytest.fixture(scope="module")
def simulator():
    with start_process("simulate", "--port", 0) as process:
        yield process.url


@pytest.fixture
def cli(simulator, tmp_path, monkeypatch):
    """Yield a function that runs a command in an empty directory, in this process for speed."""
    for name in [name for name in os.environ if name.startswith("FISCALFLOW_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("FISCALFLOW_SIMULATOR", simulator)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.root, "handlers", list(logging.root.handlers))
    level = logging.root.level

    def run_cli(*arguments, input=None, exits=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), input, catch_exceptions=False)
        assert result.exit_code == exits, result.output
        return result

    yield run_cli
    logging.root.setLevel(level)

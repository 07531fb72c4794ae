"""Tests `--version`, and which modules each command imports."""

import os
import pkgutil
import subprocess
import sys
import tomllib

import pytest
import typer
from typer.testing import CliRunner

from fiscalflow import cli
from fiscalflow.cli import edge
from tests.support.paths import PROJECT_ROOT

DISABLE_LAZY_IMPORTS = """
import sys
if sys.version_info >= (3, 15):
    sys.set_lazy_imports_filter(lambda *_: False)
"""
PRINT_EVERY_HELP = """
from typer.main import get_command
from fiscalflow.cli import app

def print_help(command, *path):
    app([*path, "--help"], standalone_mode=False)
    for name, subcommand in getattr(command, "commands", {}).items():
        print_help(subcommand, *path, name)

print_help(get_command(app))
"""


def list_imported_modules(script):
    script += "\nimport sys; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1].split())


def test_version_prints_the_project_version():
    expected = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text())["project"]["version"]
    result = CliRunner().invoke(cli.app, ["--version"])

    assert (result.exit_code, result.output) == (0, f"fiscalflow {expected}\n")


@pytest.mark.parametrize("package", [cli, edge])
def test_every_declared_command_is_reachable(package):
    parent = typer.Typer()
    for module_info in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        if app := getattr(pkgutil.resolve_name(module_info.name), "app", None):
            parent.add_typer(app)

    assert set(typer.main.get_group(package.app).commands) == set(typer.main.get_group(parent).commands)


@pytest.mark.skipif(sys.version_info < (3, 15), reason="Python 3.14 has no lazy imports")
def test_help_imports_no_heavy_dependency():
    heavy_modules = {"asyncio", "pydantic", "cryptography", "aiohttp", "fastapi", "rich", "msgspec"}
    script = "from fiscalflow.cli import app; app(['--help'], standalone_mode=False)"
    assert not list_imported_modules(script) & heavy_modules

    # Typer itself imports pydantic before it runs a subcommand.
    modules = list_imported_modules(PRINT_EVERY_HELP)
    assert "fiscalflow.cli.edge.sales" in modules
    assert not modules & heavy_modules - {"pydantic"}


def test_no_command_module_needs_the_azure_sdks_without_lazy_imports():
    modules = list_imported_modules(DISABLE_LAZY_IMPORTS + PRINT_EVERY_HELP)

    assert "fiscalflow.cli.common.store_factory" in modules
    assert "azure" not in modules


def test_edge_run_imports_no_cloud_command_without_lazy_imports():
    script = "from fiscalflow.cli import app; app(['edge', 'run', '--help'], standalone_mode=False)"
    modules = list_imported_modules(DISABLE_LAZY_IMPORTS + script)

    assert "edge_agent.agent" in modules
    assert not modules & {"fiscalflow.cli.common.store_factory", "fiscalflow.runtime.host", "web.app"}


def test_a_closed_output_pipe_prints_no_error(tmp_path):
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sys.executable, "-m", "fiscalflow", "tenant", "create", "Acme", "--data", tmp_path]
    result = subprocess.run(command, stdout=write_end, stderr=subprocess.PIPE, text=True, check=False)
    os.close(write_end)

    assert "Broken pipe" not in result.stderr

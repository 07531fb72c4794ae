"""Calls the Azure CLI, and deploys this directory's templates with it."""

import json
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

INFRA_DIRECTORY = Path(__file__).resolve().parent
KEY_VAULT_API_VERSION = "2026-02-01"

DEPLOYMENT_COMMAND = ("deployment", "group", "create")
WHAT_IF_COMMAND = ("deployment", "group", "what-if")
# A stack also deletes what its template no longer declares.
STACK_COMMAND = (
    "stack",
    "group",
    "create",
    "--action-on-unmanage=deleteResources",
    "--deny-settings-mode=none",
    "--yes",
)


class DeploymentError(Exception):
    pass


def capture_az_output(*arguments: str) -> str:
    program = shutil.which("az")
    if program is None:
        raise DeploymentError("The Azure CLI was not found. Install it, and run `az login`.")
    command = [program, *arguments, "--output", "json", "--only-show-errors"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if process.returncode:
        raise DeploymentError(f"az {' '.join(arguments[:3])}: {process.stderr.strip()}")
    return process.stdout


def run_az(*arguments: str) -> Any:
    return json.loads(capture_az_output(*arguments) or "null")


def iter_vault_resources(path: str) -> Iterator[Any]:
    """Yield the items of a Key Vault listing. An older CLI's own commands use a retired API version."""
    url = f"{path}?api-version={KEY_VAULT_API_VERSION}"
    while url:
        page = run_az("rest", "--method", "get", "--url", url)
        yield from page["value"]
        url = page.get("nextLink")


def run_template(group: str, template: str, values: dict[str, Any], command: tuple[str, ...]) -> str:
    """Return the output of `command` for `template`. `values` may be secret, so they go in a private file."""
    with TemporaryDirectory() as directory:
        file = Path(directory, "parameters.json")
        file.write_text(
            json.dumps({"parameters": {name: {"value": value} for name, value in values.items()}})
        )
        return capture_az_output(
            *(*command, "--resource-group", group, "--name", f"fiscalflow-{template}"),
            *("--template-file", str(INFRA_DIRECTORY / f"{template}.bicep"), "--parameters", str(file)),
        )


def deploy_template(
    group: str, template: str, values: dict[str, Any], command: tuple[str, ...] = DEPLOYMENT_COMMAND
) -> dict[str, Any]:
    """Deploy `template` and return its outputs."""
    deployment = json.loads(run_template(group, template, values, command))
    return unwrap_values(deployment.get("properties", {}).get("outputs"))


def unwrap_values(fields: dict[str, Any] | None) -> dict[str, Any]:
    return {name: field["value"] for name, field in (fields or {}).items()}

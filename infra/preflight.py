"""Reads the subscription and checks a deployment's parameters, before anything is created."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from azure_cli import DeploymentError, iter_vault_resources, run_az, unwrap_values

DEFAULT_PYTHON_VERSION = "3.14"
"""Equals the default of `pythonVersion` in main.bicep."""

FORMAT_VERSION = 2
"""Equals `adapters.azure.layout.FORMAT_VERSION`, which needs the app's dependencies to import."""

MIN_COSMOS_THROUGHPUT = 1000
COSMOS_DATABASE = "fiscalflow"


@dataclass(frozen=True)
class DeploymentPlan:
    group: str
    location: str
    parameters: dict[str, Any]
    """For main.bicep."""
    vault_name: str | None
    """None if the resource group has no vault yet."""
    has_deleted_vault: bool
    is_format_upgrade: bool
    """True if the deployed code may write another stored format, so it must not run beside the new code."""

    def get_main_parameters(self, vault_name: str) -> dict[str, Any]:
        upgrade_parameters = {"isFormatUpgrade": True} if self.is_format_upgrade else {}
        return self.parameters | upgrade_parameters | {"vaultName": vault_name}


def build_plan(group: str, location: str, parameters_file: Path | None) -> DeploymentPlan:
    file_parameters = _read_parameters(parameters_file) if parameters_file else None
    location = _normalize_location(location)
    deployments, cosmos_accounts = {}, []
    if run_az("group", "exists", "--name", group):
        listed = run_az("deployment", "group", "list", "--resource-group", group)
        deployments = {deployment["name"]: deployment["properties"] for deployment in listed}
        cosmos_accounts = run_az("cosmosdb", "list", "--resource-group", group)
    # Without a file, an upgrade keeps the settings, operators and alert emails.
    last_parameters = unwrap_values(deployments.get("fiscalflow-main", {}).get("parameters"))
    parameters = last_parameters if file_parameters is None else file_parameters
    parameters.pop("isFormatUpgrade", None)
    # A file from before the restore must not switch the app back to the abandoned account.
    if restored_name := parameters.get("restoredCosmosName") or last_parameters.get("restoredCosmosName"):
        parameters["restoredCosmosName"] = restored_name
        cosmos_accounts = [account for account in cosmos_accounts if account["name"] == restored_name]
        if not cosmos_accounts:
            raise DeploymentError(f"restoredCosmosName is {restored_name}, but {group} has no such account.")

    _check_runtime(location, parameters.get("pythonVersion", DEFAULT_PYTHON_VERSION))
    _check_throughput(parameters.get("cosmosMaxThroughput", 0))
    for account in cosmos_accounts:
        if (
            account["name"].startswith(restored_name or "fiscalflow-")
            and account["provisioningState"] != "Failed"
        ):
            parameters = parameters | _get_fixed_cosmos_parameters(account, parameters)
            if parameters.get("cosmosMaxThroughput"):
                _check_autoscale(group, account["name"])
    vault_name = unwrap_values(deployments.get("fiscalflow-vault", {}).get("outputs")).get("name")
    # The subscriptions are deployed after the code, so their output has the format of the code that runs.
    code_outputs = unwrap_values(deployments.get("fiscalflow-subscriptions", {}).get("outputs"))
    is_format_upgrade = (
        "fiscalflow-main" in deployments and code_outputs.get("formatVersion") != FORMAT_VERSION
    )
    return DeploymentPlan(
        group, location, parameters, vault_name, _has_deleted_vault(group, location), is_format_upgrade
    )


def _read_parameters(file: Path) -> dict[str, Any]:
    try:
        return unwrap_values(json.loads(file.read_bytes())["parameters"])
    except (OSError, ValueError) as error:
        raise DeploymentError(f"--parameters names {file}, which cannot be read: {error}") from None
    except AttributeError, LookupError, TypeError:
        raise DeploymentError(
            f'{file} must have the form {{"parameters": {{"NAME": {{"value": ...}}}}}}.'
        ) from None


def _normalize_location(location: str) -> str:
    """Convert a display name such as "UAE North" to "uaenorth"."""
    return location.replace(" ", "").lower()


def _check_runtime(location: str, python_version: str) -> None:
    regions = run_az("functionapp", "list-flexconsumption-locations")
    locations = sorted(_normalize_location(region["name"]) for region in regions)
    if location not in locations:
        raise DeploymentError(f"--location {location} has no Flex Consumption. Use: {', '.join(locations)}.")
    runtimes = run_az(
        "functionapp", "list-flexconsumption-runtimes", "--location", location, "--runtime", "python"
    )
    if python_version not in (versions := [runtime["version"] for runtime in runtimes]):
        raise DeploymentError(
            f"Flex Consumption in {location} has no Python {python_version}, only: {', '.join(versions)}."
            " Use another --location, or set the parameter pythonVersion to 3.14 or newer."
        )
    if _parse_version(python_version) < _parse_version(DEFAULT_PYTHON_VERSION):
        raise DeploymentError(
            f"pythonVersion must be {DEFAULT_PYTHON_VERSION} or newer, not {python_version}."
        )


def _parse_version(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def _check_throughput(throughput: object) -> None:
    if not isinstance(throughput, int) or throughput < 0 or throughput % MIN_COSMOS_THROUGHPUT:
        raise DeploymentError(
            f"cosmosMaxThroughput must be 0 or a multiple of {MIN_COSMOS_THROUGHPUT}, not {throughput!r}."
        )


def _get_fixed_cosmos_parameters(account: dict[str, Any], parameters: dict[str, Any]) -> dict[str, Any]:
    """Return the parameters that are fixed for an existing `account`. Raise if `parameters` differ."""
    is_serverless = any(capability["name"] == "EnableServerless" for capability in account["capabilities"])
    if is_serverless and parameters.get("cosmosMaxThroughput"):
        raise DeploymentError(
            f"{account['name']} is serverless, so cosmosMaxThroughput must be 0. Change its capacity mode"
            " in the portal first."
        )
    if not is_serverless and not parameters.get("cosmosMaxThroughput"):
        raise DeploymentError(f"{account['name']} has provisioned throughput, so set cosmosMaxThroughput.")
    is_zone_redundant = bool(account["locations"][0]["isZoneRedundant"])
    if parameters.get("cosmosZoneRedundant", is_zone_redundant) != is_zone_redundant:
        raise DeploymentError(
            f"cosmosZoneRedundant must be {json.dumps(is_zone_redundant)}: it was fixed when"
            f" {account['name']} was created."
        )
    return {"cosmosZoneRedundant": is_zone_redundant}


def _check_autoscale(group: str, account_name: str) -> None:
    """Raise if a container has manual throughput, as after serverless. A template cannot migrate it."""
    flags = ("--resource-group", group, "--account-name", account_name)
    if COSMOS_DATABASE not in (
        item["name"] for item in run_az("cosmosdb", "sql", "database", "list", *flags)
    ):
        return
    command, migrations = ("cosmosdb", "sql", "container"), []
    for container in run_az(*command, "list", *flags, "--database-name", COSMOS_DATABASE):
        container_flags = (*flags, "--database-name", COSMOS_DATABASE, "--name", container["name"])
        if not run_az(*command, "throughput", "show", *container_flags)["resource"].get("autoscaleSettings"):
            migration = (
                *command,
                "throughput",
                "migrate",
                *container_flags,
                "--throughput-type",
                "autoscale",
            )
            migrations.append(f"  az {' '.join(migration)}")
    if migrations:
        raise DeploymentError("\n".join([f"{account_name} has manual throughput. First run:", *migrations]))


def _has_deleted_vault(group: str, location: str) -> bool:
    """Return whether the group's vault is soft-deleted. It then keeps its name, and must be recovered."""
    id_part = f"/resourcegroups/{group}/providers/microsoft.keyvault/vaults/ff-".lower()
    for vault in iter_vault_resources(
        "/subscriptions/{subscriptionId}/providers/Microsoft.KeyVault/deletedVaults"
    ):
        properties = vault["properties"]
        if id_part not in properties["vaultId"].lower():
            continue
        if _normalize_location(properties["location"]) != location:
            raise DeploymentError(
                f"The deleted vault {vault['name']} of the group {group} keeps its name until"
                f" {properties['scheduledPurgeDate'][:10]}. Use another --resource-group, or recover it"
                f" with --location {properties['location']}."
            )
        return True
    return False

"""Deploys fiscalflow to a resource group: the vault, the other resources, the code, subscriptions, roles.

It needs Python 3.14 or newer and the Azure CLI, signed in. It is safe to run again, also after a failure.
"""

import argparse
import base64
import re
import secrets
import sys
import time
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.error import HTTPError
from urllib.request import urlopen

from app_package import build_package
from azure_cli import (
    STACK_COMMAND,
    WHAT_IF_COMMAND,
    DeploymentError,
    deploy_template,
    iter_vault_resources,
    run_az,
    run_template,
)
from preflight import FORMAT_VERSION, DeploymentPlan, build_plan

MASTER_KEY_SECRET_NAME = "master-key"
LOCK_NAME = "fiscalflow-data"
MAX_ATTEMPTS = 20
MAX_UNEXPECTED_FAILURES = 2

TRANSIENT_UPLOAD_ERROR = re.compile(
    r"InaccessibleStorage|StorageAccessibleCheck|BlobUploadFailed|MSIToken|(?i:status\W*code\W*)(40[139]|50[234])\b"
)
"""Matches an upload that failed as a role or the site was not ready. A failed build would only fail again."""

TRANSIENT_LOCK_ERROR = re.compile("ScopeLocked")
ANY_ERROR = re.compile("")


def ensure_master_key(group: str, vault: dict[str, Any], *, add_key: bool) -> None:
    """Store a key if the vault has none or, if `add_key`, before its keys. A failed listing raises."""
    keys = [base64.urlsafe_b64encode(secrets.token_bytes(32)).decode()]
    secret_names = (secret["name"].lower() for secret in iter_vault_resources(f"{vault['id']}/secrets"))
    if MASTER_KEY_SECRET_NAME in secret_names:
        if not add_key:
            return
        try:
            secret = run_az(
                "keyvault", "secret", "show", "--vault-name", vault["name"], "--name", MASTER_KEY_SECRET_NAME
            )
        except DeploymentError as error:
            raise DeploymentError(f"--add-master-key needs your object ID in `operators`. {error}") from None
        keys.append(secret["value"])
    deploy_template(group, "master-key", {"vaultName": vault["name"], "masterKey": ",".join(keys)})


def upload_package(group: str, app_name: str) -> None:
    with TemporaryDirectory() as directory:
        build_package(archive := Path(directory, "app.zip"))
        run_az(
            *("functionapp", "deployment", "source", "config-zip", "--resource-group", group),
            *("--name", app_name, "--src", str(archive), "--build-remote", "true"),
        )


def check_app_ready(app_id: str, url: str) -> None:
    """Raise unless the app returns 401, which shows that its settings, stores and master key are valid."""
    try:
        with urlopen(f"{url}/api/v1/invoices", timeout=60) as response:
            failure = f"status {response.status}"
    except HTTPError as http_error:
        if http_error.code == 401:
            return
        failure = f"status {http_error.code} {http_error.read(1000).decode(errors='replace')}"
    except (OSError, HTTPException) as error:
        failure = str(error)
    # A Key Vault reference that failed before its role took effect would be cached for a day.
    refresh_url = f"{app_id}/config/configreferences/appsettings/refresh?api-version=2022-03-01"
    try:
        run_az("rest", "--method", "post", "--url", refresh_url)
    except DeploymentError as error:
        failure += f"\n  Its Key Vault reference could not be refreshed either: {error}"
    raise DeploymentError(f"The app is not ready: {failure}")


def retry_step(
    step: Callable[[], object], delay_seconds: float, transient_error: re.Pattern[str] = ANY_ERROR
) -> None:
    """Run `step` up to `MAX_ATTEMPTS` times: a new role can take ten minutes, and new code starts slowly."""
    unexpected_count = 0
    for attempt_number in range(1, MAX_ATTEMPTS + 1):
        try:
            step()
        except DeploymentError as error:
            unexpected_count += not transient_error.search(str(error))
            if attempt_number == MAX_ATTEMPTS or unexpected_count == MAX_UNEXPECTED_FAILURES:
                raise
            print(f"  {error}\n  Trying again in {delay_seconds:g} s.", flush=True)
            time.sleep(delay_seconds)
        else:
            return


def deploy_roles_and_locks(group: str, outputs: dict[str, Any], delay_seconds: float) -> None:
    """Deploy the operators' stack with the locks removed, as they would keep a removed operator's roles."""
    values = {name: outputs[name] for name in ("operators", "resources")}
    try:
        for lock in run_az("lock", "list", "--resource-group", group):
            if lock["name"] == LOCK_NAME:
                run_az("lock", "delete", "--ids", lock["id"])
        retry_step(
            lambda: deploy_template(group, "operators", values, STACK_COMMAND),
            delay_seconds,
            TRANSIENT_LOCK_ERROR,
        )
    finally:
        if outputs["deleteLocks"]:
            deploy_template(group, "locks", {"resources": outputs["resources"]})


def preview_deployment(plan: DeploymentPlan) -> None:
    if plan.vault_name is None:
        vault_action = "recover its deleted vault" if plan.has_deleted_vault else "create a vault"
        print(
            f"The checks passed. {plan.group} has no deployment: a run would {vault_action}, then all else."
        )
    else:
        print(run_template(plan.group, "main", plan.get_main_parameters(plan.vault_name), WHAT_IF_COMMAND))
        print("A run would also upload the code, and deploy the subscriptions, operators' roles and locks.")


def deploy_app(plan: DeploymentPlan, delay_seconds: float, *, add_key: bool) -> None:
    group = plan.group
    print("1/5 The vault and the master key", flush=True)
    run_az("group", "create", "--name", group, "--location", plan.location)
    if plan.has_deleted_vault:
        print("  Recovering this group's deleted vault, with its master key.", flush=True)
        deploy_template(group, "vault", {"createMode": "recover"})
    vault = deploy_template(group, "vault", {})
    ensure_master_key(group, vault, add_key=add_key)

    print("2/5 The other resources", flush=True)
    if plan.is_format_upgrade:
        print("  The stored format changes, so the app may be unavailable until step 3 ends.", flush=True)
    outputs = deploy_template(group, "main", plan.get_main_parameters(vault["name"]))
    if plan.parameters.get("restoredCosmosName"):
        # Step 3 fails until `fiscalflow restored` has run, which needs a role on the restored account.
        deploy_roles_and_locks(group, outputs, delay_seconds)

    print("3/5 The code", flush=True)
    retry_step(lambda: upload_package(group, outputs["appName"]), delay_seconds, TRANSIENT_UPLOAD_ERROR)
    retry_step(lambda: check_app_ready(outputs["appId"], outputs["url"]), delay_seconds)

    print("4/5 The subscriptions", flush=True)
    values = {name: outputs[name] for name in ("topicName", "appName", "deadLetterAccountId")}
    values["formatVersion"] = FORMAT_VERSION
    retry_step(lambda: deploy_template(group, "subscriptions", values), delay_seconds)
    if plan.is_format_upgrade:
        # Restoring updateStrategy restarts the app, which is better now than in the next deployment.
        deploy_template(group, "main", plan.parameters | {"vaultName": vault["name"]})

    print("5/5 The operators' roles, and the locks", flush=True)
    deploy_roles_and_locks(group, outputs, delay_seconds)
    print(f"fiscalflow is serving on {outputs['url']}")
    if add_key:
        print("The app has the new master key. In 15 minutes, run `fiscalflow key rotate-master`.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resource-group", dest="group", required=True, help="created if it is missing")
    parser.add_argument("--location", required=True, help="a region that has Flex Consumption")
    parser.add_argument(
        "--parameters", type=Path, help="a JSON file for main.bicep (default: the last run's)"
    )
    parser.add_argument(
        "--pause", dest="delay_seconds", type=float, default=30, help="seconds between attempts (default: 30)"
    )
    parser.add_argument(
        "--what-if", action="store_true", help="run the checks and show the changes, but make none"
    )
    parser.add_argument("--add-master-key", action="store_true", help="start a rotation of the master key")
    options = parser.parse_args()
    try:
        deployment_plan = build_plan(options.group, options.location, options.parameters)
        if options.what_if:
            preview_deployment(deployment_plan)
        else:
            deploy_app(deployment_plan, options.delay_seconds, add_key=options.add_master_key)
    except DeploymentError as error:
        sys.exit(f"Error: {error}")

"""Runs infra/deploy.py as a process, against a fake `az` that stores its state in a directory."""

import json
import os
import subprocess
import sys
import threading
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from zipfile import ZipFile

import pytest
from cryptography.fernet import Fernet

from adapters.azure.layout import FORMAT_VERSION
from services.accounts.encryption import parse_master_keys
from tests.support.paths import PROJECT_ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.name != "posix", reason="The fake az is a script with a #! line."),
]

FAKE_AZ = Path(__file__).with_name("fake_az.py").read_text()
ACCESS_ERROR = "Zip deployment failed. InaccessibleStorageException: BlobUploadFailedException"


class FakeAzure:
    def __init__(self, directory):
        self.directory, self.statuses = directory, []

    def install_cli(self, url):
        (self.directory / "az").write_text(f"#!{sys.executable} -IS\n{FAKE_AZ}")
        (self.directory / "az").chmod(0o700)
        main_outputs = {
            "appId": "/app",
            "appName": "app",
            "url": url,
            "topicName": "t",
            "deadLetterAccountId": "/s",
        }
        self.state = {
            "outputs": {"vault": {"id": "/vault", "name": "vault"}, "main": main_outputs | {"resources": {}}},
            "has_group": False,
            "deployments": {},
            "cosmos_accounts": [],
            "manual_containers": [],
            "runtimes": ["3.13", "3.14"],
            "deleted_vaults": [build_deleted_vault("another", "westeurope")],
            "master_key": None,
            "operators": [],
            "locks": ["another lock"],
        }

    def run_deploy(self, *extra_flags, failure_counts=None, failure_message="", parameters=None):
        state_path, parameters_path = self.directory / "state.json", self.directory / "values.json"
        failures = {"failure_counts": failure_counts or {}, "failure_message": failure_message}
        state_path.write_text(json.dumps(self.state | failures | {"calls": []}))
        if parameters is not None:
            wrapped_values = {name: {"value": value} for name, value in parameters.items()}
            parameters_path.write_text(json.dumps({"parameters": wrapped_values}))
            extra_flags += ("--parameters", parameters_path)
        flags = ["--resource-group", "shop", "--location", "uaenorth", "--pause", "0", *extra_flags]
        # PATH contains only the fake, so a real az cannot run.
        process = subprocess.run(
            [sys.executable, "-ES", PROJECT_ROOT / "infra/deploy.py", *flags],
            env={"PATH": str(self.directory)},
            capture_output=True,
            text=True,
        )
        self.state = json.loads(state_path.read_text())
        self.calls, self.master_key = self.state["calls"], self.state["master_key"]
        self.steps = [call["step"] for call in self.calls if not call["step"].startswith("read ")]
        return process


def build_deleted_vault(group, location):
    vault_id = f"/subscriptions/1/resourceGroups/{group}/providers/Microsoft.KeyVault/vaults/ff-1"
    properties = {"vaultId": vault_id, "location": location, "scheduledPurgeDate": "2027-04-01T10:00:00Z"}
    return {"name": "ff-1", "properties": properties}


def build_cosmos_account(*, is_serverless):
    return {
        "name": "fiscalflow-1",
        "provisioningState": "Succeeded",
        "capabilities": [{"name": "EnableServerless"}] * is_serverless,
        "locations": [{"isZoneRedundant": False}],
    }


@pytest.fixture
def azure(tmp_path):
    azure = FakeAzure(tmp_path)

    class App(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(azure.statuses.pop(0) if azure.statuses else 401)

    with HTTPServer(("127.0.0.1", 0), App) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        azure.install_cli(f"http://127.0.0.1:{server.server_port}")
        yield azure
        server.shutdown()


def test_resources_come_before_code_and_code_before_subscriptions(azure):
    process = azure.run_deploy()

    assert process.returncode == 0, process.stderr
    assert azure.steps == [
        "group",
        "vault.bicep",
        "master-key.bicep",
        "main.bicep",
        "code",
        "subscriptions.bicep",
        "operators.bicep",
        "locks.bicep",
    ]
    Fernet(azure.master_key)
    assert azure.master_key not in process.stdout + process.stderr + str(
        [call["arguments"] for call in azure.calls]
    )


def test_each_template_gets_the_parameters_that_it_requires(azure):
    azure.run_deploy()

    for call in (call for call in azure.calls if call["step"].endswith(".bicep")):
        lines = (PROJECT_ROOT / "infra" / call["step"]).read_text().splitlines()
        required = {line.split()[1] for line in lines if line.startswith("param ") and "=" not in line}
        assert call["values"].keys() == required


def test_a_second_run_finishes_a_failed_one_and_keeps_its_master_key(azure):
    failed = azure.run_deploy(failure_counts={"main.bicep": 1})
    key = azure.master_key
    assert (failed.returncode, azure.steps[-1]) == (1, "main.bicep")
    assert "main.bicep went wrong" in failed.stderr

    assert azure.run_deploy().returncode == 0
    assert azure.steps[:-2] == ["group", "vault.bicep", "main.bicep", "code", "subscriptions.bicep"]
    assert azure.master_key == key


def test_a_failure_to_list_the_vault_stops_the_deployment(azure):
    assert azure.run_deploy(failure_counts={"read secrets": 1}).returncode == 1
    assert azure.steps == ["group", "vault.bicep"]


def test_it_waits_for_roles_to_take_effect_and_for_the_app_to_start(azure):
    azure.statuses = [404, 503]

    assert (
        azure.run_deploy(
            failure_counts={"code": 3, "subscriptions.bicep": 1}, failure_message=ACCESS_ERROR
        ).returncode
        == 0
    )
    assert azure.steps[4:-2] == [*["code"] * 4, "refresh", "refresh", *["subscriptions.bicep"] * 2]


def test_an_app_that_never_starts_fails_the_deployment_with_its_own_error(azure):
    azure.statuses = [503] * 100
    process = azure.run_deploy(failure_counts={"refresh": 100})

    assert (process.returncode, "subscriptions.bicep" in azure.steps) == (1, False)
    assert "The app is not ready: status 503" in process.stderr


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [(None, "No such file"), ("{", "line 1"), ('{"alwaysReady": 1}', "must have the form")],
)
def test_a_bad_parameter_file_changes_nothing(azure, tmp_path, content, expected_message):
    if content:
        (tmp_path / "parameters.json").write_text(content)
    assert expected_message in azure.run_deploy("--parameters", tmp_path / "parameters.json").stderr
    assert azure.steps == []


def test_parameters_persist_until_another_file_is_passed(azure, tmp_path):
    def deploy_with_parameters(file=None):
        (tmp_path / "parameters.json").write_text(json.dumps({"parameters": file}), encoding="utf-8-sig")
        azure.run_deploy(*([] if file is None else ["--parameters", tmp_path / "parameters.json"]))
        values = {call["step"]: call["values"] for call in azure.calls}
        return values["main.bicep"], values["operators.bicep"]["operators"]

    expected = ({"vaultName": "vault", "alwaysReady": 1, "operators": ["one"]}, ["one"])
    assert deploy_with_parameters({"alwaysReady": {"value": 1}, "operators": {"value": ["one"]}}) == expected
    assert deploy_with_parameters() == expected
    assert deploy_with_parameters({}) == ({"vaultName": "vault"}, [])


def test_only_the_operators_roles_are_ever_deleted(azure):
    azure.run_deploy()
    deleting_calls = [
        call for call in azure.calls if "--action-on-unmanage=deleteResources" in call["arguments"]
    ]
    assert [call["step"] for call in deleting_calls] == ["operators.bicep"]


def test_the_package_is_the_app_and_nothing_else(azure):
    azure.run_deploy()
    names = ZipFile(azure.directory / "app.zip").namelist()

    assert {"function_app.py", "host.json", "requirements.txt", "fiscalflow/runtime/functions.py"} <= set(
        names
    )
    ignored = [
        line for line in (PROJECT_ROOT / ".funcignore").read_text().splitlines() if line and line[0] != "#"
    ]
    parts = {part for name in names for part in name.split("/")}
    parts.add(".python_packages")
    assert [part for part in parts if any(fnmatch(part, pattern) for pattern in ignored)] == []


def test_a_failed_build_is_tried_only_twice(azure):
    process = azure.run_deploy(failure_counts={"code": 100}, failure_message="Oryx: pip install failed")
    assert (azure.steps.count("code"), "pip install failed" in process.stderr) == (2, True)


def test_a_deleted_vault_is_recovered_with_its_key(azure):
    azure.state |= {"deleted_vaults": [build_deleted_vault("Shop", "uaenorth")], "master_key": "old key"}
    assert (azure.run_deploy().returncode, azure.master_key) == (0, "old key")


SERVERLESS_STATE = {"has_group": True, "cosmos_accounts": [build_cosmos_account(is_serverless=True)]}
PROVISIONED_STATE = {"has_group": True, "cosmos_accounts": [build_cosmos_account(is_serverless=False)]}


@pytest.mark.parametrize(
    ("state", "flags", "parameters", "expected_message"),
    [
        ({"deleted_vaults": [build_deleted_vault("Shop", "westeurope")]}, [], {}, "until 2027-04-01"),
        ({}, ["--location", "Qatar Central"], {}, "qatarcentral has no Flex Consumption"),
        ({"runtimes": ["3.13"]}, [], {}, "no Python 3.14, only: 3.13"),
        ({}, [], {"cosmosMaxThroughput": 400}, "multiple of 1000"),
        (SERVERLESS_STATE, [], {"cosmosMaxThroughput": 4000}, "is serverless"),
        ({}, [], {"pythonVersion": "3.13"}, "pythonVersion must be 3.14 or newer"),
        (PROVISIONED_STATE, [], {}, "set cosmosMaxThroughput"),
        (
            PROVISIONED_STATE | {"manual_containers": ["chains"]},
            [],
            {"cosmosMaxThroughput": 4000},
            "--database-name fiscalflow --name chains --throughput-type autoscale",
        ),
        (SERVERLESS_STATE, [], {"cosmosZoneRedundant": True}, "must be false"),
    ],
)
def test_a_deployment_that_would_fail_creates_nothing(azure, state, flags, parameters, expected_message):
    azure.state |= state
    assert expected_message in azure.run_deploy(*flags, parameters=parameters).stderr
    assert azure.steps == []


def test_an_upgrade_keeps_the_zone_setting_of_an_existing_account(azure):
    azure.state |= SERVERLESS_STATE
    azure.run_deploy(failure_counts={"main.bicep": 1})
    assert azure.calls[-1]["values"]["cosmosZoneRedundant"] is False


def test_an_account_with_autoscale_containers_is_upgraded(azure):
    azure.state |= PROVISIONED_STATE
    assert azure.run_deploy(parameters={"cosmosMaxThroughput": 5000}).returncode == 0


def test_a_format_upgrade_is_not_rolling_until_the_new_code_runs(azure):
    def list_upgrade_flags():
        return [call["values"].get("isFormatUpgrade") for call in azure.calls if call["step"] == "main.bicep"]

    release_1_deployments = {"fiscalflow-main": {"parameters": {}}, "fiscalflow-subscriptions": {}}
    azure.state |= SERVERLESS_STATE | {"deployments": release_1_deployments}
    azure.run_deploy(failure_counts={"code": 2})
    assert list_upgrade_flags() == [True]

    assert azure.run_deploy().returncode == 0
    assert list_upgrade_flags() == [True, None]
    assert azure.steps[2:6] == ["main.bicep", "code", "subscriptions.bicep", "main.bicep"]
    outputs = azure.state["deployments"]["fiscalflow-subscriptions"]["outputs"]
    assert outputs["formatVersion"]["value"] == FORMAT_VERSION

    azure.run_deploy()
    assert list_upgrade_flags() == [None]


def test_what_if_changes_nothing(azure):
    assert ("has no deployment" in azure.run_deploy("--what-if").stdout, azure.steps) == (True, [])
    azure.run_deploy(parameters={"alwaysReady": 1})
    assert ("1 to modify" in azure.run_deploy("--what-if").stdout, azure.steps) == (True, [])
    assert azure.calls[-1]["values"] == {"alwaysReady": 1, "vaultName": "vault"}


def test_locks_do_not_keep_a_removed_operator_and_are_restored_after_a_failure(azure):
    azure.state |= {"operators": ["one"], "locks": ["another lock", "fiscalflow-data"]}
    assert azure.run_deploy(failure_counts={"operators.bicep": 2}).returncode == 1
    assert azure.state["locks"] == ["another lock", "fiscalflow-data"]

    azure.run_deploy(parameters={"deleteLocks": False})
    assert (azure.state["operators"], azure.state["locks"]) == ([], ["another lock"])
    assert "lockName = 'fiscalflow-data'" in (PROJECT_ROOT / "infra/locks.bicep").read_text()


def test_a_new_master_key_is_added_before_the_old_one_and_never_replaces_it(azure):
    azure.state["master_key"] = old_key = Fernet.generate_key().decode()
    failed = azure.run_deploy("--add-master-key", failure_counts={"read keyvault secret show": 1})
    assert ("`operators`" in failed.stderr, azure.master_key) == (True, old_key)

    process = azure.run_deploy("--add-master-key")
    new_key, kept_key = (key.decode() for key in parse_master_keys(azure.master_key.encode()))
    assert kept_key == old_key != new_key
    output = process.stdout + process.stderr + str([call["arguments"] for call in azure.calls])
    assert (old_key in output, new_key in output) == (False, False)


def test_operators_get_roles_on_a_restored_cosmos_account_while_the_app_is_stopped(azure):
    azure.state |= SERVERLESS_STATE
    azure.state["cosmos_accounts"] = [SERVERLESS_STATE["cosmos_accounts"][0] | {"name": "restored"}]
    azure.statuses = [403] * 100
    process = azure.run_deploy(parameters={"restoredCosmosName": "restored", "operators": ["one"]})

    assert "The app is not ready: status 403" in process.stderr
    assert (azure.state["operators"], azure.state["locks"]) == (["one"], ["another lock", "fiscalflow-data"])


def test_a_restored_cosmos_account_must_exist_and_outlasts_an_older_parameters_file(azure):
    azure.state |= SERVERLESS_STATE
    assert "no such account" in azure.run_deploy(parameters={"restoredCosmosName": "restored"}).stderr

    original_account = azure.state["cosmos_accounts"][0]
    azure.state["cosmos_accounts"] = [original_account, original_account | {"name": "restored"}]
    azure.state["deployments"] = {
        "fiscalflow-main": {"parameters": {"restoredCosmosName": {"value": "restored"}}}
    }
    azure.run_deploy(parameters={}, failure_counts={"main.bicep": 1})
    assert azure.calls[-1]["values"]["restoredCosmosName"] == "restored"

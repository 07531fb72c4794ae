"""Checks the compiled templates against the code that they deploy."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from adapters.azure import layout
from domain.workflow.decisions import SUBSCRIPTIONS
from domain.workflow.events import Event, RequestCompleted, get_event_type
from domain.workflow.policy import Policy
from fiscalflow.runtime.azure import AzureSettings
from fiscalflow.runtime.functions import MAX_DISCOVERY_SECONDS
from simulators.functions.workers import DirectWorker
from tests.support.paths import PROJECT_ROOT
from tests.support.shared_data import skip_or_fail

TOOLS_DIRECTORY = PROJECT_ROOT / ".venv-tools"


def compile_templates(directory, infra_directory=PROJECT_ROOT / "infra"):
    """Compile every top-level template as a module of one file, so that the compiler starts once."""
    if not (TOOLS_DIRECTORY / ".installed").exists():
        skip_or_fail("needs Bicep, which `make azure-tools` installs")
    modules = []
    for index, file in enumerate(sorted(infra_directory.glob("*.bicep"))):
        required = re.findall(r"^param (\w+) (\w+)$", file.read_text(), re.MULTILINE)
        params = ", ".join(
            f"{name}: {'placeholder' if kind == 'string' else 'json(placeholder)'}" for name, kind in required
        )
        path = Path(os.path.relpath(file, directory)).as_posix()
        modules.append(f"module m{index} '{path}' = {{ name: '{file.stem}', params: {{ {params} }} }}")
    (directory / "all.bicep").write_text("\n".join(["@secure()", "param placeholder string", *modules]))
    dotnet = {
        "CONDA_PREFIX": str(TOOLS_DIRECTORY),
        "DOTNET_ROOT": str(TOOLS_DIRECTORY / "lib/dotnet"),
        "HOME": str(directory),
    }
    command = [TOOLS_DIRECTORY / "bin/bicep", "build", directory / "all.bicep", "--stdout", "--no-restore"]
    process = subprocess.run(command, env=os.environ | dotnet, capture_output=True, text=True)
    # A misspelt property is only a warning.
    assert (process.returncode, process.stderr) == (0, "")
    return json.loads(process.stdout)


class Deployment:
    def __init__(self, template):
        self.templates, self.parameters, self.resources = {}, {}, []
        self._collect_resources(template)

    def _collect_resources(self, template):
        for resource in template["resources"]:
            self.resources.append(resource)
            if resource["type"] == "Microsoft.Resources/deployments":
                name = resource["name"].removeprefix("fiscalflow-")
                self.parameters[name] = resource["properties"].get("parameters")
                self.templates[name] = resource["properties"]["template"]
                self._collect_resources(self.templates[name])

    def find_resources(self, type_suffix):
        matches = [resource for resource in self.resources if resource["type"].endswith(type_suffix)]
        assert matches, type_suffix
        return matches

    def get_variable(self, template, name):
        return self.templates[template]["variables"][name]


@pytest.mark.slow
def test_key_vault_resources_use_the_current_api_version_and_known_properties(tmp_path):
    """The compiler has no types for 2026-02-01, so properties are checked against 2023-07-01."""
    infra_directory = shutil.copytree(PROJECT_ROOT / "infra", tmp_path / "infra")
    api_versions = set()
    for file in infra_directory.rglob("*.bicep"):
        source = file.read_text()
        api_versions.update(re.findall(r"Microsoft\.KeyVault/[\w/]+@([\w-]+)", source))
        file.write_text(source.replace("@2026-02-01", "@2023-07-01"))
    assert api_versions == {"2026-02-01"}
    compile_templates(tmp_path, infra_directory)


@pytest.mark.slow
async def test_the_templates_compile_cleanly_and_agree_with_the_code(tmp_path, subtests, monkeypatch):
    """Run all checks in one test, because each xdist worker would otherwise compile the templates again."""
    monkeypatch.syspath_prepend(PROJECT_ROOT)
    deployment, functions = (
        Deployment(compile_templates(tmp_path)),
        await DirectWorker().index_functions(PROJECT_ROOT),
    )
    for check in (
        check_subscriptions,
        check_settings,
        check_stores,
        check_no_shared_keys,
        check_role_scopes,
        check_operator_stack,
        check_alerts,
        check_capacity,
        check_data_protection,
    ):
        with subtests.test(check.__name__):
            check(deployment, functions)


def check_subscriptions(deployment, functions):
    filters = deployment.get_variable("subscriptions", "eventTypes")
    assert filters == {step: list(map(get_event_type, events)) for step, events in SUBSCRIPTIONS.items()}
    assert filters.keys() == {name for name in functions if functions[name]["type"] == "eventGridTrigger"}
    subscribed_types = sorted(type for types in filters.values() for type in types)
    assert subscribed_types == sorted(
        get_event_type(event) for event in Event.__args__ if event is not RequestCompleted
    )

    [subscription] = (item["properties"] for item in deployment.find_resources("/eventSubscriptions"))
    assert (
        subscription["eventDeliverySchema"]
        == deployment.find_resources("/topics")[0]["properties"]["inputSchema"]
    )
    assert subscription["destination"]["properties"]["maxEventsPerBatch"] == 1
    dead_letter_destination = subscription["deadLetterWithResourceIdentity"]["deadLetterDestination"][
        "properties"
    ]
    assert any(
        f"'{dead_letter_destination['blobContainerName']}'" in item["name"]
        for item in deployment.find_resources("/containers")
    )


def check_settings(deployment, functions):
    app_settings = deployment.parameters["app"]["settings"]["value"]
    schedule = functions["Discovery"]["schedule"].strip("%")
    required = {name for name, field in AzureSettings.model_fields.items() if field.is_required()}
    required |= {"cosmos_database", "topic_url", "master_key"}
    assert required <= AzureSettings.model_fields.keys()
    assert app_settings.keys() == {schedule, *(f"FISCALFLOW_{name.upper()}" for name in required)}

    [secret] = deployment.find_resources("/secrets")
    assert "/master-key" in secret["name"]
    versioned_reference = r"@Microsoft.KeyVault\(SecretUri=.*/master-key.*\.secretUriWithVersion"
    assert re.search(versioned_reference, app_settings["FISCALFLOW_MASTER_KEY"])
    assert re.fullmatch(
        r"\*/\d+( \*){5}", deployment.templates["main"]["parameters"]["discoverySchedule"]["defaultValue"]
    )
    [site] = deployment.find_resources("/sites")
    runtime = site["properties"]["functionAppConfig"]["runtime"]
    assert runtime == {"name": "python", "version": "[parameters('pythonVersion')]"}
    assert deployment.parameters["app"]["pythonVersion"]["value"] == "[parameters('pythonVersion')]"
    assert deployment.templates["main"]["parameters"]["pythonVersion"]["defaultValue"] == "3.14"


def check_stores(deployment, functions):
    assert deployment.get_variable("storage", "tableNames") == list(layout.TABLES)
    assert deployment.get_variable("storage", "bodiesName") == layout.BLOB_CONTAINER

    [resource] = (
        item["properties"]["resource"] for item in deployment.find_resources("sqlDatabases/containers")
    )
    assert "format('/{0}/?'" in resource["indexingPolicy"]["includedPaths"]
    composite_indexes = {container["id"]: [] for container in layout.CONTAINERS}
    for order in ("ascending", "descending"):
        assert re.search(
            f"'{order}Orders'.*?'order', '{order}'", resource["indexingPolicy"]["compositeIndexes"]
        )
        for id, indexes in deployment.get_variable("cosmos", f"{order}Orders").items():
            composite_indexes[id] += [
                [{"path": f"/{field}", "order": order} for field in fields] for fields in indexes
            ]
    containers = [
        resource
        | {"id": id}
        | {
            "indexingPolicy": resource["indexingPolicy"]
            | {"includedPaths": [{"path": f"/{f}/?"} for f in fields]}
            | {"compositeIndexes": composite_indexes[id]}
        }
        for id, fields in deployment.get_variable("cosmos", "indexed").items()
    ]
    assert containers == list(layout.CONTAINERS)


def check_no_shared_keys(deployment, functions):
    for name in ("storage", "topic", "app"):
        template = deployment.templates[name]
        [account] = (item for item in template["resources"] if item["type"].endswith("/storageAccounts"))
        variable_name = re.fullmatch(r"\[variables\('(.*)'\)\]", account["properties"])[1]
        assert template["variables"][variable_name]["allowSharedKeyAccess"] is False
    assert len(deployment.find_resources("/storageAccounts")) == 3
    for type_suffix in ("/databaseAccounts", "/topics"):
        assert deployment.find_resources(type_suffix)[0]["properties"]["disableLocalAuth"] is True
    assert not re.search(r"list(Keys|ConnectionStrings|\w*Sas)\(", json.dumps(deployment.templates))


def check_role_scopes(deployment, functions):
    assert all(
        "scope" in item for item in deployment.find_resources("Microsoft.Authorization/roleAssignments")
    )
    appender, rewriter = (item["properties"] for item in deployment.find_resources("/sqlRoleDefinitions"))
    assert not re.search(r"replace|upsert|delete|\*", str(appender["permissions"]))
    assert f"/colls/{layout.PROJECTIONS['id']}'" in rewriter["assignableScopes"][0]


def check_operator_stack(deployment, functions):
    """Check that the operators' stack has no data resource, because a stack deletes removed resources."""
    resource_types = {
        item["type"].rpartition("/")[2] for item in Deployment(deployment.templates["operators"]).resources
    }
    assert resource_types == {"deployments", "roleAssignments", "sqlRoleAssignments"}


def check_alerts(deployment, functions):
    group = deployment.find_resources("/actionGroups")[0]["properties"]
    assert re.match(r"\[if\(empty\(parameters\('emails'\)\), .*Owner", group["armRoleReceivers"])
    criteria = [
        item["properties"]["criteria"]["allOf"][0] for item in deployment.find_resources("/metricAlerts")
    ]
    assert ["429"] in [item["dimensions"][0]["values"] for item in criteria if "dimensions" in item]


def check_capacity(deployment, functions):
    parameters = deployment.templates["main"]["parameters"]
    assert parameters["maxInstances"]["minValue"] == 1
    assert parameters["updateStrategy"]["defaultValue"] == "RollingUpdate"
    assert re.match(
        r"\[if\(parameters\('isFormatUpgrade'\), createObject\('value', 'Recreate'\)",
        deployment.parameters["app"]["updateStrategy"],
    )
    outputs = deployment.templates["subscriptions"]["outputs"]
    assert outputs["formatVersion"]["value"] == "[parameters('formatVersion')]"
    [site] = deployment.find_resources("/sites")
    assert site["properties"]["functionAppConfig"]["siteUpdateStrategy"] == {
        "type": "[parameters('updateStrategy')]"
    }
    assert parameters["cosmosZoneRedundant"]["defaultValue"] == "[endsWith(parameters('storageSku'), 'ZRS')]"
    [account] = deployment.find_resources("/databaseAccounts")
    assert account["properties"]["locations"][0]["isZoneRedundant"] == "[parameters('isZoneRedundant')]"
    [container] = deployment.find_resources("sqlDatabases/containers")
    condition = r"\[if\(equals\(parameters\('maxThroughput'\), 0\), "
    assert re.match(condition + ".*EnableServerless", account["properties"]["capabilities"])
    assert re.match(condition + r"createObject\(\), .*autoscaleSettings", container["properties"]["options"])


def check_data_protection(deployment, functions):
    def list_scope_types(type_suffix):
        return {
            re.search(r"Microsoft\.(\w+)", item["scope"])[1]
            for item in deployment.find_resources(type_suffix)
        }

    assert list_scope_types("/locks") == {"Storage", "DocumentDB", "KeyVault"}
    assert deployment.get_variable("locks", "lockProperties")["level"] == "CanNotDelete"
    assert list_scope_types("/diagnosticSettings") == {"Storage", "DocumentDB", "KeyVault", "EventGrid"}
    # Only the dead letters expire.
    [expiry] = deployment.find_resources("/managementPolicies")
    assert "deadLetterAccountName" in expiry["name"]


@pytest.fixture
def host_json():
    return json.loads((PROJECT_ROOT / "host.json").read_bytes())


def test_the_host_adds_no_route_prefix(host_json):
    assert host_json["extensions"]["http"]["routePrefix"] == ""


def test_the_host_lets_a_sweep_and_its_last_send_finish(host_json):
    hours, minutes, seconds = map(int, host_json["functionTimeout"].split(":"))
    policy = Policy()
    # The last sweep may itself wait for sends, to free capacity.
    max_duration_seconds = MAX_DISCOVERY_SECONDS + policy.discovery_budget_seconds + 2 * policy.lease_seconds
    assert (hours * 60 + minutes) * 60 + seconds > max_duration_seconds

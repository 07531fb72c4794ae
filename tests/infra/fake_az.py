"""A fake Azure CLI, which keeps a subscription in `state.json` in its own directory."""

import json
import os
import sys
from pathlib import Path

arguments = sys.argv[1:]


def get_flag(name):
    return arguments[arguments.index(name) + 1]


def get_step():
    if "--template-file" in arguments:
        return ("read what-if " if "what-if" in arguments else "") + Path(get_flag("--template-file")).name
    if arguments[0] == "rest":
        if get_flag("--method") == "post":
            return "refresh"
        return "read deleted vaults" if "deletedVaults" in get_flag("--url") else "read secrets"
    command = " ".join(arguments[: next(i for i, argument in enumerate(arguments) if argument[0] == "-")])
    steps = {
        "group create": "group",
        "functionapp deployment source config-zip": "code",
        "lock delete": "unlock",
    }
    return steps.get(command, f"read {command}")


def wrap_values(values):
    return {name: {"value": value} for name, value in values.items()}


def read_state(state, subject):
    if subject == "secrets" and get_flag("--url") != "page-2":
        return {"value": [{"name": "another"}], "nextLink": "page-2"}
    if subject == "cosmosdb sql container throughput show":
        is_manual = get_flag("--name") in state["manual_containers"]
        return {"resource": {"autoscaleSettings": None if is_manual else {"maxThroughput": 4000}}}
    return {
        "group exists": state["has_group"],
        "deployment group list": [
            {"name": name, "properties": item} for name, item in state["deployments"].items()
        ],
        "cosmosdb list": state["cosmos_accounts"],
        "cosmosdb sql database list": [{"name": "fiscalflow"}],
        "cosmosdb sql container list": [{"name": "streams"}, {"name": "chains"}],
        "functionapp list-flexconsumption-locations": [{"name": "uaenorth"}, {"name": "westeurope"}],
        "functionapp list-flexconsumption-runtimes": [{"version": version} for version in state["runtimes"]],
        "deleted vaults": {"value": state["deleted_vaults"]},
        "secrets": {"value": [{"name": "master-key"}] if state["master_key"] else []},
        "keyvault secret show": {"value": state["master_key"]},
        "lock list": [{"name": name, "id": name} for name in state["locks"]],
        "what-if main.bicep": "Resource changes: 1 to modify.",
    }[subject]


def apply_template(state, template, values):
    outputs = state["outputs"].get(template, {})
    if template == "vault" and values.get("createMode") == "recover":
        state["deleted_vaults"] = []
    elif template == "vault" and any(
        "/Shop/" in item["properties"]["vaultId"] for item in state["deleted_vaults"]
    ):
        sys.exit("ERROR: A vault with the same name already exists in deleted state.")
    elif template == "master-key":
        state["master_key"] = values["masterKey"]
    elif template == "main":
        outputs = outputs | {
            "operators": values.get("operators", []),
            "deleteLocks": values.get("deleteLocks", True),
        }
    elif template == "subscriptions":
        outputs = {"formatVersion": values.get("formatVersion")}
    elif template == "locks":
        state["locks"].append("fiscalflow-data")
    elif template == "operators":
        if "fiscalflow-data" in state["locks"] and set(state["operators"]) - set(values["operators"]):
            sys.exit("ERROR: ScopeLocked")
        state["operators"] = values["operators"]
        return {"outputs": None}
    properties = {"parameters": wrap_values(values), "outputs": wrap_values(outputs)}
    state["deployments"][get_flag("--name")] = properties
    return {"properties": properties}


def run_step(state, step, values):
    if state["failure_counts"].get(step):
        state["failure_counts"][step] -= 1
        sys.exit(f"ERROR: {step} went wrong. {state['failure_message']}")
    if step.startswith("read "):
        return read_state(state, step.removeprefix("read "))
    if step.endswith(".bicep"):
        return apply_template(state, step.removesuffix(".bicep"), values)
    if step == "group":
        state["has_group"] = True
    elif step == "code":
        Path(get_flag("--src")).copy("app.zip")
    elif step == "unlock":
        state["locks"].remove(get_flag("--ids"))
    return None


def run_cli():
    os.chdir(Path(sys.argv[0]).parent)
    state, step, values = json.loads(Path("state.json").read_text()), get_step(), {}
    if "--parameters" in arguments:
        parameters = json.loads(Path(get_flag("--parameters")).read_text())["parameters"]
        values = {name: item["value"] for name, item in parameters.items()}
    state["calls"].append({"step": step, "arguments": arguments, "values": values})
    try:
        response = run_step(state, step, values)
    finally:
        Path("state.json").write_text(json.dumps(state))
    sys.stdout.write("" if response is None else json.dumps(response))


if __name__ == "__main__":
    run_cli()

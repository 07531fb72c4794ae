"""A blank setting is the same as an absent one, in the file, the environment and flags."""

import os
from pathlib import Path
from unittest.mock import Mock

import pytest
from pydantic import SecretStr

from domain.errors import CommandError
from edge_agent.register import RegisterSettings
from edge_agent.settings import EdgeSettings
from fiscalflow.runtime.azure import AzureSettings
from fiscalflow.runtime.runner import load_settings
from fiscalflow.runtime.settings import Settings

AZURE_URLS = dict.fromkeys(("tables_url", "blobs_url", "cosmos_url"), "https://example.invalid")
DATABASE_FILES = {Settings: "fiscalflow.db", EdgeSettings: "edge.db"}

parametrize_blank = pytest.mark.parametrize("blank", ["", " "])
parametrize_source = pytest.mark.parametrize("source", ["file", "environment", "flag"])


@pytest.fixture(autouse=True)
def isolate_settings(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("FISCALFLOW_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def load_from_source(monkeypatch):
    def load(settings_class, source, values, **flags):
        if source == "file":
            lines = (f'{name} = "{value}"\n' for name, value in values.items())
            Path(settings_class.default_file).write_text("".join(lines))
        elif source == "environment":
            for name, value in values.items():
                variable = settings_class.model_config["env_prefix"] + name.upper().replace(".", "__")
                monkeypatch.setenv(variable, value)
        return load_settings(settings_class, (values if source == "flag" else {}) | flags)

    return load


@parametrize_blank
@parametrize_source
@pytest.mark.parametrize("settings_class", [Settings, AzureSettings, EdgeSettings])
def test_every_blank_setting_has_its_default(load_from_source, settings_class, source, blank):
    required = AZURE_URLS if settings_class is AzureSettings else {}
    expected = settings_class(**required).model_dump()
    values = dict.fromkeys(settings_class.model_fields, blank)

    assert load_from_source(settings_class, source, values, **required).model_dump() == expected


@parametrize_blank
@pytest.mark.parametrize("source", ["file", "environment"])
def test_blank_nested_settings_have_their_defaults(load_from_source, source, blank):
    values = {f"driver.{name}": blank for name in RegisterSettings.model_fields} | {"driver.password": "0"}

    assert load_from_source(EdgeSettings, source, values).driver == RegisterSettings(password=0)


@pytest.mark.parametrize("source", ["environment", "flag"])
def test_a_blank_value_does_not_override_the_file(load_from_source, source):
    load_from_source(EdgeSettings, "file", {"data": "configured", "key": "secret"})
    settings = load_from_source(EdgeSettings, source, {"data": "", "key": ""})

    assert (settings.data, settings.key) == (Path("configured"), SecretStr("secret"))


@pytest.mark.parametrize(
    ("settings_class", "name", "value"),
    [(Settings, "webhook_networks", "10.0.0.0/8"), (EdgeSettings, "allowed_origins", "https://example.com")],
)
def test_an_empty_variable_still_clears_an_allow_list(load_from_source, settings_class, name, value):
    assert getattr(load_from_source(settings_class, "file", {name: value}), name)
    assert getattr(load_from_source(settings_class, "environment", {name: ""}), name) == ()


def test_a_blank_settings_variable_means_the_default_file(load_from_source, monkeypatch):
    monkeypatch.setenv("FISCALFLOW_SETTINGS", " ")

    assert load_from_source(Settings, "file", {"port": "1"}).port == 1


@parametrize_blank
@parametrize_source
@pytest.mark.parametrize("settings_class", DATABASE_FILES)
def test_blank_data_is_refused_if_an_earlier_release_stored_data_there(
    load_from_source, settings_class, source, blank
):
    Path(blank).mkdir(exist_ok=True)
    Path(blank, DATABASE_FILES[settings_class]).touch()
    with pytest.raises(CommandError, match=f"blank.*{DATABASE_FILES[settings_class]}"):
        load_from_source(settings_class, source, {"data": blank})

    assert load_from_source(settings_class, source, {"data": blank}, data="other").data == Path("other")


@parametrize_blank
def test_a_blank_data_flag_creates_the_store_in_the_default_directory(cli, blank):
    cli("tenant", "create", "Acme", "--data", blank)

    assert list(Path().iterdir()) == [Path("data")]
    assert {"fiscalflow.db", "master.key"} <= {path.name for path in Path("data").iterdir()}


def test_a_store_in_the_working_directory_is_never_abandoned(cli):
    cli("tenant", "create", "Acme", "--data", ".")
    assert "fiscalflow.db" in cli("tenant", "create", "Other", "--data", "", exits=2).output

    Path("fiscalflow.toml").write_text('data = ""')
    assert "fiscalflow.db" in cli("tenant", "create", "Other", exits=1).output
    assert "Acme" in cli("tenant", "list", "--data", ".").output
    assert not Path("data").exists()


def test_blank_edge_flags_have_their_defaults(cli):
    assert "no buffer in edge-data" in cli("edge", "sales", "list", "--data", "", exits=1).output
    flags = ("--data", "--host", "--port", "--cloud", "--key", "--register-port")
    result = cli("edge", "run", *(f"{flag}= " for flag in flags), exits=1)
    assert "Nothing would sign the sales" in result.output

    Path("edge.db").touch()
    assert "edge.db" in cli("edge", "sales", "list", "--data", "", exits=2).output


def test_a_blank_backup_directory_means_the_default(cli):
    cli("tenant", "create", "Acme")

    assert "fiscalflow-backup-" in cli("backup", "").output


@pytest.mark.parametrize(
    ("variable", "expected"), [(" ", "http://127.0.0.1:8080"), ("http://127.0.0.1:1", "http://127.0.0.1:1")]
)
def test_a_blank_submit_url_means_the_variable_or_the_default(cli, monkeypatch, variable, expected):
    monkeypatch.setenv("FISCALFLOW_URL", variable)
    client_class = Mock(side_effect=CommandError("No request is sent."))
    monkeypatch.setattr("fiscalflow.cli.submit.InvoiceClient", client_class)
    cli("submit", "invoice.json", "--key", "key", "--url", "", exits=1)

    assert client_class.call_args.args[1] == expected

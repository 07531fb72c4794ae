"""Tests that the host and the agent load their settings in the same way."""

from pathlib import Path

import pytest

from domain.errors import CommandError
from edge_agent.settings import EdgeSettings
from fiscalflow.runtime.runner import load_settings
from fiscalflow.runtime.settings import Settings

pytestmark = pytest.mark.parametrize("kind", [Settings, EdgeSettings])


def test_variables_and_flags_override_a_file_saved_by_notepad(kind, monkeypatch):
    Path(kind.default_file).write_text('data = "касса"\nhost = "a"\nport = 1', "utf-8-sig", newline="\r\n")
    for name, value in (("HOST", "b"), ("PORT", "2")):
        monkeypatch.setenv(kind.model_config["env_prefix"] + name, value)
    settings = load_settings(kind, {"port": 3})
    assert (settings.data.name, settings.host, settings.port) == ("касса", "b", 3)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ('data = "касса"'.encode("cp1251"), "toml is not UTF-8"),
        ("port = 1".encode("utf-16"), "toml is not UTF-8"),
        (b"\nport =\n", "toml: .*line 2"),
        (b"prot = 1", "prot"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(kind, content, expected_message):
    Path(kind.default_file).write_bytes(content)
    with pytest.raises(CommandError, match=expected_message):
        load_settings(kind, {})


def test_a_named_file_must_exist(kind, monkeypatch):
    monkeypatch.setenv(variable := kind.model_config["env_prefix"] + "SETTINGS", "absent.toml")
    with pytest.raises(FileNotFoundError, match=f"{variable} names absent.toml"):
        load_settings(kind, {})

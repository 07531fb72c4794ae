"""Tests the validation of Azure settings and the choice of credential."""

import pytest
from azure.identity.aio import AzureCliCredential
from cryptography.fernet import Fernet
from pydantic import ValidationError

from domain.errors import CommandError
from fiscalflow.runtime.azure import AzureSettings, create_credential, open_azure_services

DEPLOYED_URLS = {
    name: f"https://{name[:-4]}.invalid" for name in ("tables_url", "blobs_url", "cosmos_url", "topic_url")
}


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"storage_key": "secret"}, "storage_key is only for emulators"),
        ({"cosmos_key": "secret"}, "cosmos_key is only for emulators"),
        ({"topic_key": "secret"}, "topic_key is only for emulators"),
        ({"cosmos_key": "secret", "cosmos_url": "http://127.0.0.1.invalid"}, "only for emulators"),
        ({"cosmos_url": "http://127.0.0.1:1"}, "needs cosmos_key"),
        ({"blobs_url": "http://blobs.invalid"}, "must begin with https://"),
        ({"blobs_url": "https://blobs.invalid?sig=secret"}, "no signature"),
        ({"master_key": "@Microsoft.KeyVault(VaultName=v;SecretName=secret)"}, "reference was not resolved"),
        ({"master_key": "secret"}, "32 random bytes"),
    ],
)
def test_a_wrong_setting_is_named_and_its_value_is_not_shown(overrides, expected_message):
    with pytest.raises(ValidationError, match=expected_message) as raised:
        AzureSettings(**DEPLOYED_URLS | overrides)
    assert not any(value in str(raised.value) for value in overrides.values() if value != "secret")
    assert "input_value" not in str(raised.value)


def test_the_master_key_is_not_shown():
    key = Fernet.generate_key().decode()
    assert key not in repr(AzureSettings(**DEPLOYED_URLS, master_key=key))


async def test_the_workflow_needs_a_topic(azure_settings):
    with pytest.raises(CommandError, match="FISCALFLOW_TOPIC_URL"):
        async with open_azure_services(azure_settings):
            pass


def test_an_operator_uses_the_login_of_the_azure_cli(monkeypatch):
    monkeypatch.delenv("IDENTITY_ENDPOINT", raising=False)
    assert isinstance(create_credential(), AzureCliCredential)

"""A command without `--environment` must not configure a sandbox that a live tenant does not use."""

import pytest


@pytest.mark.parametrize(
    "command",
    [
        ("webhook", "add", "Acme", "https://erp.example/hook"),
        ("account", "inn", "Acme", "7709364346"),
        ("key", "issue", "Acme"),
    ],
)
def test_a_live_tenant_needs_an_explicit_environment(cli, command):
    cli("tenant", "create", "Acme")
    cli("key", "issue", "Acme", "--environment", "production")

    assert "Give --environment" in cli(*command, exits=1).stderr
    assert "PRODUCTION" in cli(*command, "--environment", "production").output
    cli("key", "issue", "Acme", "--environment", "sandbox")
    assert "SANDBOX" in cli(*command).output

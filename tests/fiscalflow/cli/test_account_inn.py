"""Tests `fiscalflow account inn`."""

import json


def test_a_tenants_inns_are_validated_replaced_and_shown(cli):
    cli("tenant", "create", "Acme")
    assert "none yet" in cli("account", "inn", "Acme").stdout
    assert "check digits" in cli("account", "inn", "Acme", "1234567891", exits=1).stderr

    cli("account", "inn", "Acme", "7709364346")
    cli("account", "inn", "Acme", "12345 67894", "123654789507")
    assert json.loads(cli("account", "inn", "Acme", "--json").stdout)["inns"] == [
        "1234567894",
        "123654789507",
    ]

"""Tests changing a seller's address without a new certificate or chain."""

import json
from pathlib import Path

import pytest

from domain.errors import CommandError
from fiscalflow.sandbox.tenants import OTP
from tests.domain.zatca.invoices import find_texts
from tests.edge_agent.zatca_unit.conftest import edge_unit, open_edge_unit
from tests.fiscalflow.cli.test_commands import SELLER_FILE
from tests.fiscalflow.cli.test_enrolment import SELLER, create_enrolment, fetch_units, on_sqlite
from tests.support.samples import make_simplified_invoice

__all__ = ["edge_unit", "open_edge_unit"]

MOVED_SELLER = SELLER.model_copy(update={"address": SELLER.address.model_copy(update={"city": "Jeddah"})})
CITY_PATH = "cac:AccountingSupplierParty//cbc:CityName"


async def test_later_invoices_have_the_new_address_on_the_same_chain(harness):
    before = await harness.post_invoice(make_simplified_invoice("INV-1"))
    await create_enrolment(harness).update_seller(MOVED_SELLER)
    harness.clock.advance(seconds=6)
    after = await harness.post_invoice(make_simplified_invoice("INV-2"))

    cities = [
        find_texts((await harness.get_invoice(invoice["id"], "/xml")).body, CITY_PATH)
        for invoice in (before, after)
    ]
    assert cities == [[SELLER.address.city], ["Jeddah"]]
    await harness.assert_finished_once(before["id"], after["id"])


@on_sqlite
async def test_a_renewal_does_not_undo_a_concurrent_update(harness):
    class UpdatingTransport:
        async def send_request(self, *arguments):
            await create_enrolment(harness).update_seller(MOVED_SELLER)
            return await harness.transport.send_request(*arguments)

    with pytest.raises(CommandError, match="updated the seller during this renewal"):
        await create_enrolment(harness, UpdatingTransport()).renew_certificate(OTP)
    await create_enrolment(harness).renew_certificate(None)

    assert [unit.seller for unit in await fetch_units(harness)] == [MOVED_SELLER] * 2


@on_sqlite
async def test_an_edge_unit_changes_its_address_without_an_otp(edge_unit):
    await edge_unit.sign_invoice("INV-1")
    await edge_unit.stop()
    with pytest.raises(CommandError, match="needs a new OTP"):
        await edge_unit.onboard(otp=None, seller=SELLER.model_copy(update={"name": "Other"}))
    await edge_unit.onboard(otp=None, seller=MOVED_SELLER)
    await edge_unit.start()
    invoice = await edge_unit.sign_invoice("INV-2")
    await edge_unit.run_sync()

    assert (invoice["icv"], (await edge_unit.get(invoice["id"]))["status"]) == (2, "CLEARED")
    assert find_texts((await edge_unit.get(invoice["id"], "/xml")).body, CITY_PATH) == ["Jeddah"]


def test_the_command_updates_the_address_and_refuses_certified_fields(cli):
    seller = json.loads(SELLER_FILE.read_text(encoding="utf-8"))

    def run_update(*options, exits=0, **changes):
        Path("seller.json").write_text(json.dumps(seller | changes))
        return cli("unit", "update", "Shop", "--seller", "seller.json", *options, exits=exits)

    cli("tenant", "create", "Shop")
    assert "no unit named 'main'" in run_update(exits=1).output
    unit = json.loads(cli("unit", "onboard", "Shop", "--seller", SELLER_FILE, "--otp", OTP, "--json").stdout)

    assert "Jeddah" in run_update(address=seller["address"] | {"city": "Jeddah"}).stdout
    assert json.loads(run_update("--json").stdout) == unit
    assert "seller's name" in run_update(exits=1, name="Other").output
    assert "seller's vat_number" in run_update(exits=1, vat_number="399999999700003").output

"""Tests credit notes that an edge unit signs, and notes between an edge unit and the cloud."""

import asyncio

from msgspec.structs import replace

from domain.zatca import invoice_document, rules
from domain.zatca.request import InvoiceRequest
from edge_agent.zatca_unit import signing
from tests.edge_agent.zatca_unit.harness import list_codes, sqlite_only
from tests.support.samples import make_line_item, make_simplified_invoice

pytestmark = sqlite_only


def make_note(number, quantity, original="INV-1"):
    fields = {"invoice_type": "381", "original_invoice_number": original, "reason": "Returned"}
    return make_simplified_invoice(number, line_items=[make_line_item(quantity=quantity)], **fields)


async def test_concurrent_returns_cannot_exceed_the_sale_while_offline(edge_unit):
    await edge_unit.sign_invoice()
    notes = await asyncio.gather(*(edge_unit.post(make_note(f"CN-{index}", 1)) for index in range(4)))

    results = sorted((note["icv"] or 0, list_codes(note["errors"])) for note in notes)
    assert results == [(0, ["EXCEEDS_ORIGINAL"]), (0, ["EXCEEDS_ORIGINAL"]), (2, []), (3, [])]


async def test_a_return_that_release_0_1_signed_counts(edge_unit, monkeypatch):
    with monkeypatch.context() as release_0_1:
        release_0_1.setattr(invoice_document, "_add_request_fields", lambda metadata, *_: metadata)
        release_0_1.setattr(signing, "may_have_references", lambda content: False)
        await edge_unit.sign_invoice()
        await edge_unit.post(make_note("CN-1", 1))

    assert list_codes((await edge_unit.post(make_note("CN-2", 2)))["errors"]) == ["EXCEEDS_ORIGINAL"]
    assert (await edge_unit.post(make_note("CN-3", 1)))["icv"] == 3


async def test_the_cloud_counts_the_notes_of_every_series(harness, open_edge_unit):
    first_unit, second_unit = await open_edge_unit(), await open_edge_unit("till-2")
    await first_unit.sign_invoice()
    await first_unit.post(make_note("CN-1", 1))
    await first_unit.run_sync()
    assert list_codes((await harness.post_invoice(make_note("CN-2", 2)))["errors"]) == ["EXCEEDS_ORIGINAL"]

    # The buyer has this note, so the cloud reports it.
    note = await second_unit.post(make_note("CN-3", 2))
    assert list_codes(note["warnings"]) == ["ORIGINAL_NOT_FOUND"]
    await second_unit.run_sync()
    reported = await second_unit.get(note["id"])
    assert (reported["status"], list_codes(reported["warnings"])) == ("CLEARED", ["EXCEEDS_ORIGINAL"])


async def test_an_export_that_release_0_1_signed_as_simplified_is_reported(edge_unit, monkeypatch):
    validate_invoice = rules.validate_invoice
    with monkeypatch.context() as release_0_1:
        release_0_1.setattr(InvoiceRequest, "effective_subtype", InvoiceRequest.subtype_ignoring_export)
        release_0_1.setattr(
            rules, "validate_invoice", lambda *arguments: replace(validate_invoice(*arguments), errors=[])
        )
        invoice = await edge_unit.sign_invoice(export=True)
    await edge_unit.run_sync()

    repeated = await edge_unit.post(make_simplified_invoice(export=True))
    assert (repeated["status"], repeated["hash"]) == ("CLEARED", invoice["hash"])
    assert (await edge_unit.post(make_simplified_invoice("INV-2", export=True))).status == 422

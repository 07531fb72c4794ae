"""Tests the tax rules through the API and the simulator, and invoices that earlier rules accepted."""

import json
from base64 import b64decode

import pytest
from msgspec.structs import replace

from adapters.transport import HttpResponse
from adapters.zatca import onboarding
from domain.zatca import rules
from domain.zatca.invoice_document import read_complete_metadata
from domain.zatca.metadata import read_invoice_metadata
from domain.zatca.onboarding import OnboardingError
from domain.zatca.request import InvoiceRequest
from fiscalflow.runtime.wiring import create_zatca_client
from services.cpu_pool import MAX_INLINE_LENGTH
from tests.adapters.test_foreign_responses import ScriptedTransport
from tests.domain.zatca.invoices import build_exemption, build_line, build_prepayment, find_texts
from tests.domain.zatca.test_documents import ADVISORY_CODES, KINDS, SIGNABLE_KINDS
from tests.support.harness import TENANT
from tests.support.samples import make_simplified_invoice, make_standard_invoice

pytestmark = pytest.mark.parametrize("store", ["sqlite"], indirect=True)

EXPORT = make_simplified_invoice(
    line_items=[build_line("50000.00", **build_exemption("Z", "VATEX-SA-32"))],
    buyer_name="Sample Trading LLC",
    buyer_address={"street": "Harbour Road", "city": "Dubai", "country": "AE"},
)


def list_codes(diagnostics):
    return [diagnostic["code"] for diagnostic in diagnostics]


async def find_xml_texts(harness, invoice, path):
    return find_texts((await harness.get_invoice(invoice["id"], "/xml")).body, path)


async def test_the_simulator_accepts_every_kind_of_invoice(harness):
    kinds = KINDS | {"a price from .NET": {"line_items": [build_line("0." + "3" * 28)]}}
    for kind, subtype in [*SIGNABLE_KINDS, ("a price from .NET", "standard")]:
        fields = kinds[kind] | {"subtype": subtype, "invoice_number": subtype + kind}
        invoice = await harness.post_invoice(make_standard_invoice() | fields)
        assert invoice["status"] == "CLEARED", invoice.json
        assert set(list_codes(invoice["warnings"])) <= {*ADVISORY_CODES, "ORIGINAL_NOT_FOUND"}, invoice.json


async def test_two_half_advances_may_exceed_the_total_by_their_rounding(harness):
    prepayments = []
    for number in ("ADV-1", "ADV-2"):
        advance = make_standard_invoice(number, invoice_type="386", line_items=[build_line("5595.91")])
        await harness.post_invoice(advance)
        prepayments.append(
            build_prepayment("5595.91", invoice_number=number, invoice_date=advance["invoice_date"])
        )
    invoice = await harness.post_invoice(
        make_standard_invoice(
            line_items=[build_line("11191.82")], prepayments=prepayments, payable_rounding="0.01"
        )
    )

    assert (invoice["status"], invoice["warnings"]) == ("CLEARED", [])
    totals = await find_xml_texts(harness, invoice, "cac:LegalMonetaryTotal/*")
    assert totals == ["11191.82", "11191.82", "12870.59", "12870.60", "0.01", "0.00"]


async def test_an_advance_in_another_category_adds_a_subtotal(harness):
    exemption = build_exemption("E", "VATEX-SA-29")
    advance = make_standard_invoice("ADV-1", invoice_type="386", line_items=[build_line(**exemption)])
    await harness.post_invoice(advance)
    prepayment = build_prepayment("100", invoice_date=advance["invoice_date"], **exemption)
    invoice = await harness.post_invoice(make_standard_invoice(prepayments=[prepayment]))

    assert (invoice["status"], invoice["warnings"]) == ("CLEARED", [])
    assert await find_xml_texts(harness, invoice, "cac:TaxTotal//cac:TaxCategory/cbc:ID") == ["S", "E"]


async def test_an_export_is_standard_by_default_and_is_rejected_as_simplified(harness):
    invoice = await harness.post_invoice(EXPORT)
    simplified = await harness.post_invoice(EXPORT | {"invoice_number": "INV-2", "subtype": "simplified"})

    assert (invoice["subtype"], invoice["authority_status"]) == ("standard", "CLEARED")
    assert await find_xml_texts(harness, invoice, "cbc:InvoiceTypeCode/@name") == ["0100100"]
    assert list_codes(simplified["errors"]) == ["SIMPLIFIED_EXPORT"]
    await harness.assert_finished_once(invoice["id"])


async def test_an_inverted_exchange_rate_is_rejected_and_can_be_corrected(harness):
    request = make_standard_invoice(line_items=[build_line()], currency="USD")
    rejected = await harness.post_invoice(request | {"exchange_rate": "0.2667"})
    assert "pegged at 3.75" in rejected["error_message"]

    corrected = await harness.retry_invoice(rejected["id"], request | {"exchange_rate": "3.75"})
    assert (corrected["tax_in_sar"], corrected["icv"]) == ("56.25", 1)


@pytest.mark.parametrize(
    "body",
    [
        EXPORT,
        make_standard_invoice(currency="USD", exchange_rate="0.2667"),
        make_standard_invoice(invoice_date="2006-01-05T12:00:00"),
    ],
    ids=["export", "exchange rate", "year"],
)
async def test_an_invoice_that_earlier_rules_accepted_is_returned_when_resent(harness, monkeypatch, body):
    validate_invoice = rules.validate_invoice
    with monkeypatch.context() as release_0_1:
        release_0_1.setattr(InvoiceRequest, "effective_subtype", InvoiceRequest.subtype_ignoring_export)
        release_0_1.setattr(
            rules, "validate_invoice", lambda *arguments: replace(validate_invoice(*arguments), errors=[])
        )
        invoice = await harness.post_invoice(body)

    assert (await harness.post_invoice(body)).json == invoice.json
    assert (await harness.send_request("POST", "/api/v1/invoices/validate", body))["valid"]
    await harness.assert_finished_once(invoice["id"])


async def test_a_seller_with_a_long_arabic_name_onboards_and_reports(harness):
    accounts, name = harness.services.accounts, "شركة " * 15 + "نخل."
    (unit,) = await accounts.list_units(TENANT, "SANDBOX")
    unit = replace(unit, seller=unit.seller.model_copy(update={"name": name}))
    client = create_zatca_client(harness.settings, harness.transport)
    credentials = await onboarding.onboard_unit(client, unit, "123345", harness.clock())
    await accounts.save_unit(replace(unit, credentials=credentials))

    invoice = await harness.post_invoice(make_simplified_invoice())
    assert invoice["status"] == "CLEARED"
    assert b64decode(invoice["qr"]).startswith(b"\x01\x81\x8e" + name.encode())


async def test_an_onboarding_error_quotes_the_reason_in_any_structure(harness):
    (unit,) = await harness.services.accounts.list_units(TENANT, "SANDBOX")
    error = {"code": "Invalid-CSR", "message": "Bad subject"}
    for body in (
        {"errorCode": "400", "errorCategory": "Invalid-CSR", "errorMessage": "Bad subject"},
        {"errors": [error]},
        {"errors": ["Invalid-CSR: Bad subject"]},
        {"errors": error},
        {"value": {"errors": [error], "secret": "hidden"}},
        {"validationResults": {"errorMessages": [error]}},
        [error],
        error,
        "Invalid-CSR: Bad subject",
    ):
        encoded = (body if isinstance(body, str) else json.dumps(body)).encode()
        client = create_zatca_client(harness.settings, ScriptedTransport(HttpResponse(400, {}, encoded)))
        with pytest.raises(OnboardingError, match=r"HTTP 400.*: Invalid-CSR: Bad subject\.") as raised:
            await onboarding.submit_csr(client, unit, "123345")
        assert "hidden" not in str(raised.value)


async def test_an_invoice_and_its_list_entry_show_the_buyer(harness):
    invoice = await harness.post_invoice(make_standard_invoice(supply_date="2026-12-01"))
    (listed,) = (await harness.list_invoices())["invoices"]

    expected = {
        "buyer_name": "Sample Stores",
        "buyer_tax_number": "399999999800003",
        "supply_date": "2026-12-01",
    }
    for view in (listed, invoice):
        assert {name: view[name] for name in expected} == expected


async def test_a_large_export_and_its_note_are_checked_in_a_worker_process(harness):
    export = EXPORT | {"line_items": EXPORT["line_items"] * 300}
    note = export | {"invoice_type": "381", "original_invoice_number": "INV-1", "reason": "Returned"}
    assert len(json.dumps(export)) > MAX_INLINE_LENGTH
    bodies = (export, note, note | {"invoice_number": "CN-2", "mode": "PHASE_1"})
    invoices = [await harness.post_invoice(body) for body in bodies]

    assert [invoice["authority_status"] for invoice in invoices] == ["CLEARED", "CLEARED", None]
    assert list_codes(invoices[2]["errors"]) == ["EXCEEDS_ORIGINAL"]
    assert (await harness.post_invoice(export | {"unknown": 1})).status == 422


async def test_format_1_metadata_is_completed_from_the_request(harness):
    note = make_standard_invoice(invoice_type="381", original_invoice_number="INV-0", reason="Returned")
    uow = await harness.services.documents.find_document(TENANT, await harness.enqueue_invoice(note))
    content = uow.document.current.content
    format_1_metadata = {name: content.metadata[name] for name in ("mode", "invoice_type", "subtype")}

    metadata = read_complete_metadata(replace(content, metadata=format_1_metadata))
    assert metadata == read_invoice_metadata(content)
    assert (metadata.buyer_name, metadata.original_invoice_number) == ("Sample Stores", "INV-0")

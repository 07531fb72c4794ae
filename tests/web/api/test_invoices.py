"""Submitting, reading and listing invoices through the API."""

import asyncio
import json
import weakref
from base64 import b64decode

import pytest

from domain.parsing import parse_request
from domain.workflow.events import ChainPinned
from domain.zatca.verification import extract_qr, verify_invoice
from tests.support.harness import OTHER_TENANT, match_commit_with
from tests.support.paths import PROJECT_ROOT
from tests.support.samples import make_line_item, make_simplified_invoice, make_standard_invoice

ASYNC_HEADERS = {"Prefer": "respond-async"}
EXAMPLE_PATHS = sorted((PROJECT_ROOT / "examples").glob("*invoice*.json"))


def decode_qr_tags(qr):
    raw, tags = b64decode(qr), {}
    while raw:
        tags[raw[0]], raw = raw[2 : 2 + raw[1]], raw[2 + raw[1] :]
    return tags


async def test_a_standard_invoice_is_cleared(harness):
    response = await harness.post_invoice(make_standard_invoice())
    invoice, (booking,) = response.json, harness.zatca.ledger()

    assert (response.status, invoice["status"], invoice["authority_status"]) == (200, "CLEARED", "CLEARED")
    assert [invoice[f"total_{name}"] for name in ("tax_exclusive", "tax_amount", "amount")] == [
        "700.00",
        "105.00",
        "805.00",
    ]
    assert all(invoice[name] == booking[name] for name in ("uuid", "icv", "hash"))
    assert invoice["created_at"] <= invoice["submitted_at"] <= invoice["cleared_at"]
    assert (await harness.get_invoice(invoice["id"])).json == invoice


async def test_a_request_is_parsed_once_and_released_after_its_response(harness, monkeypatch):
    weak_references = []

    def parse_and_track(model, text):
        invoice = parse_request(model, text)
        weak_references.append(weakref.ref(invoice))
        return invoice

    monkeypatch.setattr("domain.zatca.request.parse_request", parse_and_track)
    assert (await harness.post_invoice(make_standard_invoice("ONCE")))["status"] == "CLEARED"
    assert [reference() for reference in weak_references] == [None]


async def test_a_simplified_invoice_is_reported_and_its_signed_xml_is_the_legal_xml(harness):
    invoice = await harness.post_invoice(make_simplified_invoice())
    xml = await harness.get_invoice(invoice["id"], "/xml")

    assert (invoice["authority_status"], xml.headers["Content-Type"]) == ("REPORTED", "application/xml")
    assert (verify_invoice(xml.body), extract_qr(xml.body)) == ([], invoice["qr"])
    assert list(decode_qr_tags(invoice["qr"])) == list(range(1, 10))


async def test_a_phase_1_invoice_gets_five_tags_and_makes_no_zatca_call(harness):
    invoice = await harness.post_invoice(
        make_simplified_invoice(mode="PHASE_1", invoice_date="2026-03-01T09:00:00Z")
    )

    assert [value.decode() for value in decode_qr_tags(invoice["qr"]).values()] == [
        "شركة المثال للتجارة",
        "399999999900003",
        "2026-03-01T12:00:00",
        "805.00",
        "105.00",
    ]
    assert (invoice["status"], invoice["icv"], harness.zatca.calls()) == ("CLEARED", None, [])
    assert (await harness.get_invoice(invoice["id"], "/xml")).status == 409


async def test_every_example_clears_without_a_validation_warning(harness):
    invoices = [await harness.post_invoice(example.read_bytes()) for example in EXAMPLE_PATHS]

    assert len(invoices) >= 3
    assert {invoice["status"] for invoice in invoices} == {"CLEARED"}
    # The examples have a fixed date, so the simplified one is reported late.
    assert {warning["code"] for invoice in invoices for warning in invoice["warnings"]} <= {"BR-KSA-98"}


async def test_vat_is_computed_on_the_sum_of_the_lines(harness):
    invoice = await harness.post_invoice(
        make_simplified_invoice(line_items=[make_line_item(quantity=1, unit_price=10.10)] * 3)
    )

    assert (invoice["status"], invoice["total_tax_amount"], invoice["total_amount"]) == (
        "CLEARED",
        "4.55",
        "34.85",
    )


@pytest.mark.parametrize(("price", "net"), [("1.005", "1.01"), ("1.0049999999", "1.00")])
async def test_a_json_number_is_parsed_without_loss_of_precision(harness, price, net):
    body = json.dumps(make_simplified_invoice(line_items=[make_line_item(quantity=1)])).replace(
        '"350.00"', price
    )
    invoice = await harness.post_invoice(body.encode())

    assert invoice["total_tax_exclusive"] == net
    assert f'"unit_price":{price}'.encode() in (await harness.get_invoice(invoice["id"], "/logs")).body


async def test_the_same_content_gives_the_same_invoice_and_other_content_conflicts(harness):
    first = await harness.post_invoice(make_standard_invoice())
    equivalent_request = make_standard_invoice(
        line_items=[make_line_item(quantity="2.0", unit_price=350)], mode="PHASE_2", environment="SANDBOX"
    )
    windows_encoded_body = (
        json.dumps(equivalent_request, indent=2, sort_keys=True).replace("\n", "\r\n").encode("utf-8-sig")
    )
    await harness.run_due_work(days=400)

    assert (await harness.post_invoice(windows_encoded_body)).json == first.json
    assert (
        await harness.post_invoice(make_standard_invoice(line_items=[make_line_item(quantity=3)]))
    ).status == 409
    await harness.assert_finished_once(first["id"])


async def test_numbers_that_look_the_same_are_one_invoice(harness):
    spellings = ["\u0623-1", "\u0627\u0654-1", "\ufeff\u0623-1", " \u0623-1\u200f "]
    (id,) = {(await harness.post_invoice(make_standard_invoice(number)))["id"] for number in spellings}

    assert len((await harness.list_invoices(f"invoice_number={spellings[3]}"))["invoices"]) == 1
    assert (await harness.post_invoice(make_standard_invoice("\u200b"))).status == 422
    await harness.assert_finished_once(id)


async def test_identity_is_tenant_type_and_number(harness):
    note = make_standard_invoice(invoice_type="381", original_invoice_number="INV-1", reason="Returned goods")
    other_key = await harness.add_tenant(OTHER_TENANT)
    invoices = [
        await harness.post_invoice(make_standard_invoice()),
        await harness.post_invoice(note),
        await harness.post_invoice(make_standard_invoice(), key=other_key),
    ]

    assert len({invoice["id"] for invoice in invoices}) == 3
    assert [(invoice["status"], invoice["icv"]) for invoice in invoices] == [
        ("CLEARED", 1),
        ("CLEARED", 2),
        ("CLEARED", 1),
    ]


async def test_concurrent_duplicates_and_invoices_form_one_contiguous_chain(harness):
    responses = await asyncio.gather(
        *(harness.post_invoice(make_standard_invoice(f"INV-{number % 6}")) for number in range(18))
    )

    assert {(response.status, response["status"]) for response in responses} == {(200, "CLEARED")}
    ledger = sorted(harness.zatca.ledger(), key=lambda booking: booking["icv"])
    assert [booking["pih"] for booking in ledger[1:]] == [booking["hash"] for booking in ledger[:-1]]
    assert len(harness.zatca.calls()) == 6
    await harness.assert_finished_once(*{response["id"] for response in responses})


async def test_respond_async_returns_once_the_invoice_is_signed(harness):
    simplified_response, standard_response = (
        await harness.post_invoice(make_simplified_invoice("B2C"), headers=ASYNC_HEADERS),
        await harness.post_invoice(make_standard_invoice("B2B"), headers=ASYNC_HEADERS),
    )

    assert {
        (response.status, response["status"]) for response in (simplified_response, standard_response)
    } == {(202, "PROCESSING")}
    assert simplified_response.headers["Location"].endswith(simplified_response["id"])
    assert (
        extract_qr((await harness.get_invoice(simplified_response["id"], "/xml")).body)
        == simplified_response["qr"]
    )
    assert (
        standard_response["icv"],
        standard_response["qr"],
        (await harness.get_invoice(standard_response["id"], "/xml")).status,
    ) == (2, None, 409)
    assert harness.zatca.calls() == []
    await harness.run_due_work()
    await harness.assert_finished_once(simplified_response["id"], standard_response["id"])


async def test_a_slow_result_returns_202_and_processing_continues(harness):
    harness.settings.verdict_wait_seconds = 0.05
    harness.zatca.inject("delay", seconds=1)
    response = await harness.post_invoice(make_standard_invoice())
    assert response.status == 202
    assert [invoice["id"] for invoice in (await harness.list_invoices())["invoices"]] == [response["id"]]

    await harness.services.documents.background_tasks.drain()
    await harness.assert_finished_once(response["id"])


@pytest.mark.parametrize("headers", [{}, ASYNC_HEADERS])
async def test_a_store_that_fails_gives_503_and_sending_again_is_safe(harness, headers):
    harness.store.intake.inject_fault("add_row")
    harness.store.streams.inject_fault("append_commit", match_commit_with(ChainPinned))

    assert [
        (await harness.post_invoice(make_standard_invoice(), headers=headers)).status for _ in range(2)
    ] == [503, 503]
    await harness.assert_finished_once((await harness.post_invoice(make_standard_invoice()))["id"])


async def test_a_key_is_needed_everywhere_but_for_health(harness):
    paths = (await harness.send_request("GET", "/openapi.json", key=""))["paths"]
    for path, methods in paths.items():
        for method in methods:
            statuses = {
                (await harness.send_request(method, path, key=key)).status for key in ("", "ff_wrong", "ключ")
            }
            assert statuses == ({200} if path == "/health" else {401}), path
    assert (await harness.list_invoices("limit=0", key="")).status == 401


async def test_a_key_belongs_to_one_environment(harness):
    response = await harness.post_invoice(make_standard_invoice(environment="PRODUCTION"))

    assert (response.status, response["detail"][0]["loc"]) == (422, ["body", "environment"])


async def test_an_unknown_unit_is_named(harness):
    invoice = await harness.post_invoice(make_standard_invoice(unit="till-9"))

    assert (invoice["status"], invoice["errors"][0]["field"]) == ("REJECTED", "unit")
    assert (await harness.retry_invoice(invoice["id"], make_standard_invoice(unit="main")))[
        "status"
    ] == "CLEARED"


async def test_listings_filter_and_page_by_the_day_in_riyadh(harness):
    times = ["2026-01-31T20:59:59Z", "2026-01-31T21:00:00Z", "2026-02-01T10:00:00Z", "2026-04-01T10:00:00Z"]
    for number, time in enumerate(times):
        await harness.post_invoice(
            make_standard_invoice(
                f"فاتورة/{number}#?",
                invoice_date=time,
                line_items=[make_line_item(tax_rate=15 - number // 3)],
            )
        )

    async def list_numbers(query):
        numbers, cursor = [], ""
        while cursor is not None:
            page = await harness.list_invoices(f"limit=1&{query}&cursor={cursor}")
            numbers += [int(invoice["invoice_number"][7]) for invoice in page["invoices"]]
            cursor = page["next_cursor"]
        return numbers

    assert await list_numbers("environment=SANDBOX") == [3, 2, 1, 0]
    assert await list_numbers("environment=PRODUCTION") == []
    assert await list_numbers("status=CLEARED") == [2, 1, 0]
    assert await list_numbers("date_from=2026-02-01&date_to=2026-02-01") == [2, 1]
    assert await list_numbers("date_to=2026-01-31") == [0]
    assert await list_numbers("invoice_number=فاتورة/2%23%3F&status=CLEARED") == [2]
    for invalid_query in ("status=DONE", "limit=0", "cursor=abc", "cursor=ф", "date_to=soon", "staus=FAILED"):
        response = await harness.list_invoices(invalid_query)
        assert (response.status, response["detail"][0]["loc"]) == (
            422,
            ["query", invalid_query.split("=")[0]],
        )


async def test_five_thousand_lines_fit(harness):
    lines = [
        make_line_item(name=f"صنف رقم {number} <&>", quantity=1, unit_price="1.01") for number in range(5000)
    ]
    invoice = await harness.post_invoice(make_standard_invoice(line_items=lines))
    await harness.services.documents.background_tasks.drain()

    assert (await harness.get_invoice(invoice["id"]))["total_amount"] == "5807.50"
    assert (await harness.get_invoice(invoice["id"], "/xml")).body.count(b"<cac:InvoiceLine>") == 5000

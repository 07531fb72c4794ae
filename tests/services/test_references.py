"""Tests that notes and prepayments are compared with the stored invoices before they are signed."""

import asyncio
import json
from contextlib import contextmanager
from datetime import datetime, timedelta

import pytest

from domain.workflow.events import ChainPinned, SubmissionPrepared
from domain.zatca import invoice_document
from domain.zatca.fields import RIYADH
from services.invoices import build_invoice_event
from services.references import backfill, route
from tests.domain.zatca.invoices import FOREIGN_BUYER, build_exemption, build_line, build_prepayment
from tests.support.harness import OTHER_TENANT, match_commit_with
from tests.support.samples import ISSUED_AT, make_simplified_invoice, make_standard_invoice

sqlite_only = pytest.mark.parametrize("store", ["sqlite"], indirect=True)

EXPORT_LINE = build_line(**build_exemption("Z", "VATEX-SA-32"))
YESTERDAY = (datetime.fromisoformat(ISSUED_AT) - timedelta(days=1)).isoformat()


def make_invoice(number="INV-1", price="100", **changes):
    return make_standard_invoice(number, line_items=[build_line(price)]) | changes


def make_note(number="CN-1", price="100", original="INV-1", **changes):
    fields = {"invoice_type": "381", "original_invoice_number": original, "reason": "Returned"}
    return make_invoice(number, price, **fields) | changes


def make_final_invoice(number, settled, **changes):
    return (
        make_invoice(number, "1000", prepayments=[build_prepayment(settled, invoice_date=ISSUED_AT)])
        | changes
    )


def summarize_result(invoice):
    """Return the status, followed by the codes of the errors or else the warnings."""
    codes = [diagnostic["code"] for diagnostic in invoice["errors"] or invoice["warnings"]]
    return " ".join([invoice["status"], *codes])


async def post_all(harness, *bodies):
    return [summarize_result(await harness.post_invoice(body)) for body in bodies]


async def get_balance(harness, id):
    """Return the balance, and the number, kind and amount of each note."""
    view = await harness.get_invoice(id)
    return view["balance"], [(note["invoice_number"], note["kind"], note["amount"]) for note in view["notes"]]


def unwrap_route(route):
    return unwrap_route(route.route) if hasattr(route, "route") else route


@contextmanager
def emulate_release_0_1(harness, monkeypatch):
    """Store invoices with format 1 metadata, and without the reference check."""
    routes = {name: unwrap_route(route) for name, route in harness.context.routes.items()}
    with monkeypatch.context() as patch:
        patch.setattr(harness.context, "routes", routes)
        patch.setattr(invoice_document, "_add_request_fields", lambda metadata, *_: metadata)
        yield


@sqlite_only
async def test_a_wrong_credit_note_is_rejected_without_an_icv(harness):
    await post_all(
        harness,
        make_invoice(),
        make_invoice("EXPORT", line_items=[EXPORT_LINE], **FOREIGN_BUYER),
        make_invoice("USD", currency="USD", exchange_rate="3.75"),
        make_invoice("WRONG", total_amount="1.00"),
    )
    cases = [
        ("EXCEEDS_ORIGINAL", {"price": "1000"}),
        ("EXCEEDS_ORIGINAL", {"price": "100.01"}),
        ("EXCEEDS_ORIGINAL", {"price": "1000", "mode": "PHASE_1"}),
        ("EXCEEDS_ORIGINAL", {"price": "1000", "original": "\u200fINV-1"}),
        ("EXCEEDS_ORIGINAL", {"price": "1000", "original": "inv-1"}),
        ("EXCEEDS_ORIGINAL", {"currency": "USD", "exchange_rate": "3.75"}),
        ("EXCEEDS_ORIGINAL", {"price": "29", "currency": "USD", "exchange_rate": "3.75"}),
        ("EXCEEDS_ORIGINAL", {"price": "400", "original": "USD"}),
        ("ORIGINAL_REJECTED", {"original": "WRONG"}),
        ("OTHER_BUYER", {"buyer_tax_number": "399999999700003"}),
        ("RATE_NOT_ON_ORIGINAL", {"original": "EXPORT", **FOREIGN_BUYER}),
        ("BEFORE_ORIGINAL", {"invoice_date": YESTERDAY}),
        ("OTHER_EXCHANGE_RATE", {"original": "USD", "currency": "USD", "exchange_rate": "37.5"}),
        ("OTHER_EXCHANGE_RATE", {"original": "USD", "currency": "USD", "exchange_rate": "5.37"}),
    ]
    notes = [make_note(f"CN-{index}", **changes) for index, (_, changes) in enumerate(cases)]

    assert await post_all(harness, *notes) == [f"REJECTED {code}" for code, _ in cases]
    assert len(await harness.get_chain_entries()) == 3
    assert await post_all(harness, make_note("FULL")) == ["CLEARED"]


async def test_notes_change_the_balance_and_cannot_exceed_it(harness):
    invoice = await harness.post_invoice(make_invoice())
    assert (await harness.get_invoice(invoice["id"])).json == invoice.json
    results = await post_all(harness, make_note("CN-1", "60"), make_note("DN-1", "20", invoice_type="383"))
    excessive = await harness.post_invoice(make_note("CN-2", "61"))

    assert results == ["CLEARED"] * 2
    assert "SAR 69.00 left at 15% after CN-1, DN-1, and this credit is 70.15" in excessive["error_message"]
    assert await get_balance(harness, invoice["id"]) == (
        "69.00",
        [("CN-1", "credit", "69.00"), ("DN-1", "debit", "23.00")],
    )
    corrected = await harness.retry_invoice(excessive["id"], make_note("CN-2", "60", original="DN-1"))
    assert summarize_result(corrected) == "CLEARED"
    assert await post_all(harness, make_note("CN-3", "0.01")) == ["REJECTED EXCEEDS_ORIGINAL"]
    assert (await get_balance(harness, invoice["id"]))[0] == "0.00"


@sqlite_only
@pytest.mark.parametrize(
    ("price", "prices_include_tax"), [("0.335", False), ("10.10", False), ("1.00", True)]
)
async def test_items_can_be_returned_one_at_a_time_despite_rounding(harness, price, prices_include_tax):
    invoice = make_invoice(line_items=[build_line(price, 3)], prices_include_tax=prices_include_tax)
    notes = [make_note(f"CN-{index}", price, prices_include_tax=prices_include_tax) for index in range(4)]

    assert await post_all(harness, invoice, *notes) == [*["CLEARED"] * 4, "REJECTED EXCEEDS_ORIGINAL"]


@sqlite_only
async def test_a_doubtful_note_is_issued_with_a_warning(harness):
    await harness.post_invoice(make_invoice("FOREIGN"), key=await harness.add_tenant(OTHER_TENANT))
    midnight = datetime.fromisoformat(ISSUED_AT).astimezone(RIYADH).strftime("%Y-%m-%dT00:00:00")

    assert await post_all(
        harness,
        make_invoice(),
        make_note("CN-1", "1000", original="FOREIGN"),
        make_note("CN-2", "1", buyer_tax_number=None),
        make_note("CN-3", "1", currency="USD", exchange_rate="3.75"),
        make_note("CN-4", "1", invoice_date=midnight),
    ) == [
        "CLEARED",
        "CLEARED ORIGINAL_NOT_FOUND",
        "CLEARED DIFFERS_FROM_ORIGINAL DIFFERS_FROM_ORIGINAL",
        "CLEARED DIFFERS_FROM_ORIGINAL",
        "CLEARED",
    ]


@sqlite_only
async def test_a_note_counts_against_an_original_that_is_stored_later(harness):
    results = await post_all(harness, make_note("CN-1"), make_invoice(), make_note("CN-2"))

    assert results == ["CLEARED ORIGINAL_NOT_FOUND", "CLEARED", "REJECTED EXCEEDS_ORIGINAL"]


@sqlite_only
async def test_a_note_on_several_invoices_uses_their_balances_in_order(harness):
    first, second = [await harness.post_invoice(make_invoice(number)) for number in ("INV-1", "INV-2")]

    assert await post_all(
        harness,
        make_note("CN-1", "150", original="INV-1, INV-2, INV-1"),
        make_note("CN-2", "51", original="INV-1;INV-2"),
        make_note("CN-3", "500", original="INV-2, OLD-7"),
    ) == ["CLEARED", "REJECTED EXCEEDS_ORIGINAL", "CLEARED ORIGINAL_NOT_FOUND"]
    assert [(await get_balance(harness, invoice["id"]))[0] for invoice in (first, second)] == [
        "0.00",
        "57.50",
    ]


@sqlite_only
@pytest.mark.parametrize("first_original", ["INV-1", "INV-1, INV-2"])
async def test_a_debit_note_on_a_note_is_credited_once(harness, first_original):
    await post_all(
        harness,
        make_invoice(),
        make_invoice("INV-2"),
        make_note("DN-1", original=first_original, invoice_type="383"),
        make_note("DN-2", original="DN-1", invoice_type="383"),
    )

    assert await post_all(
        harness,
        make_note("CN-1", "400", original="INV-1, INV-2"),
        *(make_note(f"CN-{number}", "1", original=number) for number in ("DN-1", "DN-2", "CN-1")),
    ) == ["CLEARED", *["REJECTED EXCEEDS_ORIGINAL"] * 3]


@sqlite_only
async def test_notes_that_refer_to_each_other_have_no_original(harness):
    notes = [make_note(f"CN-{own}", original=f"CN-{other}") for own, other in ((1, 2), (2, 1), (3, 2))]

    assert await post_all(harness, *notes) == ["CLEARED ORIGINAL_NOT_FOUND"] * 3


@sqlite_only
async def test_a_note_may_have_the_rate_of_its_own_day_if_the_currency_floats(harness):
    assert await post_all(
        harness,
        make_invoice(currency="EGP", exchange_rate="0.1214"),
        make_note("CN-1", "50", currency="EGP", exchange_rate="0.0757"),
        make_note("CN-2", "1", currency="EGP", exchange_rate="0.757"),
        make_invoice("CNY", currency="CNY", exchange_rate="0.52"),
        make_note("INVERTED", original="CNY", currency="CNY", exchange_rate="1.92"),
        make_invoice("INV-2", currency="EUR", exchange_rate="4"),
        make_note("CN-3", "420", original="INV-2"),
        make_invoice("INV-3", currency="PLN", exchange_rate="0.97"),
        make_note("CN-4", original="INV-3", currency="PLN", exchange_rate="1.04"),
        make_invoice("INV-4"),
        make_note("CN-5", "26.67", original="INV-4", currency="USD", exchange_rate="3.75"),
    ) == [
        "CLEARED",
        "CLEARED DIFFERS_FROM_ORIGINAL",
        "REJECTED OTHER_EXCHANGE_RATE",
        "CLEARED",
        "REJECTED OTHER_EXCHANGE_RATE",
        *["CLEARED", "CLEARED DIFFERS_FROM_ORIGINAL"] * 3,
    ]


@sqlite_only
async def test_an_advance_is_settled_or_refunded_once(harness):
    advance = await harness.post_invoice(make_invoice("ADV-1", invoice_type="386"))

    assert await post_all(
        harness,
        make_final_invoice("INV-1", "60"),
        make_final_invoice("INV-2", "41"),
        make_final_invoice("INV-3", "10", buyer_tax_number="399999999700003"),
        make_note("CN-1", "40", original="ADV-1"),
        make_final_invoice("INV-4", "1"),
        make_note("CN-2", "1000", prepayments=make_final_invoice("INV-1", "60")["prepayments"]),
        make_final_invoice("INV-5", "50"),
    ) == [
        "CLEARED",
        "REJECTED EXCEEDS_ORIGINAL",
        "REJECTED OTHER_BUYER",
        "CLEARED",
        "REJECTED EXCEEDS_ORIGINAL",
        "CLEARED",
        "CLEARED",
    ]
    balance, notes = await get_balance(harness, advance["id"])
    assert (balance, [kind for _, kind, _ in notes]) == (
        "11.50",
        ["settlement", "credit", "reversal", "settlement"],
    )


async def test_notes_that_race_on_several_instances_do_not_exceed_the_original(harness):
    await harness.post_invoice(make_invoice())
    key = await harness.services.accounts.keys.authenticate(harness.api_key)

    async def submit_on_new_instance(index):
        documents, text = harness.create_worker().documents, json.dumps(make_note(f"CN-{index}", "40"))
        uow = await documents.create_leased_document(*build_invoice_event(key, text, harness.clock()))
        return (await documents.wait_for_result(uow)).document.status

    statuses = await asyncio.gather(*map(submit_on_new_instance, range(6)))

    assert sorted(statuses) == ["CLEARED"] * 2 + ["REJECTED"] * 4
    assert len(await harness.get_chain_entries()) == len(harness.zatca.ledger()) == 3


@sqlite_only
async def test_a_note_that_zatca_rejects_stops_counting_and_is_checked_again_on_retry(harness):
    invoice = await harness.post_invoice(make_invoice())
    harness.zatca.inject("reject")
    rejected = await harness.post_invoice(make_note("CN-1"))

    assert (rejected["status"], await post_all(harness, make_note("CN-2"))) == ("REJECTED", ["CLEARED"])
    assert summarize_result(await harness.retry_invoice(rejected["id"])) == "REJECTED EXCEEDS_ORIGINAL"
    assert await get_balance(harness, invoice["id"]) == ("0.00", [("CN-2", "credit", "115.00")])


@sqlite_only
@pytest.mark.parametrize("crash_before", ["pin", "submission", "response to the claim"])
async def test_a_note_keeps_one_claim_through_a_crash(harness, crash_before):
    invoice = await harness.post_invoice(make_invoice())
    if crash_before == "response to the claim":
        harness.store.records.inject_fault(
            "compare_and_swap", lambda kind, *_: kind == "claims", after_effect=True
        )
    else:
        event_type = ChainPinned if crash_before == "pin" else SubmissionPrepared
        harness.store.streams.inject_fault("append_commit", match_commit_with(event_type))
    assert (await harness.post_invoice(make_note("CN-1"))).status == 503

    assert await post_all(harness, make_note("CN-2")) == ["REJECTED EXCEEDS_ORIGINAL"]
    await harness.run_due_work(minutes=10)
    assert await post_all(harness, make_note("CN-1")) == ["CLEARED"]
    assert await get_balance(harness, invoice["id"]) == ("0.00", [("CN-1", "credit", "115.00")])


@sqlite_only
@pytest.mark.parametrize(
    ("fault", "expected"),
    [(None, "CLEARED"), ("throttle", "CLEARED"), ("reject", "REJECTED ORIGINAL_REJECTED")],
)
async def test_a_note_waits_for_the_result_of_its_original(harness, monkeypatch, fault, expected):
    monkeypatch.setattr(route, "ORIGINAL_POLL_DELAYS_SECONDS", ())
    if fault:
        harness.zatca.inject(fault)
    await harness.enqueue_invoice(make_invoice())
    note = await harness.post_invoice(make_note(), headers={"Prefer": "respond-async"})
    assert (note.status, note["icv"]) == (202, None)

    for _ in range(3):
        await harness.run_due_work(minutes=10)
    assert summarize_result(await harness.get_invoice(note["id"])) == expected


@sqlite_only
async def test_a_simplified_note_is_signed_while_zatca_is_unreachable(harness):
    await harness.stop_authorities()
    await harness.post_invoice(make_simplified_invoice())
    note = make_simplified_invoice(
        "CN-1", invoice_type="381", original_invoice_number="INV-1", reason="Returned"
    )

    assert (await harness.post_invoice(note))["qr"]
    assert await post_all(harness, note | {"invoice_number": "CN-2"}) == ["REJECTED EXCEEDS_ORIGINAL"]


@sqlite_only
async def test_a_note_on_an_original_that_needs_an_operator_is_rejected(harness):
    harness.zatca.inject("status", status=503, body=b"")
    await harness.post_invoice(make_invoice())
    await harness.run_due_work(hours=24)

    assert await post_all(harness, make_invoice(), make_note()) == [
        "FAILED IN_DOUBT",
        "REJECTED ORIGINAL_FAILED",
    ]


@sqlite_only
async def test_a_dry_run_checks_the_balance_and_claims_nothing(harness):
    await harness.post_invoice(make_invoice())
    for price, is_valid in (("100", True), ("101", False)):
        response = await harness.send_request("POST", "/api/v1/invoices/validate", make_note("DRY", price))
        assert response["valid"] is is_valid

    assert await harness.store.records.list_record_keys("claims") == []


@pytest.mark.parametrize("is_read_first", [False, True])
async def test_documents_of_release_0_1_count(harness, monkeypatch, is_read_first):
    monkeypatch.setattr(backfill, "PAGE_SIZE", 2)
    with emulate_release_0_1(harness, monkeypatch):
        invoice = await harness.post_invoice(make_invoice())
        await post_all(
            harness,
            make_note("CN-1", "70"),
            make_note("WRONG", total_amount="1.00"),
            make_invoice("ADV-1", invoice_type="386"),
            make_final_invoice("INV-2", "100"),
        )
    if is_read_first:
        assert await get_balance(harness, invoice["id"]) == ("34.50", [("CN-1", "credit", "80.50")])

    assert await post_all(
        harness,
        make_note("CN-2", "31"),
        make_note("CN-3", "1", buyer_tax_number="399999999700003"),
        make_final_invoice("INV-3", "1"),
        make_note("CN-4", "30"),
    ) == ["REJECTED EXCEEDS_ORIGINAL", "REJECTED OTHER_BUYER", "REJECTED EXCEEDS_ORIGINAL", "CLEARED"]


@sqlite_only
async def test_a_note_that_release_0_1_pinned_before_a_crash_counts_and_is_signed(harness, monkeypatch):
    with emulate_release_0_1(harness, monkeypatch):
        await harness.post_invoice(make_invoice())
        harness.store.streams.inject_fault("append_commit", match_commit_with(SubmissionPrepared))
        assert (await harness.post_invoice(make_note("CN-1", "1000"))).status == 503

    results = await post_all(harness, make_note("CN-2", "1"), make_note("CN-1", "1000"))
    assert results == ["REJECTED EXCEEDS_ORIGINAL", "CLEARED EXCEEDS_ORIGINAL"]


@sqlite_only
async def test_lost_claims_are_restored_from_the_streams(harness):
    invoice = await harness.post_invoice(make_invoice())
    await harness.post_invoice(make_note("CN-1"))
    await harness.store.records.put_record("claims", invoice["id"], b"[]")
    await backfill.restart_backfill(harness.store.records)

    assert await post_all(harness, make_note("CN-2")) == ["REJECTED EXCEEDS_ORIGINAL"]

"""Tests of online sales, which are registered with ATOL Online."""

import json

import pytest

from domain.workflow.circuit_breaker import BreakerState
from domain.workflow.results import AttemptFailure, FailureKind
from tests.support.harness import TENANT
from tests.support.samples import make_sale


@pytest.fixture
async def atol(harness):
    await harness.add_atol_account()
    harness.settings.verdict_wait_seconds = 0.3
    return harness.authorities.atol


async def post_sale(harness, body=None, key="order-17"):
    response = await harness.send_request(
        "POST", "/api/v1/receipts", body or make_sale(), headers={"Idempotency-Key": key}
    )
    await harness.services.documents.background_tasks.drain()
    return response


async def call_receipt_endpoint(harness, receipt, action="", body=None):
    path = f"/api/v1/receipts/{receipt['receipt_id']}{action}"
    response = await harness.send_request("POST" if action else "GET", path, body)
    await harness.services.documents.background_tasks.drain()
    return response


def list_registrations(atol):
    return [call for call in atol.calls() if call["call"] == "register"]


async def test_an_online_sale_is_registered_once_and_gets_its_number_and_sign(harness, atol):
    first = await post_sale(harness)
    receipt, (booking,) = await post_sale(harness), atol.ledger()

    assert (receipt.status, receipt["status"], receipt["receipt_id"]) == (200, "CLEARED", first["receipt_id"])
    for name in ("fiscal_doc_number", "fiscal_sign", "fn_number", "shift_number"):
        assert receipt["fiscal_doc"][name] == booking[name]
    assert receipt["fiscal_doc"]["qr_code_data"].endswith(f"&fp={booking['fiscal_sign']}&n=1")
    assert await harness.get_event_types(receipt["id"]) == [
        *("discovered", "prepared", "started", "submitted", "pollrequested", "terminal", "completed")
    ]
    assert (await harness.send_request("GET", "/api/v1/receipts"))["receipts"] == [receipt.json]
    assert (await post_sale(harness, make_sale(pos_id="WEB"))).status == 409
    assert (await post_sale(harness, key="")).status == 422


@pytest.mark.parametrize(("payment", "internet"), [("card", True), ("cash", None)])
async def test_an_online_sale_without_cash_is_marked_as_paid_on_the_internet(
    harness, atol, payment, internet
):
    receipt = await post_sale(harness, make_sale(payments=[{"type": payment, "amount": 240}]))
    uow = await harness.services.documents.find_document(TENANT, receipt["id"])

    assert receipt["status"] == "CLEARED"
    assert json.loads(uow.document.current.submission.payload)["receipt"].get("internet") is internet


async def test_refunds_change_fractional_quantities_and_every_vat_rate_pass_atol_validation(harness, atol):
    rates = ["none", 0, 5, 7, 10, 20, 22, "5/105", "7/107", "10/110", "20/120", "22/122"]
    items = [
        {"name": "Сыр «Горный» ☕", "price": "10.05", "quantity": "0.5", "total": "5.03", "vat_rate": rate}
        for rate in rates
    ]
    payments = [{"type": "card", "amount": 10}, {"type": "cash", "amount": 100}]
    await post_sale(
        harness, make_sale(items=items, payments=payments, cashier="Кассир 1", buyer_contact="+79990000000")
    )
    await post_sale(harness, make_sale(type="refund", buyer_contact="buyer@example.com"), "refund-17")

    assert [(booking["operation"], str(booking["total"])) for booking in atol.ledger()] == [
        ("sell", "60.36"),
        ("sell_refund", "240.00"),
    ]


async def test_a_lost_response_and_an_expired_token_lead_to_the_same_id_and_one_document(harness, atol):
    atol.inject("lose_answer")
    receipt = await post_sale(harness)
    await harness.run_due_work(hours=25)

    assert [call["status"] for call in list_registrations(atol)] == [None, 401, 400]
    assert {booking["external_id"] for booking in atol.ledger()} == {f"{receipt['id']}-1"}
    assert (await call_receipt_endpoint(harness, receipt))["fiscal_doc"]["fiscal_sign"] == atol.ledger()[0][
        "fiscal_sign"
    ]


async def test_a_bad_request_after_a_lost_response_is_not_a_rejection(harness, atol):
    atol.inject("lose_answer")
    atol.inject("error", code=40)
    receipt = await post_sale(harness)
    await harness.run_due_work(seconds=3)
    assert (await call_receipt_endpoint(harness, receipt))["status"] == "FAILED"

    await call_receipt_endpoint(harness, receipt, "/retry")
    assert ((await call_receipt_endpoint(harness, receipt))["status"], len(atol.ledger())) == ("CLEARED", 1)


async def test_a_change_of_group_does_not_move_a_receipt_that_may_be_registered(harness, atol):
    atol.inject("lose_answer")
    receipt = await post_sale(harness)
    await harness.add_atol_account(group="another")
    await harness.run_due_work(seconds=10)

    assert ((await call_receipt_endpoint(harness, receipt))["status"], len(atol.ledger())) == ("CLEARED", 1)


async def test_a_slow_register_is_polled_without_new_events_or_registrations(harness, atol):
    atol.inject("slow", polls=2)
    atol.inject("down", on="report")
    receipt = await post_sale(harness)
    assert receipt.status == 202
    for _ in range(3):
        assert (await harness.get_event_types(receipt["id"]))[-1] == "pollrequested"
        await harness.run_due_work(minutes=6)

    assert ((await call_receipt_endpoint(harness, receipt))["status"], len(list_registrations(atol))) == (
        "CLEARED",
        1,
    )


async def test_polls_respect_the_account_rate_limit(harness, atol):
    await harness.add_atol_account(reports_per_second=0.01)
    receipts = [await post_sale(harness, key=f"order-{number}") for number in range(3)]
    assert [(await call_receipt_endpoint(harness, receipt))["status"] for receipt in receipts] == [
        "CLEARED",
        "PROCESSING",
        "PROCESSING",
    ]

    for _ in range(2):
        await harness.run_due_work(seconds=101)
    assert {(await call_receipt_endpoint(harness, receipt))["status"] for receipt in receipts} == {"CLEARED"}


async def test_a_skipped_poll_does_not_close_the_breaker(harness, atol):
    await harness.add_atol_account(reports_per_second=0.0001)
    atol.inject("down", on="report")
    await post_sale(harness)
    breaker = harness.services.documents.context.get_breaker(f"atol:{TENANT}:SANDBOX")
    account_failure = AttemptFailure(FailureKind.ACCOUNT, "Refused", False)
    breaker.record_result("another document", account_failure, harness.services.documents.context.clock())
    for _ in range(3):
        await harness.run_due_work(minutes=6)

    assert len([call for call in atol.calls() if call["call"] == "report"]) == 1
    assert breaker.get_state(harness.services.documents.context.clock()) is not BreakerState.CLOSED


async def test_only_a_job_that_expired_unprocessed_gets_a_new_id(harness, atol):
    atol.inject("queue_timeout")
    receipt = await call_receipt_endpoint(harness, await post_sale(harness))

    assert (receipt["status"], receipt["revision"]) == ("CLEARED", 2)
    assert [booking["external_id"] for booking in atol.ledger()] == [f"{receipt['id']}-2"]


@pytest.mark.parametrize(("fault", "code"), [("error", 32), ("agent_fail", 2003)])
async def test_a_rejected_receipt_can_be_retried(harness, atol, fault, code):
    atol.inject(fault, code=code)
    receipt = await call_receipt_endpoint(harness, await post_sale(harness))
    assert (receipt["status"], receipt["errors"][0]["code"].endswith(str(code))) == ("REJECTED", True)

    await call_receipt_endpoint(harness, receipt, "/retry")
    assert ((await call_receipt_endpoint(harness, receipt))["status"], len(atol.ledger())) == ("CLEARED", 1)


async def test_a_register_failure_reported_by_the_agent_cannot_be_retried(harness, atol):
    atol.inject("agent_fail", code=2004)
    receipt = await call_receipt_endpoint(harness, await post_sale(harness))
    assert (receipt["in_doubt"], (await call_receipt_endpoint(harness, receipt, "/retry")).status) == (
        True,
        409,
    )


@pytest.mark.parametrize("booked", [False, True])
async def test_a_register_failure_requires_an_operator_decision(harness, atol, booked):
    atol.inject("driver_fail", booked=booked)
    receipt = await call_receipt_endpoint(harness, await post_sale(harness))
    assert (receipt["in_doubt"], (await call_receipt_endpoint(harness, receipt, "/retry")).status) == (
        True,
        409,
    )

    await call_receipt_endpoint(
        harness, receipt, "/decision", {"booked": booked, "by": "the accountant", "reason": "per the OFD"}
    )
    assert ((await call_receipt_endpoint(harness, receipt))["status"], len(atol.ledger())) == ("CLEARED", 1)


async def test_a_wrong_password_pauses_the_account_and_is_never_shown(harness, atol, caplog):
    await harness.add_atol_account(password="not-the-password")
    receipt = await call_receipt_endpoint(harness, await post_sale(harness))
    assert "credentials" in receipt["error_message"]
    assert "not-the-password" not in caplog.text + repr(
        await harness.store.streams.load_commits(receipt["id"])
    )

    await harness.add_atol_account()
    await harness.run_due_work(days=40)
    assert (await call_receipt_endpoint(harness, receipt))["status"] == "CLEARED"

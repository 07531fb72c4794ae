"""Retrying failed invoices and correcting rejected invoices through the API."""

import asyncio
import json

import pytest
from msgspec.structs import replace

from domain.workflow.events import RejectionDismissed, RequestRetried, RequestRevised
from services.documents import build_intake_row
from services.invoices import build_invoice_event
from tests.support.harness import OTHER_TENANT, TENANT, match_commit_with
from tests.support.samples import make_line_item, make_simplified_invoice, make_standard_invoice


async def create_failed_invoice(harness, request=None):
    harness.zatca.inject("drop")
    return (await harness.post_invoice(request or make_standard_invoice())).json


async def create_rejected_invoice(harness, request=None):
    harness.zatca.inject("reject")
    return (await harness.post_invoice(request or make_standard_invoice())).json


async def get_log_summary(harness, id):
    logs = (await harness.get_invoice(id, "/logs"))["logs"]
    return [(entry["action"], entry["previous_status"], entry["status"]) for entry in logs]


async def test_a_network_failure_is_retried_with_the_same_bytes_on_the_same_record(harness):
    before = await create_failed_invoice(harness)
    assert "connection broke" in before["error_message"]
    after = await harness.retry_invoice(before["id"])

    assert (after.status, after["status"], after["success"], after["error_message"]) == (
        200,
        "CLEARED",
        True,
        None,
    )
    assert all(after[name] == before[name] for name in ("id", "uuid", "icv", "hash"))
    assert (await harness.list_invoices())["invoices"] == [after.json]
    await harness.assert_finished_once(before["id"])


async def test_the_log_holds_the_retry_and_each_result(harness):
    id = (await create_failed_invoice(harness))["id"]
    invoice = await harness.retry_invoice(id)

    assert await get_log_summary(harness, id) == [
        (None, None, "ERROR"),
        ("RETRY", "FAILED", "SUBMITTED"),
        (None, None, "CLEARED"),
    ]
    error, retry, result = (await harness.get_invoice(id, "/logs"))["logs"]
    payload = make_standard_invoice(mode="PHASE_2", environment="SANDBOX")
    assert [entry["request_payload"] for entry in (error, retry, result)] == [payload] * 3
    assert error["submitted_at"] < retry["submitted_at"] < result["submitted_at"] < result["cleared_at"]
    assert (error["cleared_at"], retry["generated_xml"]) == (None, None)
    assert invoice["hash"] in result["generated_xml"]
    assert result["zatca_response"]["clearanceStatus"] == "CLEARED"
    assert "previous_status" not in invoice.json


async def test_a_rejection_is_corrected_under_a_new_number(harness):
    first = await create_rejected_invoice(harness)
    second = await harness.post_invoice(make_standard_invoice("INV-2"))

    assert (first["status"], first["success"]) == ("REJECTED", False)
    assert first["errors"][0]["code"] in first["error_message"]
    assert (second["status"], second["icv"], harness.zatca.ledger()[0]["pih"]) == (
        "CLEARED",
        2,
        first["hash"],
    )


async def test_a_correction_keeps_its_number_and_time_and_gets_the_next_chain_entry(harness):
    await harness.post_invoice(make_standard_invoice("INV-1"))
    await harness.post_invoice(make_standard_invoice("INV-2"))
    third = await create_rejected_invoice(harness, make_standard_invoice("INV-3"))
    fourth = await harness.post_invoice(make_standard_invoice("INV-4"))
    corrected = make_standard_invoice(
        "INV-3", buyer_name="Sample Stores Company", invoice_date=harness.clock().isoformat()
    )
    fifth = await harness.retry_invoice(third["id"], corrected)

    assert (third["icv"], fifth["icv"], fifth["status"], fifth["revision"]) == (3, 5, "CLEARED", 2)
    assert fifth["uuid"] != third["uuid"]
    assert harness.zatca.ledger()[-1]["pih"] == fourth["hash"]
    assert [warning["code"] for warning in fifth["warnings"]] == ["ISSUE_TIME_KEPT"]
    old_entry, retry, new_entry = (await harness.get_invoice(third["id"], "/logs"))["logs"]
    assert (old_entry["status"], retry["previous_status"]) == ("REJECTED", "REJECTED")
    assert third["hash"] in old_entry["generated_xml"]
    assert "Sample Stores Company" in new_entry["generated_xml"]
    issue_time = f"<cbc:IssueTime>{third['invoice_date'][11:19]}<"
    assert issue_time in old_entry["generated_xml"]
    assert issue_time in new_entry["generated_xml"]
    for content in (make_standard_invoice("INV-3"), corrected):
        assert (await harness.post_invoice(content)).json == fifth.json


async def test_a_rejection_is_retried_from_the_stored_request(harness):
    before = await create_rejected_invoice(harness)
    after = await harness.retry_invoice(before["id"])

    assert (after["icv"], after["total_amount"]) == (2, before["total_amount"])
    await harness.assert_finished_once(before["id"])


async def test_a_validation_failure_uses_no_icv_and_can_be_corrected(harness):
    before = await harness.post_invoice(
        make_standard_invoice(line_items=[make_line_item(tax_rate=14)], invoice_date="2099-01-01T10:00:00")
    )
    assert (before.status, before["status"], before["icv"]) == (200, "REJECTED", None)
    assert {error["field"] for error in before["errors"]} == {"line_items.0.tax_rate", "invoice_date"}
    assert (await harness.retry_invoice(before["id"]))["status"] == "REJECTED"

    after = await harness.retry_invoice(before["id"], make_standard_invoice())
    assert (after["status"], after["icv"], after["errors"]) == ("CLEARED", 1, [])
    assert (await harness.list_invoices())["invoices"] == [after.json]


@pytest.mark.parametrize("broken_name", ["prepare_invoice", "build_document_body"])
async def test_a_system_error_returns_500_and_a_retry_succeeds_once_it_is_fixed(
    harness, monkeypatch, broken_name
):
    with monkeypatch.context() as patch:
        patch.setattr(f"adapters.zatca.routes.{broken_name}", lambda *_: 1 / 0)
        id = (await harness.post_invoice(make_standard_invoice()))["id"]
        response = await harness.retry_invoice(id)

    invoice = await harness.get_invoice(id)
    assert (response.status, invoice["status"]) == (500, "FAILED")
    assert "ZeroDivisionError" in invoice["error_message"]
    assert (await get_log_summary(harness, id))[1:] == [
        ("RETRY", "FAILED", "SUBMITTED"),
        (None, None, "ERROR"),
    ]
    await harness.retry_invoice(id)
    await harness.assert_finished_once(id)


async def test_only_failed_and_rejected_invoices_can_be_retried(harness):
    ids = {
        "CLEARED": (await harness.post_invoice(make_standard_invoice("CLEARED")))["id"],
        "PROCESSING": (
            await harness.post_invoice(
                make_standard_invoice("PROCESSING"), headers={"Prefer": "respond-async"}
            )
        )["id"],
        "CREATED": await harness.enqueue_invoice(make_standard_invoice("CREATED")),
    }
    for status, id in ids.items():
        response = await harness.retry_invoice(id)
        assert (response.status, response["detail"]) == (
            400,
            f"Cannot retry invoice {status}: Status is {status}. "
            "Only FAILED or REJECTED invoices can be retried.",
        )


async def test_another_tenants_invoice_is_not_found(harness):
    id = (await create_failed_invoice(harness))["id"]
    keys = [
        await harness.add_tenant(OTHER_TENANT),
        await harness.services.accounts.keys.issue_key(TENANT, "SIMULATION"),
    ]

    for key, requested_id in [*((key, id) for key in keys), (harness.api_key, "42")]:
        responses = [await harness.retry_invoice(requested_id, key=key)]
        responses += [
            await harness.get_invoice(requested_id, part, key=key)
            for part in ("", "/xml", "/logs", "/events")
        ]
        assert {(response.status, response["detail"]) for response in responses} == {
            (404, f"Invoice {requested_id} not found or access denied")
        }
    assert [(await harness.list_invoices(key=key))["invoices"] for key in keys] == [[], []]


async def test_a_stored_request_that_cannot_be_read_gives_400(harness):
    key = await harness.services.accounts.keys.authenticate(harness.api_key)
    id, discovered = build_invoice_event(key, json.dumps(make_standard_invoice()), harness.clock())
    await harness.store.intake.add_row(
        build_intake_row(id, replace(discovered, content=replace(discovered.content, request="")))
    )
    await harness.run_due_work()
    response = await harness.retry_invoice(id)

    assert (response.status, response["detail"]) == (
        400,
        "Cannot retry invoice INV-1: Original request payload not found in audit logs.",
    )
    assert (await harness.get_invoice(id, "/logs"))["logs"][0]["request_payload"] is None


async def test_a_retry_runs_in_the_invoices_own_mode_and_environment(harness):
    id = (
        await harness.post_invoice(
            make_simplified_invoice(mode="PHASE_1", line_items=[make_line_item(tax_rate=14)])
        )
    )["id"]
    invoice = await harness.retry_invoice(
        id, make_simplified_invoice(mode="PHASE_2", environment="PRODUCTION")
    )

    payload = (await harness.get_invoice(id, "/logs"))["logs"][1]["request_payload"]
    assert (invoice["status"], harness.zatca.calls()) == ("CLEARED", [])
    assert {(view["mode"], view["environment"]) for view in (invoice, payload)} == {("PHASE_1", "SANDBOX")}


async def test_a_dismissed_rejection_is_not_retried(harness):
    id = (await create_rejected_invoice(harness))["id"]
    documents = harness.services.documents
    dismissal = RejectionDismissed(at=harness.clock(), by="on call", reason="replaced by INV-2")
    await documents.execute_command(await documents.find_document(TENANT, id), [dismissal])

    assert ((await harness.retry_invoice(id)).status, harness.count_bookings()) == (409, {})


async def test_a_failed_invoice_cannot_be_corrected_as_it_may_be_booked(harness):
    id = (await create_failed_invoice(harness))["id"]
    response = await harness.retry_invoice(id, make_standard_invoice(buyer_name="Another Store"))

    assert (response.status, len(harness.zatca.calls())) == (400, 1)
    assert "Only REJECTED invoices can be corrected" in response["detail"]


@pytest.mark.parametrize("change", [{"invoice_number": "INV-2"}, {"invoice_type": "386"}, {"discont": 1}])
async def test_a_correction_must_be_the_same_invoice(harness, change):
    id = (await create_rejected_invoice(harness))["id"]
    response = await harness.retry_invoice(id, make_standard_invoice(**change))

    assert (response.status, response["detail"][0]["loc"]) == (422, ["body", *change])
    assert await get_log_summary(harness, id) == [(None, None, "REJECTED")]


@pytest.mark.parametrize("create_invoice", [create_failed_invoice, create_rejected_invoice])
async def test_only_one_of_several_concurrent_retries_is_applied(harness, create_invoice):
    id = (await create_invoice(harness))["id"]
    responses = await asyncio.gather(*(harness.retry_invoice(id) for _ in range(6)))

    assert sorted(response.status for response in responses) == [200] + [400] * 5
    assert [action for action, _, _ in await get_log_summary(harness, id)] == [None, "RETRY", None]
    await harness.assert_finished_once(id)


@pytest.mark.parametrize(
    ("create_invoice", "event"),
    [(create_failed_invoice, RequestRetried), (create_rejected_invoice, RequestRevised)],
)
async def test_a_retry_stored_only_in_the_intake_row_is_executed_by_discovery(harness, create_invoice, event):
    id = (await create_invoice(harness))["id"]
    harness.store.streams.inject_fault("append_commit", match_commit_with(event))
    assert (await harness.retry_invoice(id)).status == 503
    assert (await harness.retry_invoice(id)).status == 400

    await harness.run_due_work(seconds=91)
    assert [action for action, _, _ in await get_log_summary(harness, id)] == [None, "RETRY", None]
    await harness.assert_finished_once(id)

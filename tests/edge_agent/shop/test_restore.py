"""Tests that a buffer restored from a backup signs no sale twice and does not block new sales."""

import shutil
from dataclasses import replace
from datetime import timedelta

import pytest

from domain.errors import CommandError
from edge_agent.register import Register
from edge_agent.storage import operator_actions
from edge_agent.storage.buffer import BUFFER_FILE
from services.maintenance.verify import verify_store
from simulators.register import RegisterFaultKind
from tests.domain.russia.sales import build_payments, build_resolved_sale, build_sale_item
from tests.edge_agent.shop.harness import list_cloud_receipts
from tests.edge_agent.shop.test_cloud_signer import run_sync_rounds
from tests.edge_agent.shop.test_commands import run_edge_command


def build_sale_fields(amount):
    return {"items": [build_sale_item(amount)], "payments": build_payments(card=amount)}


async def enqueue_sales(shop, *amounts):
    return [(await shop.enqueue_sale(**build_sale_fields(amount))).id for amount in amounts]


async def copy_buffer_to_backup(shop):
    await shop.close()
    shutil.copy(shop.directory / BUFFER_FILE, shop.directory / "backup")
    await shop.restart()


async def restore_buffer(shop):
    await shop.close()
    shutil.copy(shop.directory / "backup", shop.directory / BUFFER_FILE)
    await shop.restart()


async def sign_sale_externally(shop, amount):
    async def discard_intent(intent):
        pass

    await Register(shop.port).sign(build_resolved_sale(**build_sale_fields(amount)), discard_intent)


def list_fiscal_states(shop, ids):
    return [shop.get_receipt(id)["fiscal_state"] for id in ids]


def list_signed_amounts(shop):
    return [receipt.total // 100 for receipt in shop.simulator.receipts]


async def test_sales_signed_after_the_backup_are_held_and_matched_to_their_documents(online_shop, harness):
    shop, data_flags = online_shop, ("--data", online_shop.directory)
    await shop.sign_sale(**build_sale_fields(5))
    ids = await enqueue_sales(shop, 10, 20, 10)
    await copy_buffer_to_backup(shop)
    await shop.agent.register.z_report()
    await sign_sale_externally(shop, 77)
    await shop.sign_sale(**build_sale_fields(10))
    await shop.run_sync()
    signatures = [shop.get_receipt(id)["fiscal_doc"] for id in ids]

    await restore_buffer(shop)
    assert (await shop.sign_sale(**build_sale_fields(30)))["status"] == "printed"
    await shop.restart()
    await shop.agent.signing_worker.run_cycle()
    assert (list_fiscal_states(shop, ids), list(shop.alerts)) == (["in_doubt"] * 3, ["sales_held"])
    assert (
        "likely to be document 7" in (await run_edge_command("sales", "list", *data_flags))[1].splitlines()[0]
    )

    assert await run_edge_command("sales", "signed", ids[0], "--note", "restored", *data_flags) == (
        0,
        "Recorded as signed.\n",
    )
    assert await run_edge_command("sales", "signed", "--all", "--note", "restored", *data_flags) == (
        0,
        "Recorded as signed: 2\n",
    )
    await shop.agent.signing_worker.run_cycle()
    await shop.run_sync()
    assert [shop.get_receipt(id)["fiscal_doc"] for id in ids] == signatures
    assert (list_signed_amounts(shop), shop.alerts, shop.buffer_status["pending"]) == (
        [5, 77, 10, 20, 10, 10, 30],
        {},
        0,
    )

    # The last two sales have one sequence number, and the cloud keeps both.
    await harness.run_due_work()
    receipts = (await harness.send_request("GET", "/api/v1/receipts"))["receipts"]
    assert sorted(receipt["sequence"] for receipt in receipts) == [1, 2, 3, 4, 5, 5]
    assert (await verify_store(harness.store, harness.clock())).errors == []


@pytest.mark.parametrize("signed_count", range(5))
@pytest.mark.parametrize(
    "close_fault", [None, RegisterFaultKind.POWER_CUT_BEFORE, RegisterFaultKind.POWER_CUT_AFTER]
)
async def test_each_sale_gets_one_receipt_for_any_number_signed_after_the_backup(
    shop, close_fault, signed_count
):
    await shop.sign_sale(**build_sale_fields(5))
    ids = await enqueue_sales(shop, 10, 20, 30, 20)
    if close_fault:
        shop.inject_fault(close_fault, seconds=100)
        await shop.agent.signing_worker.run_cycle()
        shop.advance_clock(seconds=100)
    await copy_buffer_to_backup(shop)
    for id in ids[signed_count:]:
        await shop.buffer.update_receipt(shop.buffer.find_by_id(id), "intent IS NULL", "fiscal = 'refused'")
    await shop.agent.signing_worker.run_cycle()

    await restore_buffer(shop)
    await shop.agent.signing_worker.run_cycle()
    await operator_actions.mark_held_signed(shop.buffer, "restored")
    await operator_actions.mark_held_unsigned(shop.buffer, "not at the OFD")
    await shop.restart()
    await shop.agent.signing_worker.run_cycle()
    assert sorted(list_signed_amounts(shop)) == [5, 10, 20, 20, 30]
    assert (
        sorted(shop.get_receipt(id)["fiscal_doc"].fiscal_doc_number for id in ids)
        == shop.document_numbers[1:]
    )


async def test_a_backup_made_during_a_close_does_not_block_new_sales(shop):
    (id,) = await enqueue_sales(shop, 10)
    shop.inject_fault(RegisterFaultKind.POWER_CUT_AFTER, seconds=100)
    await shop.agent.signing_worker.run_cycle()
    await copy_buffer_to_backup(shop)
    shop.advance_clock(seconds=100)
    await shop.sign_sale(**build_sale_fields(10))
    await restore_buffer(shop)
    assert (await shop.sign_sale(**build_sale_fields(20)))["status"] == "printed"
    assert (list_fiscal_states(shop, [id]), list(shop.alerts), list_signed_amounts(shop)) == (
        ["in_doubt"],
        ["sale_in_doubt"],
        [10, 10, 20],
    )


async def test_a_released_sale_with_an_interrupted_close_is_recovered_before_the_next(shop):
    await shop.sign_sale(**build_sale_fields(5))
    ids = await enqueue_sales(shop, 10)
    await sign_sale_externally(shop, 10)
    await shop.restart()
    await shop.agent.signing_worker.run_cycle()
    await operator_actions.mark_held_unsigned(shop.buffer, "never restored")
    shop.inject_fault(RegisterFaultKind.POWER_CUT_AFTER, seconds=100)
    await shop.agent.signing_worker.run_cycle()
    shop.advance_clock(seconds=100)
    await shop.sign_sale(**build_sale_fields(10))
    assert (list_fiscal_states(shop, ids), list_signed_amounts(shop)) == (["signed"], [5, 10, 10, 10])


async def test_a_sale_with_the_amount_of_a_dismissed_sale_is_also_held(shop):
    await shop.sign_sale(**build_sale_fields(5))
    ids = await enqueue_sales(shop, 10, 10)
    await copy_buffer_to_backup(shop)
    await operator_actions.dismiss_sale(shop.buffer, ids[0], "rung twice")
    await shop.agent.signing_worker.run_cycle()
    await restore_buffer(shop)
    await shop.agent.signing_worker.run_cycle()
    assert (list_fiscal_states(shop, ids), list_signed_amounts(shop)) == (["in_doubt"] * 2, [5, 10])


async def test_a_resend_is_held_although_its_receipt_seems_a_waiting_sales(shop):
    await shop.sign_sale(**build_sale_fields(5))
    (id,) = await enqueue_sales(shop, 10)
    await copy_buffer_to_backup(shop)
    await operator_actions.dismiss_sale(shop.buffer, id, "rung twice")
    await shop.sign_sale("resent", **build_sale_fields(10))
    await restore_buffer(shop)
    await shop.sign_sale("resent", **build_sale_fields(10))
    assert list_signed_amounts(shop) == [5, 10]


def build_manual_document(document):
    return operator_actions.ManualFiscalDocument(
        document.number, document.sign, document.signed_at, 1, None, None, document.drive_serial, 1
    )


async def test_a_document_that_an_operator_assigned_holds_no_other_sale(shop):
    await shop.sign_sale(**build_sale_fields(5))
    ids = await enqueue_sales(shop, 10, 10)
    shop.inject_fault(RegisterFaultKind.POWER_CUT_AFTER, seconds=100)
    await shop.agent.signing_worker.run_cycle()
    await operator_actions.mark_signed(
        shop.buffer, ids[0], build_manual_document(shop.simulator.receipts[1]), "on the paper"
    )
    shop.advance_clock(seconds=100)
    await shop.restart()
    await shop.agent.signing_worker.run_cycle()
    assert (list_signed_amounts(shop), shop.alerts) == ([5, 10, 10], {})


async def test_a_sale_made_after_the_restore_is_given_no_older_receipt(shop):
    shop.host_skew = timedelta(hours=3)
    await shop.sign_sale(**build_sale_fields(5))
    (old_id,) = await enqueue_sales(shop, 10)
    await copy_buffer_to_backup(shop)
    await shop.sign_sale(**build_sale_fields(10))
    shop.advance_clock(minutes=30)
    await restore_buffer(shop)
    (new_id,) = await enqueue_sales(shop, 10)
    await shop.restart()
    await shop.agent.signing_worker.run_cycle()
    await operator_actions.mark_held_signed(shop.buffer, "restored")
    assert list_fiscal_states(shop, [old_id, new_id]) == ["signed", "in_doubt"]
    await operator_actions.mark_held_unsigned(shop.buffer, "not at the OFD")
    await shop.agent.signing_worker.run_cycle()
    assert list_signed_amounts(shop) == [5, 10, 10, 10]


async def test_one_receipt_never_counts_for_two_sales(shop):
    await shop.sign_sale(**build_sale_fields(5))
    first, second = await enqueue_sales(shop, 10, 10)
    await copy_buffer_to_backup(shop)
    await operator_actions.dismiss_sale(shop.buffer, first, "rung twice")
    await shop.agent.signing_worker.run_cycle()
    await restore_buffer(shop)
    await shop.agent.signing_worker.run_cycle()

    manual_document = build_manual_document(shop.simulator.receipts[1])
    await operator_actions.mark_signed(shop.buffer, second, manual_document, "at the OFD")
    assert await operator_actions.mark_held_signed(shop.buffer, "restored") == 0
    with pytest.raises(CommandError, match=f"belongs to receipt {second}"):
        await operator_actions.mark_signed(shop.buffer, first, manual_document, "a slip")
    assert list_fiscal_states(shop, [first, second]) == ["in_doubt", "signed"]


async def test_a_reinstalled_shop_may_use_an_old_key_for_another_sale(open_shop, harness):
    await harness.add_atol_account()
    shop = await open_shop(harness, has_register=False)
    await shop.enqueue_sale("1")
    await run_sync_rounds(shop, harness)
    await shop.close()
    (shop.directory / BUFFER_FILE).unlink()
    await shop.restart()
    await shop.enqueue_sale("1", **build_sale_fields(77))
    await run_sync_rounds(shop, harness)
    assert len(harness.authorities.atol.ledger()) == 2


async def test_a_copy_from_before_the_first_signature_is_held(shop):
    ids = await enqueue_sales(shop, 10)
    await copy_buffer_to_backup(shop)
    await shop.agent.signing_worker.run_cycle()
    await shop.agent.register.z_report()
    shop.advance_clock(days=3)
    await restore_buffer(shop)
    await shop.agent.signing_worker.run_cycle()
    assert (list_fiscal_states(shop, ids), list_signed_amounts(shop)) == (["in_doubt"], [10])


async def test_a_sale_is_held_if_the_archive_search_reaches_its_limit(shop, monkeypatch):
    monkeypatch.setattr("edge_agent.workers.reconciliation._MAX_OTHER_DOCUMENTS", 1)
    await shop.sign_sale(**build_sale_fields(5))
    ids = await enqueue_sales(shop, 10)
    await copy_buffer_to_backup(shop)
    for amount in (1, 2):
        await sign_sale_externally(shop, amount)
    await shop.agent.signing_worker.run_cycle()
    await restore_buffer(shop)
    await shop.agent.signing_worker.run_cycle()
    assert "Documents 6 to 6" in shop.get_receipt(ids[0])["message"]
    assert list_signed_amounts(shop) == [5, 1, 2, 10]


async def test_a_crash_at_the_close_holds_nothing(shop):
    await enqueue_sales(shop, 10, 10, 10)
    shop.inject_fault(RegisterFaultKind.POWER_CUT_AFTER, seconds=100, skip=1)
    await shop.agent.signing_worker.run_cycle()
    await shop.restart()
    await shop.agent.signing_worker.run_cycle()
    assert list(shop.alerts) == ["register_timeout"]
    shop.advance_clock(seconds=100)
    await shop.agent.signing_worker.run_cycle()
    assert (list_signed_amounts(shop), shop.alerts) == ([10, 10, 10], {})


async def test_reports_and_another_programs_receipts_hold_only_a_sale_of_their_amount(shop):
    await sign_sale_externally(shop, 10)
    shop.advance_clock(hours=2)
    await shop.agent.signing_worker.run_cycle()
    await operator_actions.mark_held_unsigned(shop.buffer, "A new installation")
    await enqueue_sales(shop, 10)
    await shop.restart()
    await shop.agent.signing_worker.run_cycle()

    ids = await enqueue_sales(shop, 20, 10)
    await sign_sale_externally(shop, 20)
    await shop.agent.register.z_report()
    await shop.restart()
    await shop.agent.signing_worker.run_cycle()
    assert list_fiscal_states(shop, ids) == ["in_doubt", "signed"]

    released = await run_edge_command(
        "sales", "unsigned", "--all", "--note", "never restored", "--data", shop.directory
    )
    await sign_sale_externally(shop, 20)
    await shop.agent.signing_worker.run_cycle()
    assert released == (0, "Queued for signing: 1\n")
    assert (list_signed_amounts(shop), shop.alerts) == ([10, 10, 20, 10, 20, 20], {})


async def test_a_drive_that_is_changed_under_a_running_agent_holds_nothing(shop):
    await shop.sign_sale(**build_sale_fields(5))
    await enqueue_sales(shop, 10)
    shop.machine.model = replace(shop.machine.model, drive_serial="9999078900000002")
    await shop.agent.signing_worker.run_cycle()
    await enqueue_sales(shop, 20)
    await shop.restart()
    await shop.agent.signing_worker.run_cycle()
    assert (list_signed_amounts(shop), shop.alerts) == ([5, 10, 20], {})


async def test_a_sale_that_a_removed_drive_may_have_signed_is_held_without_blocking_others(shop):
    await shop.sign_sale(**build_sale_fields(5))
    (id,) = await enqueue_sales(shop, 10)
    await copy_buffer_to_backup(shop)
    await shop.agent.signing_worker.run_cycle()
    doc = shop.get_receipt(id)["fiscal_doc"]
    shop.machine.model = replace(shop.machine.model, drive_serial="9999078900000002")
    await restore_buffer(shop)
    assert (
        "has left the register"
        in (await shop.sign_sale(**build_sale_fields(20)) and shop.get_receipt(id))["message"]
    )
    assert (await operator_actions.mark_held_signed(shop.buffer, "restored"), list_signed_amounts(shop)) == (
        0,
        [5, 10, 20],
    )

    with pytest.raises(CommandError, match="no likely document"):
        await operator_actions.mark_signed(shop.buffer, id, None, "a guess")
    arguments = ("sales", "signed", id, "--note", "at the OFD", "--data", shop.directory, "--number", 4)
    assert (await run_edge_command(*arguments))[0] == 2
    arguments += ("--sign", doc.fiscal_sign, "--time", f"{doc.fiscal_datetime:%d.%m.%y %H:%M}")
    assert "give --fn-number" in (await run_edge_command(*arguments))[1]
    arguments += ("--fn-number", doc.fn_number, "--shift-number", 1, "--receipt-number", 2)
    await run_edge_command(*arguments)
    assert (shop.get_receipt(id)["fiscal_doc"], shop.alerts) == (doc, {})


async def test_the_cloud_signs_restored_and_resent_sales_once(open_shop, harness):
    await harness.add_atol_account()
    shop = await open_shop(harness, has_register=False)
    await shop.enqueue_sale("in the copy")
    await copy_buffer_to_backup(shop)
    later_receipt = await shop.enqueue_sale("later")
    await run_sync_rounds(shop, harness)
    await restore_buffer(shop)
    assert (await shop.enqueue_sale("later")).id == later_receipt.id
    await run_sync_rounds(shop, harness)

    booked_signs = [booking["fiscal_sign"] for booking in harness.authorities.atol.ledger()]
    assert sorted(
        shop.get_receipt(id)["fiscal_doc"].fiscal_sign for id in await list_cloud_receipts(harness)
    ) == sorted(booked_signs)
    assert len(booked_signs) == 2


async def test_the_cloud_detects_a_second_signature_of_a_sale_missing_from_the_backup(open_shop, harness):
    shop = await open_shop(harness, max_attempts=1)
    await copy_buffer_to_backup(shop)
    await shop.sign_sale("later")
    await shop.run_sync()
    await restore_buffer(shop)
    repeated = await shop.sign_sale("later")
    await operator_actions.mark_unsigned(shop.buffer, repeated["receipt_id"], "a wrong decision")
    await shop.agent.signing_worker.run_cycle()
    await shop.run_sync()
    assert "signature" in shop.get_receipt(repeated["receipt_id"])["last_error"]
    assert list(shop.alerts) == ["dead_letters"]

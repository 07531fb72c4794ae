"""Tests of webhook delivery, retries and the destination filter."""

import socket
from base64 import b64encode
from contextlib import aclosing
from datetime import UTC, datetime
from ipaddress import ip_network

import pytest
from standardwebhooks import Webhook

from adapters.transport import TransportError
from adapters.transport.webhook_client import WebhookClient
from adapters.webhook_route import DestinationFilter, build_signed_headers
from services.accounts import WebhookConfig, WebhookEndpoint
from services.maintenance.table_restore import TableRestore
from tests.support.harness import TENANT
from tests.support.receiver import run_webhook_receiver
from tests.support.samples import make_line_item, make_sale, make_standard_invoice

SECRET = "whsec_" + b64encode(b"s" * 32).decode()


async def add_endpoint(harness, url):
    await harness.services.accounts.save_account(
        TENANT, "SANDBOX", WebhookConfig((WebhookEndpoint("e1", url, SECRET),))
    )


@pytest.fixture
async def receiver(harness):
    harness.settings.webhook_networks = (ip_network("127.0.0.1/32"),)
    harness.services = harness.create_worker()
    with run_webhook_receiver() as receiver:
        await add_endpoint(harness, receiver.url)
        yield receiver


async def list_deliveries(harness):
    return (await harness.send_request("GET", "/api/v1/webhooks/deliveries"))["deliveries"]


async def test_each_outcome_and_retry_is_delivered_once_with_a_valid_signature(harness, receiver):
    await harness.add_atol_account()
    harness.zatca.inject("drop")
    id = (await harness.post_invoice(make_standard_invoice()))["id"]
    cleared = await harness.retry_invoice(id)
    await harness.post_invoice(make_standard_invoice("INV-2", line_items=[make_line_item(tax_rate=14)]))
    await harness.send_request(
        "POST", "/api/v1/receipts", make_sale(), headers={"Idempotency-Key": "order-1"}
    )
    await harness.run_due_work()
    await harness.reset_intake_row(id)
    await harness.run_due_work()

    payloads = [Webhook(SECRET).verify(body, headers) for headers, body in receiver.requests]
    assert sorted((payload["type"], payload["data"]["status"]) for payload in payloads) == [
        ("invoice.cleared", "CLEARED"),
        ("invoice.failed", "FAILED"),
        ("invoice.rejected", "REJECTED"),
        ("invoice.retry_completed", "CLEARED"),
        ("invoice.retry_started", "PROCESSING"),
        ("receipt.cleared", "CLEARED"),
    ]
    assert (
        next(payload["data"] for payload in payloads if payload["type"] == "invoice.cleared") == cleared.json
    )
    assert len({headers["webhook-id"] for headers, _ in receiver.requests}) == 6


def test_headers_match_the_standard_webhooks_test_vector():
    """The other tests verify with the library that signs, so they would miss a defect in it."""
    secret, message_id = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw", "msg_p5jXN8AQM9LWM0D4loKWxJek"
    now = datetime.fromtimestamp(1614265330.9, UTC)

    assert build_signed_headers(secret, message_id, now, b'{"test": 2432232314}') == {
        "Content-Type": "application/json",
        "webhook-id": message_id,
        "webhook-timestamp": "1614265330",
        "webhook-signature": "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE=",
    }


async def test_outage_produces_one_failure_webhook(harness, receiver):
    harness.zatca.inject("down", times=3)
    await harness.post_invoice(make_standard_invoice())
    for _ in range(4):
        await harness.run_due_work(minutes=1)

    assert [delivery["type"] for delivery in await list_deliveries(harness)] == [
        "invoice.cleared",
        "invoice.failed",
    ]


async def test_failing_endpoint_gets_the_same_message_again_and_blocks_no_document(harness, receiver):
    receiver.statuses += [500, 302]
    id = (await harness.post_invoice(make_standard_invoice()))["id"]
    await harness.run_due_work()
    await harness.assert_finished_once(id)
    for _ in range(3):
        await harness.run_due_work(minutes=10)

    assert len(receiver.requests) == 3
    assert len({(headers["webhook-id"], body) for headers, body in receiver.requests}) == 1
    assert [delivery["status"] for delivery in await list_deliveries(harness)] == ["CLEARED"]


async def test_delivery_expires_after_three_days_and_fourteen_attempts(harness, receiver):
    receiver.statuses += [500] * 20
    await harness.post_invoice(make_standard_invoice())
    for _ in range(16):
        await harness.run_due_work(days=1)

    assert ([delivery["status"] for delivery in await list_deliveries(harness)], len(receiver.requests)) == (
        ["REJECTED"],
        14,
    )


@pytest.mark.parametrize(
    ("removed_ids", "expected_status", "expected_request_count"),
    [((), "CLEARED", 2), (("e1",), "REJECTED", 1)],
)
async def test_a_delivery_waits_for_a_missing_endpoint_unless_it_was_removed(
    harness, receiver, removed_ids, expected_status, expected_request_count
):
    receiver.statuses += [500]
    await harness.post_invoice(make_standard_invoice())
    await harness.run_due_work()
    await harness.services.accounts.save_account(TENANT, "SANDBOX", WebhookConfig((), removed_ids))
    await harness.run_due_work(minutes=10)
    await add_endpoint(harness, receiver.url)
    await harness.run_due_work(minutes=10)

    assert [delivery["status"] for delivery in await list_deliveries(harness)] == [expected_status]
    assert len(receiver.requests) == expected_request_count


async def test_a_table_restore_enqueues_the_events_from_while_the_endpoint_was_missing(harness, receiver):
    await harness.post_invoice(make_standard_invoice("INV-1"))
    await harness.run_due_work()
    await harness.services.accounts.save_account(TENANT, "SANDBOX", WebhookConfig())
    await harness.post_invoice(make_standard_invoice("INV-2"))
    await harness.run_due_work()
    await add_endpoint(harness, receiver.url)

    await TableRestore(harness.services).restore_tables()
    await harness.run_due_work()

    payloads = [Webhook(SECRET).verify(body, headers) for headers, body in receiver.requests]
    assert [payload["data"]["invoice_number"] for payload in payloads] == ["INV-1", "INV-2"]


async def test_a_clock_jump_of_days_neither_ends_nor_delays_a_delivery(harness, receiver):
    receiver.statuses += [500] * 2
    await harness.post_invoice(make_standard_invoice())
    for minutes in (0, 5 * 24 * 60, 10):
        await harness.run_due_work(minutes=minutes)

    assert [delivery["status"] for delivery in await list_deliveries(harness)] == ["CLEARED"]


@pytest.mark.parametrize("is_write_applied", [False, True])
async def test_a_documents_row_closes_only_after_its_delivery_is_stored(harness, receiver, is_write_applied):
    harness.store.intake.inject_fault(
        "add_row", lambda row: b"invoice.cleared" in row.command, after_effect=is_write_applied
    )
    id = (await harness.post_invoice(make_standard_invoice()))["id"]
    assert (await harness.get_intake_row(id)).is_open
    for _ in range(2):
        await harness.run_due_work(seconds=91)

    assert len(receiver.requests) == 1
    await harness.assert_finished_once(id)


async def test_a_private_destination_is_refused_by_default_and_its_url_is_not_stored(harness, caplog):
    with run_webhook_receiver() as receiver:
        await add_endpoint(harness, f"{receiver.url}/secret-token")
        await harness.post_invoice(make_standard_invoice())
        await harness.run_due_work()

    (delivery,) = await list_deliveries(harness)
    assert (receiver.requests, "not an allowed destination" in delivery["error_message"]) == ([], True)
    assert "webhook_networks" in delivery["error_message"]
    stored = repr(await harness.store.streams.load_commits(delivery["id"])) + caplog.text
    assert ("secret-token" in stored, SECRET in stored) == (False, False)


def test_only_public_addresses_are_allowed():
    private_addresses = [
        "10.0.0.1",
        "192.168.1.1",
        "100.64.0.1",
        "169.254.1.1",
        "0.0.0.0",
        "224.0.0.1",
        "168.63.129.16",
    ]
    private_addresses += ["::1", "fe80::1", "fd00::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::"]

    assert list(filter(DestinationFilter((), allow_public=True), [*private_addresses, "93.184.215.14"])) == [
        "93.184.215.14"
    ]
    assert list(
        filter(
            DestinationFilter((ip_network("10.0.0.0/8"),), allow_public=False), ["10.0.0.1", "93.184.215.14"]
        )
    ) == ["10.0.0.1"]


async def test_handshake_timeout_means_the_request_did_not_arrive():
    destinations = DestinationFilter((ip_network("127.0.0.0/8"),), True)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with aclosing(WebhookClient()) as client:
            with pytest.raises(TransportError, match="could not connect") as raised:
                await client.post(
                    f"https://127.0.0.1:{listener.getsockname()[1]}", {}, b"{}", 0.4, destinations
                )
    assert not raised.value.may_have_arrived


async def test_destination_filter_checks_the_resolved_address():
    class Resolver:
        async def resolve(self, host, port, family):
            return [
                {
                    "hostname": host,
                    "host": "127.0.0.1",
                    "port": port,
                    "family": socket.AF_INET,
                    "proto": 0,
                    "flags": 0,
                }
            ]

    with run_webhook_receiver() as receiver:
        async with aclosing(WebhookClient(Resolver())) as client:
            url = receiver.url.replace("127.0.0.1", "hooks.example")
            with pytest.raises(TransportError, match="not an allowed destination"):
                await client.post(url, {}, b"{}", 5, DestinationFilter((), allow_public=True))
            assert receiver.requests == []
            assert (
                await client.post(url, {}, b"{}", 5, DestinationFilter((ip_network("127.0.0.0/8"),), True))
                == 204
            )

"""Tests the POS API over a real socket."""

import asyncio
import json
import logging
from uuid import UUID

import pytest
from prometheus_client.parser import text_string_to_metric_families

from domain.russia import ShopSettings
from edge_agent.api.authentication import AuthMiddleware, is_trusted_caller
from edge_agent.storage.buffer import MAX_POS_LABELS
from edge_agent.timing import Timing
from simulators.register import DriveDocumentType
from tests.domain.russia.sales import TEA_ITEM, build_payments, build_sale_item, build_sale_json
from tests.edge_agent.shop.harness import raise_connection_error, wait_until

TOKEN = "a-token-for-the-tills"


def parse_samples(response):
    families = text_string_to_metric_families(response.body.decode())
    return [sample for family in families for sample in family.samples]


def get_metric_value(response, name, **labels):
    (value,) = [
        sample.value
        for sample in parse_samples(response)
        if (sample.name, sample.labels) == (name, {"pos_id": "POS-001"} | labels)
    ]
    return value


class BlockingPort:
    """A port that blocks every transfer until `released` is set."""

    def __init__(self, port):
        self.port, self.released = port, asyncio.Event()

    async def transfer(self, data, timeout_s):
        await self.released.wait()
        return await self.port.transfer(data, timeout_s)


async def test_a_sale_is_signed_and_its_key_always_returns_the_same_receipt(shop):
    async with shop.serve_api() as pos:
        first, *concurrent_responses = await asyncio.gather(*(pos.post_sale("k") for _ in range(8)))
        conflicting = await pos.post_sale("k", build_sale_json(pos_id="POS-002"))
        record = await pos.get(f"/v1/kkt/receipt/{first['receipt_id'].upper()}")
        assert (await pos.get("/v1/kkt/receipt/nothing")).status == 404
    shop.settings = ShopSettings()
    await shop.restart()
    async with shop.serve_api() as pos:
        equivalent = await pos.post_sale("k", build_sale_json(items=[TEA_ITEM | {"price": 120}]))
        assert (await pos.post_sale("new")).status == 422

    (signed,) = shop.simulator.receipts
    doc = first["fiscal_doc"]
    assert (first.status, first["status"], UUID(first["receipt_id"]).version) == (200, "printed", 4)
    assert (doc["fiscal_doc_number"], doc["fiscal_sign"], doc["total"]) == (3, str(signed.sign), 240)
    assert [response.json for response in (*concurrent_responses, equivalent)] == [first.json] * 8
    assert conflicting.status == 409
    assert [event["type"] for event in record["events"]] == ["receipt_added", "receipt_signed"]
    assert record["sale"]["items"][0]["name"] == "Чай"


async def test_bad_input_names_its_field_and_stores_nothing(shop):
    async with shop.serve_api() as pos:
        for key, sale, field in [
            ("", build_sale_json(), "Idempotency-Key"),
            ("k" * 256, build_sale_json(), "Idempotency-Key"),
            ("k", build_sale_json(items=[TEA_ITEM | {"mark_code": "0104"}]), "mark_code"),
            ("k", build_sale_json(items=[TEA_ITEM | {"vat_rate": None}]), "vat_rate"),
            ("k", build_sale_json(items=[TEA_ITEM | {"name": "Чай \ud800"}]), "name"),
            ("k", build_sale_json(coupon=5), "coupon"),
            ("k", json.dumps(build_sale_json(), ensure_ascii=False).encode("cp1251"), "body"),
        ]:
            response = await pos.post_sale(key, sale)
            assert (response.status, response["detail"][0]["loc"][-1]) == (422, field)
        assert (await pos.get("/v1/kkt/buffer/status"))["total_receipts"] == 0
        assert (await pos.post_sale("k", b"\xef\xbb\xbf" + json.dumps(build_sale_json()).encode()))[
            "status"
        ] == "printed"
        assert "Sale" in (await pos.get("/openapi.json"))["components"]["schemas"]


async def test_a_register_that_times_out_raises_an_alert_and_signs_once_when_it_returns(
    open_shop, harness, caplog
):
    shop, sleep_durations = await open_shop(harness, sync_seconds=0.02), []

    async def sleep(seconds):
        sleep_durations.append(seconds)
        await asyncio.sleep(0.05 if 9 < seconds <= 10 else seconds)

    shop.port, shop.timing = BlockingPort(shop.port), Timing(shop.timing.now, sleep)
    await shop.restart()
    async with shop.serve_api() as pos:
        async_response = await pos.post_sale(Prefer="respond-async")
        assert 9.5 not in sleep_durations
        response = await pos.post_sale()
        health, metrics = await pos.get("/v1/health"), await pos.get("/metrics")
        path = f"/v1/kkt/receipt/{response['receipt_id']}"
        await pos.poll_until(path, lambda record: record["sync_status"] == "synced")
        unsigned = await harness.send_request("GET", f"/api/v1/receipts/{response['receipt_id']}")

        shop.port.released.set()
        signed_record = await pos.poll_until(
            path, lambda r: (r["status"], r["sync_status"]) == ("printed", "synced")
        )
        await pos.poll_until("/v1/health", lambda health: health["status"] == "healthy")

    assert 9.5 in sleep_durations
    assert [
        (response.status, response["status"], response["fiscal_doc"])
        for response in (async_response, response)
    ] == [(200, "buffered", None)] * 2
    assert health["status"] == "degraded"
    assert "register_timeout" in [alert["code"] for alert in health["alerts"]]
    assert get_metric_value(metrics, "kkt_alerts_total", priority="P2", alert="register_timeout") == 1
    assert [r.levelno for r in caplog.records if "P2 alert register_timeout" in r.message] == [logging.ERROR]
    assert (unsigned["total"], unsigned["fiscal_doc"]) == ("240.00", None)
    assert shop.document_numbers == [signed_record["fiscal_doc"]["fiscal_doc_number"]]
    assert (await harness.send_request("GET", f"/api/v1/receipts/{response['receipt_id']}"))["fiscal_doc"]


async def test_the_response_states_immediately_why_a_sale_is_not_signed(shop):
    async with shop.serve_api() as pos, asyncio.timeout(5):
        shop.machine.run_out_of_paper()
        buffered = await pos.post_sale()
        shop.machine.load_paper()
        repeated = await pos.post_sale()
        shop.machine.model = type(shop.machine.model)(new_vat_rates="refused")
        refused = await pos.post_sale("other")

    assert (buffered["status"], repeated["status"], repeated["receipt_id"]) == (
        "buffered",
        "printed",
        buffered["receipt_id"],
    )
    assert "out of paper" in buffered["message"]
    assert (refused.status, refused["status"], refused["fiscal_doc"]) == (200, "refused", None)
    assert len(shop.document_numbers) == 1


async def test_a_full_disk_refuses_new_sales_and_still_answers_old_ones(shop):
    async with shop.serve_api() as pos:
        first = await pos.post_sale("first")
        await shop.database.execute("PRAGMA max_page_count = 1")
        large_sale = build_sale_json(items=[build_sale_item("1.00")] * 100, payments=build_payments(card=100))
        refused, health = await pos.post_sale("large", large_sale), await pos.get("/v1/health")
        assert (await pos.post_sale("first")).json == first.json

        await shop.database.execute("PRAGMA max_page_count = 100000")
        assert (await pos.post_sale("large", large_sale))["status"] == "printed"
        assert (await pos.get("/v1/health"))["status"] == "healthy"

    assert (refused.status, health.status, health["status"]) == (503, 503, "unhealthy")
    assert "disk is full" in refused["detail"]
    assert (len(shop.document_numbers), shop.buffer_status["total_receipts"]) == (2, 2)
    assert shop.database.read("SELECT sequence FROM events WHERE type = 'receipt_added'") == [(1,), (2,)]


async def test_reports_count_the_sales_accepted_before_them(shop):
    await asyncio.gather(*(shop.enqueue_sale() for _ in range(20)))
    async with shop.serve_api() as pos:
        closed, repeated = await pos.post("z_report"), await pos.post("z_report")
        assert (await pos.post("x_report")).status == 200
        shop.simulator.plugged_in = False
        timed_out = await pos.post("z_report")

    assert (closed["shift"]["receipts"], closed["unsigned"], repeated.json) == (20, 0, closed.json)
    assert (shop.simulator.documents[-1].kind, shop.machine.x_report_count) == (
        DriveDocumentType.SHIFT_CLOSE,
        1,
    )
    assert (timed_out.status, "does not respond" in timed_out["detail"]) == (503, True)


async def test_the_four_metrics_and_the_status_during_an_outage(online_shop):
    online_shop.transport.fault = raise_connection_error
    await online_shop.sign_sales(3)
    await online_shop.sign_sale(pos_id='till "2"\\')
    for _ in range(5):
        await online_shop.run_sync(seconds=20)
    await online_shop.agent.register_monitor.run_cycle()
    async with online_shop.serve_api() as pos:
        metrics, status = await pos.get("/metrics"), await pos.get("/v1/kkt/buffer/status")
        health, sync = await pos.get("/v1/health"), await pos.post("buffer/sync")

    assert get_metric_value(metrics, "kkt_buffer_size") == 3
    assert get_metric_value(metrics, "kkt_buffer_size", pos_id='till "2"\\') == 1
    assert get_metric_value(metrics, "kkt_circuit_breaker_state") == 1
    assert get_metric_value(metrics, "kkt_dlq_size") == 0
    assert get_metric_value(metrics, "kkt_sync_duration_seconds_bucket", le="+Inf") == 5
    assert get_metric_value(metrics, "kkt_oldest_unsent_age_seconds") == pytest.approx(100, abs=1)
    assert get_metric_value(metrics, "kkt_fiscal_drive_days_left") > 1000
    assert (status["pending"], status["current_queued"], status["network_status"]) == (4, 4, "offline")
    assert (health["status"], health["components"]["circuit_breaker"]["state"]) == ("degraded", "OPEN")
    assert (sync.status, sync["status"], sync["skipped"], online_shop.transport.call_count) == (
        202,
        "skipped",
        4,
        5,
    )


async def test_pos_ids_beyond_the_limit_share_one_label(shop):
    await asyncio.gather(
        *(shop.enqueue_sale(pos_id=f"session-{index}") for index in range(MAX_POS_LABELS + 5))
    )
    await shop.restart()
    await shop.enqueue_sale(pos_id="one more")
    async with shop.serve_api() as pos:
        metrics = await pos.get("/metrics")
    assert len({sample.labels["pos_id"] for sample in parse_samples(metrics)}) == MAX_POS_LABELS + 1
    assert get_metric_value(metrics, "kkt_buffer_size", pos_id="other") == 6


async def test_a_shop_with_no_register_gets_number_and_sign_from_the_cloud(open_shop, harness):
    await harness.add_atol_account()
    shop = await open_shop(harness, has_register=False, sync_seconds=0.01)
    async with shop.serve_api() as pos:
        sale_task = asyncio.create_task(pos.post_sale())
        await wait_until(lambda: shop.buffer_status["synced"])
        while not sale_task.done():
            shop.advance_clock(seconds=5)
            await harness.run_due_work(seconds=5)
            await asyncio.sleep(0.01)
        assert (await pos.post("z_report")).status == 409

    response, (booking,) = await sale_task, harness.authorities.atol.ledger()
    assert (response["status"], response["paper"]) == ("printed", None)
    for name in ("fiscal_doc_number", "fiscal_sign"):
        assert response["fiscal_doc"][name] == booking[name]
    assert shop.list_event_types(response["receipt_id"]) == [
        "receipt_added",
        "receipt_synced",
        "receipt_signed",
    ]


async def test_other_origins_cannot_print_or_close_a_shift(shop):
    allowed_origin = "https://pos.example.com"
    async with shop.serve_api(origins=[allowed_origin]) as pos:
        for headers in (
            {"Origin": "https://evil.example"},
            {"Origin": "null"},
            {"Origin": f"{allowed_origin}.evil.example"},
            {"Host": "evil.example"},
            {"Host": "127.0.0.1.evil.example:8000"},
        ):
            responses = await pos.post_sale(**headers), await pos.post("z_report", **headers)
            assert [response.status for response in (*responses, await pos.get("/metrics", **headers))] == [
                403
            ] * 3
        assert len(shop.simulator.documents) == 1

        preflight_headers = {
            "Access_Control_Request_Method": "POST",
            "Access_Control_Request_Headers": "idempotency-key",
        }
        preflight = await pos.send_request(
            "OPTIONS", "/v1/kkt/receipt", Origin=allowed_origin, **preflight_headers
        )
        allowed = await pos.post_sale(Origin=allowed_origin, Host="localhost:8000")
    assert (preflight.status, allowed["status"]) == (200, "printed")
    assert allowed.headers["Access-Control-Allow-Origin"] == allowed_origin


async def test_every_route_except_health_requires_the_token(shop):
    async with shop.serve_api(TOKEN) as pos:
        assert (await pos.post_sale()).status == 401
        assert (await pos.get("/metrics", Authorization="Bearer ключ")).status == 401
        assert (await pos.get("/v1/health")).status == 200
        valid_headers = {"Authorization": f"Bearer {TOKEN}", "Host": "shop-pc:8000"}
        assert (await pos.post_sale(**valid_headers, Origin="https://evil.example")).status == 403
        assert (await pos.post_sale(**valid_headers))["status"] == "printed"


async def test_health_gives_a_remote_caller_without_the_token_only_the_status(shop):
    async with shop.serve_api(TOKEN) as pos:
        for headers in ({"Host": "shop-pc:8000"}, {"X_Forwarded_For": "192.0.2.7"}):
            assert json.loads((await pos.get("/v1/health", **headers)).body) == {"status": "healthy"}
            assert (await pos.get("/v1/health", Authorization=f"Bearer {TOKEN}", **headers))["components"]
        assert (await pos.get("/v1/health"))["components"]


@pytest.mark.parametrize(("client_host", "is_trusted"), [("127.0.0.1", True), ("192.0.2.7", False)])
async def test_a_loopback_host_header_does_not_make_a_remote_caller_trusted(client_host, is_trusted):
    async def ignore_request(*_):
        pass

    scope = {"path": "/v1/health", "headers": [(b"host", b"localhost")], "client": (client_host, 5000)}
    await AuthMiddleware(ignore_request, TOKEN, ())(scope, None, None)
    assert is_trusted_caller(scope) is is_trusted

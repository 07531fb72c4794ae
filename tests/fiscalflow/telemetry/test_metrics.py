"""Tests a host's GET /metrics."""

import stat
from functools import partial
from uuid import UUID

import pytest
from prometheus_client.parser import text_string_to_metric_families

from domain.edge_protocol import HEARTBEAT_PATH
from fiscalflow.runtime.metrics_route import TOKEN_FILE, add_metrics_route, render_metrics
from tests.support.harness import TENANT
from tests.support.samples import ISSUED_AT, make_simplified_invoice, make_standard_invoice

ROUTE_LABELS = {"route": "zatca.phase2"}
TENANT_LABELS = {"tenant": TENANT, "environment": "SANDBOX"}

on_sqlite = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


class MetricSamples:
    def __init__(self, text):
        self.samples = [
            sample for family in text_string_to_metric_families(text) for sample in family.samples
        ]

    def __call__(self, name, **labels):
        return sum(s.value for s in self.samples if (s.name, s.labels) == (f"fiscalflow_{name}", labels))


def install_metrics_route(harness, directory, *, sandbox=False, host="127.0.0.1"):
    settings = harness.settings.model_copy(update={"data": directory, "host": host})
    add_metrics_route(
        harness.app, partial(render_metrics, harness.services, directory), settings, sandbox=sandbox
    )


@pytest.fixture
def scrape_metrics(harness, tmp_path):
    install_metrics_route(harness, tmp_path)
    headers = {"Authorization": f"Bearer {(tmp_path / TOKEN_FILE).read_text()}"}

    async def fetch_samples():
        return MetricSamples(
            (await harness.send_request("GET", "/metrics", key="", headers=headers)).body.decode()
        )

    return fetch_samples


@on_sqlite
async def test_each_event_counts_once_and_no_label_comes_from_the_request(harness, scrape_metrics):
    before = await scrape_metrics()
    for _ in range(2):
        await harness.post_invoice(make_standard_invoice("INV-1"))
    harness.zatca.inject("reject")
    await harness.post_invoice(make_standard_invoice("INV-2"))
    harness.zatca.inject("down")
    await harness.post_invoice(make_standard_invoice("INV-3"))
    await harness.run_due_work(minutes=1)
    await harness.get_invoice("chosen-by-the-caller")
    await harness.send_request("GET", "/chosen-by-the-caller")
    after = await scrape_metrics()

    def get_increase(name, **labels):
        return after(name, **labels) - before(name, **labels)

    assert get_increase("documents_received_total", **ROUTE_LABELS) == 3
    assert get_increase("documents_completed_total", outcome="accepted", **ROUTE_LABELS) == 2
    assert get_increase("documents_completed_total", outcome="rejected", **ROUTE_LABELS) == 1
    assert (
        get_increase("attempts_failed_total", **ROUTE_LABELS),
        get_increase("send_seconds_count", **ROUTE_LABELS),
    ) == (1, 4)
    assert 60 <= get_increase("document_seconds_sum", **ROUTE_LABELS) < 120
    assert get_increase("http_request_seconds_count", route="/api/v1/invoices") == 4
    assert (get_increase("http_responses_total", status="4xx"), get_increase("discovery_sweeps_total")) == (
        2,
        1,
    )
    assert "chosen" not in str(after.samples)


async def test_store_metrics_show_what_needs_an_operator(harness, scrape_metrics):
    harness.zatca.inject("reject")
    await harness.post_invoice(make_standard_invoice("INV-1"))
    harness.zatca.inject("down")
    await harness.post_invoice(make_simplified_invoice("INV-2"))
    heartbeat = {
        "installation": str(UUID(int=1)),
        "sent_at": ISSUED_AT,
        "last_sequence": 9,
        "synced_through": 5,
    }
    heartbeat |= {"backlog": 4, "dead_letters": 2, "health": "degraded", "register": "ready"}
    await harness.send_request("POST", HEARTBEAT_PATH, heartbeat, await harness.add_device())
    harness.clock.advance(hours=21)
    samples = await scrape_metrics()

    assert samples("documents", kind="invoice", state="rejected", **TENANT_LABELS) == 1
    assert (
        samples("outage_documents", kind="invoice", **TENANT_LABELS)
        == samples("documents_near_deadline", **TENANT_LABELS)
        == 1
    )
    for age in (
        samples("outage_age_seconds", kind="invoice", **TENANT_LABELS),
        samples("oldest_open_age_seconds", **TENANT_LABELS),
    ):
        assert age == pytest.approx(21 * 3600, abs=60)
    assert samples("shops", condition="silent", **TENANT_LABELS) == 1
    shop_metric_names = ("shop_backlog_receipts", "shop_dead_letters", "shop_missing_receipts")
    assert [samples(name, **TENANT_LABELS) for name in shop_metric_names] == [4, 2, 5]
    assert samples("certificate_days_left", **TENANT_LABELS) > 300


@on_sqlite
@pytest.mark.parametrize(
    ("sandbox", "host", "status"),
    [(False, "127.0.0.1", 401), (True, "0.0.0.0", 401), (True, "127.0.0.1", 200)],
)
async def test_only_a_sandbox_on_loopback_needs_no_token(harness, tmp_path, sandbox, host, status):
    install_metrics_route(harness, tmp_path, sandbox=sandbox, host=host)

    for credential in ("", "Bearer ", "Bearer é", f"Bearer {harness.api_key}"):
        response = await harness.send_request("GET", "/metrics", headers={"Authorization": credential})
        assert (response.status, TENANT.encode() in response.body) == (status, status == 200)
    assert stat.S_IMODE((tmp_path / TOKEN_FILE).stat().st_mode) == 0o600

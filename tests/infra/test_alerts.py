"""Checks the alert rules against the metrics that the code exports."""

import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from fiscalflow.runtime.metrics_route import build_host_registry
from fiscalflow.runtime.wiring import KINDS
from fiscalflow.telemetry import request_charge
from projections.processing_state import OPEN_STATES, STUCK_STATES
from services.queries.shop_states import SHOP_CONDITIONS
from services.queries.store_metrics import StoreMetricsCollector
from tests.edge_agent.shop.conftest import isolate_settings, open_shop
from tests.edge_agent.zatca_unit.conftest import open_edge_unit
from tests.edge_agent.zatca_unit.harness import sqlite_only
from tests.support.paths import PROJECT_ROOT

__all__ = ["isolate_settings", "open_edge_unit", "open_shop", "request_charge"]

LABEL_VALUES = {
    "state": OPEN_STATES + STUCK_STATES,
    "condition": SHOP_CONDITIONS,
    "kind": KINDS,
    "status": ["5xx"],
}


def find_metric_names(prefix, file):
    return set(re.findall(rf"\b{prefix}_\w+", (PROJECT_ROOT / file).read_text()))


@pytest.mark.parametrize("file", ["infra/alerts.yml", "infra/alerts.bicep", "docs/reference/metrics.md"])
def test_every_metric_that_is_named_exists(file, tmp_path):
    families = build_host_registry(StoreMetricsCollector(), tmp_path).collect()
    suffixes = {"counter": ["_total"], "gauge": [""], "histogram": ["", "_sum", "_count", "_bucket"]}
    exported = {family.name + suffix for family in families for suffix in suffixes[family.type]}

    assert len(find_metric_names("fiscalflow", file)) >= 9
    assert find_metric_names("fiscalflow", file) <= exported


async def scrape_metric_names(pos):
    """Return the names that a query can select, and each histogram's base name, which the docs use."""
    families = list(text_string_to_metric_families((await pos.get("/metrics")).body.decode()))
    return {sample.name for family in families for sample in family.samples} | {
        family.name for family in families if family.type == "histogram"
    }


@sqlite_only
async def test_every_edge_metric_that_is_named_is_exported(open_shop, open_edge_unit, harness):
    shop, edge_unit = await open_shop(harness), await open_edge_unit()
    # The register's metrics appear after its first status, and the host's clock drift after a heartbeat.
    await shop.agent.register_monitor.run_cycle()
    await shop.run_sync()
    async with shop.serve_api() as pos:
        shop_names = await scrape_metric_names(pos)
    edge_unit_names = await scrape_metric_names(edge_unit.pos)

    for file, prefix, exported_names in (
        ("infra/alerts.yml", "kkt", shop_names),
        ("infra/alerts.yml", "zatca", edge_unit_names),
        ("docs/reference/metrics.md", "(?:kkt|zatca)", shop_names | edge_unit_names),
    ):
        assert set() < find_metric_names(prefix, file) <= exported_names, file


@pytest.mark.parametrize(
    ("file", "selector_pattern"),
    [
        ("alerts.yml", r'\{(?!job)(\w+)[=!~]+("[^"]*")\}'),
        ("alerts.bicep", r'customDimensions\W+(\w+)\W*\) (?:==|!=|in) (\([^)]*\)|"\w+")'),
    ],
)
def test_every_selected_label_value_can_occur(file, selector_pattern):
    selectors = re.findall(selector_pattern, (PROJECT_ROOT / "infra" / file).read_text())

    assert {label for label, _ in selectors} == LABEL_VALUES.keys()
    for label, values in selectors:
        assert set(re.findall(r"\w+", values)) <= set(LABEL_VALUES[label])

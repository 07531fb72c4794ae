"""Renders the metrics, the alert rules and the edge agent's alerts."""

import ast
import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from docgen.markdown import format_code, format_description, format_table
from docgen.source import list_source_files, parse_file, read_file, read_module_details, render_section
from fiscalflow.runtime.metrics_route import build_host_registry
from services.queries.store_metrics import StoreMetricsCollector

_EDGE_METRIC_NAME = re.compile(r"(kkt|zatca)_\w+")
_EDGE_METRIC_TYPES = {"CounterMetricFamily": "counter", "Histogram": "histogram"}
_PROMETHEUS_RULE = re.compile(
    r"alert: (\w+)\s+expr: (.+)\s+(?:for: (\w+)\s+)?"
    r'labels: \{ severity: (\w+) \}\s+annotations:\s+summary: "(.*)"'
)
_AZURE_QUERY_RULE = re.compile(r"(\w+): \{\s+severity: (?P<severity>\d)\s+description: '(?P<text>.*)'")
_AZURE_METRIC_RULE = re.compile(
    r"name: '\$\{name\}-(\w+)'\s+.*\s+"
    r"properties: \{\s+description: '(?P<text>.*)'\s+severity: (?P<severity>\d)"
)


def render_metrics() -> Iterator[str]:
    yield "## Cloud metrics"
    yield read_module_details("fiscalflow/runtime/metrics_route.py")
    yield read_module_details("services/queries/store_metrics.py")
    yield format_table(("Metric", "Type", "Labels", "Description"), sorted(_iter_cloud_metrics()))
    yield "## Edge agent metrics"
    yield read_module_details("edge_agent/api/metrics.py")
    yield format_table(("Metric", "Type", "Description"), sorted(_iter_edge_metrics()))
    yield "## Edge agent alerts"
    yield read_module_details("edge_agent/alerts.py")
    yield render_section("Alerts", "Alert")
    yield "## Prometheus alert rules"
    yield "The rules of `infra/alerts.yml`."
    yield format_table(
        ("Alert", "Condition", "For", "Severity", "Summary"),
        [
            (format_code(name), format_code(expression), duration, severity, _format_summary(summary))
            for name, expression, duration, severity, summary in _PROMETHEUS_RULE.findall(
                read_file("infra/alerts.yml")
            )
        ],
    )
    yield "## Azure alert rules"
    yield "The rules of `infra/alerts.bicep`."
    yield format_table(
        ("Alert", "Severity", "Description"),
        [
            (format_code(match[1]), match["severity"], match["text"].replace("\\'", "'"))
            for pattern in (_AZURE_QUERY_RULE, _AZURE_METRIC_RULE)
            for match in pattern.finditer(read_file("infra/alerts.bicep"))
        ],
    )


def _format_summary(template: str) -> str:
    return re.sub(r"\{\{ \$(?:labels\.)?(\w+) \}\}", lambda match: match[1].upper(), template)


def _format_metric_name(name: str, metric_type: str) -> str:
    return format_code(f"{name}_total" if metric_type == "counter" else name)


def _iter_cloud_metrics() -> Iterator[tuple[str, ...]]:
    # These modules register metrics when they are imported.
    for module_name in ("web.api.request_metrics", "fiscalflow.telemetry.request_charge"):
        import_module(module_name)
    # prometheus_client has no public way to get the labels of a metric without samples.
    process_registry: Any = import_module("services.metrics").PROCESS_REGISTRY
    collectors = process_registry._names_to_collectors
    for family in build_host_registry(StoreMetricsCollector(), Path()).collect():
        if family.name.startswith("fiscalflow_"):
            labels = getattr(collectors.get(family.name, family), "_labelnames", ())
            name = _format_metric_name(family.name, family.type)
            yield name, family.type, format_code(*labels), format_description(family.documentation)


def _iter_edge_metrics() -> Iterator[tuple[str, ...]]:
    """Read each name and help text from the source, since an agent exports only the metrics that apply."""
    for path in list_source_files():
        if "edge_agent" not in path.parts or not re.search('"(kkt|zatca)_', read_file(path)):
            continue
        for node in ast.walk(parse_file(path)):
            match node:
                case ast.Tuple([ast.Constant(str(name)), ast.Constant(str(text)), *_]):
                    metric_type = "gauge"
                case ast.Call(ast.Name(callee), [ast.Constant(str(name)), ast.Constant(str(text)), *_]) if (
                    callee in _EDGE_METRIC_TYPES
                ):
                    metric_type = _EDGE_METRIC_TYPES[callee]
                case _:
                    continue
            if _EDGE_METRIC_NAME.fullmatch(name):
                yield _format_metric_name(name, metric_type), metric_type, format_description(text)

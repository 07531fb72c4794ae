"""Serves a host's GET /metrics.

A host's `GET /metrics` names tenants, so it needs the content of `metrics.token` in the data directory as a
bearer token, except in a sandbox on 127.0.0.1. It also has the usual `process_*` metrics. Azure has no
`/metrics`, and sends the same names to Application Insights.

Counters and histograms start with the process. Their label `route` is the workflow's route, such as
`zatca.phase2`, or for HTTP the path's pattern.
"""

import secrets
import shutil
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import override

from fastapi import FastAPI, HTTPException, Request, Response
from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from domain.errors import CommandError
from fiscalflow.runtime.data_directory import write_private_file
from fiscalflow.runtime.settings import Settings
from services.container import Services
from services.metrics import PROCESS_REGISTRY
from services.queries.store_metrics import StoreMetricsCollector

TOKEN_FILE = "metrics.token"


def collect_process_metrics() -> list[Metric]:
    return [
        *PROCESS_REGISTRY.collect(),
        *ProcessCollector(registry=None).collect(),
        GaugeMetricFamily("fiscalflow_workers", "Server processes that are running", 1),
    ]


def build_exit_counter(exit_count: int) -> Metric:
    return CounterMetricFamily(
        "fiscalflow_worker_exits", "Server processes that had to be replaced", exit_count
    )


def sum_metrics(families: Iterable[Metric]) -> list[Metric]:
    """Add up the series that several processes report. The first process gives the start time."""
    merged_families: dict[str, Metric] = {}
    sample_indexes: dict[Hashable, int] = {}
    for family in families:
        if family.name not in merged_families:
            merged_families[family.name] = Metric(family.name, family.documentation, family.type)
        samples = merged_families[family.name].samples
        for sample in family.samples:
            index = sample_indexes.setdefault((sample.name, *sample.labels.items()), len(samples))
            if index == len(samples):
                samples.append(sample)
            elif sample.name != "process_start_time_seconds":
                samples[index] = sample._replace(value=samples[index].value + sample.value)
    return list(merged_families.values())


@dataclass
class _HostCollector(Collector):
    store_metrics: StoreMetricsCollector
    data: Path
    child_metrics: Iterable[Metric]

    @override
    def collect(self) -> Iterator[Metric]:
        yield from sum_metrics([*collect_process_metrics(), build_exit_counter(0), *self.child_metrics])
        yield from self.store_metrics.collect()
        free_bytes = shutil.disk_usage(self.data).free
        yield GaugeMetricFamily("fiscalflow_disk_free_bytes", "Free bytes on the data disk", free_bytes)


def build_host_registry(
    store_metrics: StoreMetricsCollector, data: Path, child_metrics: Iterable[Metric] = ()
) -> Collector:
    return _HostCollector(store_metrics, data, child_metrics)


async def render_metrics(
    services: Services, data: Path, collect_child_metrics: Callable[[], Awaitable[list[Metric]]] | None = None
) -> bytes:
    store_metrics = StoreMetricsCollector()
    await store_metrics.refresh(services)
    child_metrics = await collect_child_metrics() if collect_child_metrics else []
    return generate_latest(build_host_registry(store_metrics, data, child_metrics))


def add_metrics_route(
    app: FastAPI, render: Callable[[], Awaitable[bytes]], settings: Settings, *, sandbox: bool
) -> None:
    """Add GET /metrics. It needs a token, because behind a proxy every caller appears to be on loopback."""
    token = _load_token(settings.data / TOKEN_FILE)
    is_public = sandbox and settings.host == "127.0.0.1"

    @app.get("/metrics", include_in_schema=False)
    async def get_metrics(request: Request) -> Response:
        authorization = request.headers.get("authorization", "").encode()
        if not (is_public or secrets.compare_digest(authorization, b"Bearer " + token)):
            message = f"Send the data directory's {TOKEN_FILE} as a bearer token."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        return Response(await render(), media_type="text/plain; version=0.0.4")


def _load_token(file: Path) -> bytes:
    if not file.exists():
        write_private_file(file, secrets.token_urlsafe(32).encode())
    if token := file.read_bytes().strip():
        return token
    raise CommandError(f"{file} is empty. Delete it, and a new token is generated.")

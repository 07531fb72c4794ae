"""Prometheus metrics of the agent. Agent-wide values are repeated under each `pos_id` label.

Every metric has the label `pos_id`. The counts of receipts and sales, and the upload time, are each POS's
own. The rest describe the whole agent and are repeated for each POS, so aggregate them with `max`. Every POS
after the first 50 has `pos_id="other"`. The `zatca_*` metrics exist only on a Saudi edge unit.
"""

from collections import Counter
from collections.abc import Iterator
from typing import override

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from edge_agent.agent import Agent
from edge_agent.storage.buffer import OVERFLOW_POS_LABEL
from edge_agent.storage.receipt import FiscalState, UploadState

_STATE_GAUGES = (
    ("kkt_buffer_size", "Receipts that wait for upload", (UploadState.PENDING,)),
    ("kkt_dlq_size", "Receipts in the dead-letter queue", (UploadState.DEAD_LETTER,)),
    ("kkt_unsigned_sales", "Sales that wait for a signature", (FiscalState.QUEUED, FiscalState.IN_DOUBT)),
    ("kkt_refused_sales", "Refused sales that nobody has dismissed", (FiscalState.REFUSED,)),
)


class AgentMetricsCollector(Collector):
    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    @override
    def collect(self) -> Iterator[Metric]:
        agent = self._agent
        counts_by_pos = agent.buffer.get_counts_by_pos() or {OVERFLOW_POS_LABEL: Counter()}
        for name, help_text, states in _STATE_GAUGES:
            yield _build_gauge(
                name,
                help_text,
                {pos_id: sum(counts[state] for state in states) for pos_id, counts in counts_by_pos.items()},
            )
        for name, help_text, value in self._iter_gauge_values():
            yield _build_gauge(name, help_text, dict.fromkeys(counts_by_pos, value))

        alerts = CounterMetricFamily(
            "kkt_alerts", "Alerts raised, by priority and alert", labels=["pos_id", "priority", "alert"]
        )
        for pos_id in counts_by_pos:
            # A series must exist at zero, or its first alert shows no increase.
            for code, count in {"register_timeout": 0, **agent.alerts.raised_counts}.items():
                alerts.add_metric([pos_id, "P2", code], count)
        yield alerts

        if agent.sync_worker:
            for pos_id in counts_by_pos:
                agent.sync_worker.duration_histogram.labels(pos_id)
            yield from agent.sync_worker.duration_histogram.collect()
        else:
            yield HistogramMetricFamily("kkt_sync_duration_seconds", "No cloud is set", labels=["pos_id"])

    def _iter_gauge_values(self) -> Iterator[tuple[str, str, float]]:
        agent = self._agent
        agent.check_health()
        yield (
            "kkt_circuit_breaker_state",
            "The cloud's circuit breaker: 0 closed, 1 open, 2 half-open",
            agent.breaker_state,
        )
        yield (
            "kkt_oldest_unsent_age_seconds",
            "Age of the oldest receipt not uploaded",
            agent.get_oldest_unsent_age_seconds(),
        )
        yield "kkt_active_alerts", "Active alerts", len(agent.alerts.active)
        yield "kkt_disk_free_bytes", "Free space on the buffer's disk", agent.buffer.get_free_bytes()
        if agent.sync_worker and (drift_seconds := agent.sync_worker.clock_drift_seconds) is not None:
            yield "kkt_host_clock_drift_seconds", "This host's clock less the cloud's", drift_seconds
        if agent.unit_health:
            yield from agent.unit_health.iter_gauge_values()
        if agent.register_monitor:
            yield "kkt_register_up", "Whether the register responds", agent.register_monitor.is_responding
        if status := agent.register_monitor and agent.register_monitor.status:
            yield "kkt_clock_drift_seconds", "The register's clock less this host's", status.clock_drift_s
            yield "kkt_fiscal_drive_days_left", "Days until the drive expires", status.drive_days_left
            yield "kkt_ofd_unsent_documents", "Documents not acknowledged by the OFD", status.unsent_count
            yield (
                "kkt_ofd_oldest_unsent_age_seconds",
                "Age of the oldest document that the OFD has not acknowledged",
                status.oldest_unsent_age_s,
            )


def _build_gauge(name: str, help_text: str, values: dict[str, float]) -> Metric:
    gauge = GaugeMetricFamily(name, help_text, labels=["pos_id"])
    for pos_id, value in values.items():
        gauge.add_metric([pos_id], value)
    return gauge

"""Per-process metrics. A host serves them to Prometheus; a function app exports them by OpenTelemetry.

No label value comes from a caller, so the number of series is bounded.
"""

from collections.abc import Callable
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics

from domain.workflow.document import Document
from domain.workflow.events import AttemptFailed, Commit, JobSubmitted, RequestCompleted, RequestDiscovered

disable_created_metrics()  # type: ignore[no-untyped-call]
PROCESS_REGISTRY = CollectorRegistry()

LATENCY_BUCKETS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60)
_LIFETIME_BUCKETS = (0.1, 0.5, 2, 10, 60, 600, 3600, 6 * 3600, 24 * 3600)


def create_counter(name: str, description: str, *labels: str) -> Callable[..., Counter]:
    """Return a cached function from label values to a series. A lookup costs more than an increment."""
    return cache(Counter(f"fiscalflow_{name}", description, labels, registry=PROCESS_REGISTRY).labels)


def create_histogram(name: str, description: str, buckets: tuple[float, ...]) -> Callable[..., Histogram]:
    full_name = f"fiscalflow_{name}_seconds"
    return cache(
        Histogram(full_name, description, ["route"], buckets=buckets, registry=PROCESS_REGISTRY).labels
    )


_documents_received = create_counter("documents_received", "Documents whose stream began", "route")
_documents_completed = create_counter("documents_completed", "Final results recorded", "route", "outcome")
_attempts_failed = create_counter("attempts_failed", "Attempts that ended without a final result", "route")
_document_seconds = create_histogram(
    "document", "Time from a document's arrival to its completion", _LIFETIME_BUCKETS
)
_send_seconds = create_histogram(
    "send", "Time from the start of a send to its response or failure", LATENCY_BUCKETS
)
_sweep_counter = Counter(
    "fiscalflow_discovery_sweeps", "Completed discovery sweeps", registry=PROCESS_REGISTRY
)


class PrometheusMetrics:
    """Implements the `WorkflowMetrics` port."""

    def count_commit(self, document: Document, commit: Commit) -> None:
        route, sent_at = document.origin.route, document.current.submitted_at
        for event in commit:
            if isinstance(event, RequestDiscovered):
                _documents_received(route).inc()
            elif isinstance(event, RequestCompleted):
                _documents_completed(route, event.outcome).inc()
                _document_seconds(route).observe(max(0, (event.at - document.origin.at).total_seconds()))
            elif isinstance(event, (JobSubmitted, AttemptFailed)):
                if isinstance(event, AttemptFailed):
                    _attempts_failed(route).inc()
                if sent_at and event.delivery == document.delivery_count:
                    _send_seconds(route).observe(max(0, (event.at - sent_at).total_seconds()))

    def count_sweep(self) -> None:
        _sweep_counter.inc()

"""Sends a function app's metrics and logs to Application Insights, by OpenTelemetry."""

import logging
import os
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import override
from uuid import uuid4

from azure.monitor.opentelemetry.exporter import AzureMonitorLogExporter, AzureMonitorMetricExporter
from opentelemetry._logs import Logger, SeverityNumber
from opentelemetry.metrics import CallbackOptions, Meter, Observation
from opentelemetry.sdk._logs import LoggerProvider
from opentelemetry.sdk._logs.export import BatchLogRecordProcessor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource

from domain.log_context import get_document_id
from services.metrics import PROCESS_REGISTRY
from services.queries.store_metrics import StoreMetricsCollector

# These disable exporter features that call other endpoints or send additional data.
_OPT_OUT_VARIABLES = (
    "APPLICATIONINSIGHTS_STATSBEAT_DISABLED_ALL",
    "APPLICATIONINSIGHTS_SDKSTATS_DISABLED",
    "APPLICATIONINSIGHTS_CONTROLPLANE_DISABLED",
    "APPLICATIONINSIGHTS_OPENTELEMETRY_RESOURCE_METRIC_DISABLED",
)
_EXPORTED_LOGGERS = ("adapters", "fiscalflow", "handlers", "services", "web")
_SEVERITIES = {
    logging.DEBUG: SeverityNumber.DEBUG,
    logging.INFO: SeverityNumber.INFO,
    logging.WARNING: SeverityNumber.WARN,
}


@contextmanager
def export_telemetry(connection_string: str, store_metrics: StoreMetricsCollector) -> Iterator[None]:
    """Export from background threads, so that a slow or unavailable endpoint delays no document."""
    os.environ.update(dict.fromkeys(_OPT_OUT_VARIABLES, "true"))
    # Not Resource.create, whose detectors may query the machine's metadata service.
    resource = Resource({"service.name": "fiscalflow", "service.instance.id": uuid4().hex})
    exporter_options = {"connection_string": connection_string, "disable_offline_storage": True}
    with ExitStack() as stack:
        reader = PeriodicExportingMetricReader(AzureMonitorMetricExporter(**exporter_options))
        meter_provider = MeterProvider([reader], resource)
        stack.callback(meter_provider.shutdown)
        _export_counters(meter_provider.get_meter("fiscalflow"))
        _export_store_metrics(meter_provider.get_meter("fiscalflow"), store_metrics)

        logger_provider = LoggerProvider(resource)
        logger_provider.add_log_record_processor(
            BatchLogRecordProcessor(AzureMonitorLogExporter(**exporter_options))
        )
        stack.callback(logger_provider.shutdown)
        handler = _OpenTelemetryHandler(logger_provider.get_logger("fiscalflow"))
        for logger in map(logging.getLogger, _EXPORTED_LOGGERS):
            logger.addHandler(handler)
            stack.callback(logger.removeHandler, handler)
            # The Functions host would send each record a second time, without its document ID.
            logger.propagate = False
            stack.callback(setattr, logger, "propagate", True)
        yield


def _export_counters(meter: Meter) -> None:
    """Export the Prometheus counters under the same names.

    Application Insights has no buckets, so a histogram becomes a sum and a count.
    """

    def observe_counter(name: str, options: CallbackOptions) -> Iterator[Observation]:
        for family in PROCESS_REGISTRY.collect():
            yield from (
                Observation(sample.value, sample.labels) for sample in family.samples if sample.name == name
            )

    for family in PROCESS_REGISTRY.collect():
        for suffix in ("_sum", "_count") if family.type == "histogram" else ("_total",):
            meter.create_observable_counter(
                family.name + suffix, [partial(observe_counter, family.name + suffix)]
            )


def _export_store_metrics(meter: Meter, store_metrics: StoreMetricsCollector) -> None:
    """Export each refresh once, so an instance that no longer runs the timer sends no stale values."""
    gauges = {family.name: meter.create_gauge(family.name) for family in store_metrics.collect()}

    def update_gauges() -> None:
        for family in store_metrics.collect():
            for sample in family.samples:
                # Application Insights charges by the byte, and most values are 0.
                if sample.value:
                    gauges[family.name].set(sample.value, sample.labels)

    store_metrics.on_refresh = update_gauges


class _OpenTelemetryHandler(logging.Handler):
    def __init__(self, logger: Logger) -> None:
        super().__init__()
        self._logger = logger

    @override
    def emit(self, record: logging.LogRecord) -> None:
        attributes = {"logger_name": record.name}
        if document_id := get_document_id(record):
            attributes["document"] = document_id
        if error := record.exc_info and record.exc_info[1]:
            attributes["exception.type"] = type(error).__name__
            attributes["exception.stacktrace"] = "".join(traceback.format_exception(error))
        self._logger.emit(
            timestamp=int(record.created * 1e9),
            severity_number=_SEVERITIES.get(record.levelno, SeverityNumber.ERROR),
            body=record.getMessage(),
            attributes=attributes,
        )

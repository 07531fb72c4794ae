"""Renders the routes of the cloud and of the edge agent from their OpenAPI documents."""

import re
from collections.abc import Iterator
from typing import Any
from unittest.mock import Mock

from fastapi import FastAPI

from docgen.markdown import format_code, format_description, format_link, format_table
from docgen.models import Schema, format_default, format_type, render_models
from docgen.source import read_module_details, render_section
from edge_agent.api import cashier_routes, views
from edge_agent.api import routes as edge_routes
from edge_agent.register.shift import ClosedShift, OpenedShift, ShiftTotals
from edge_agent.zatca_unit import routes as unit_routes
from projections.kinds.invoice_log import Logs
from projections.kinds.vat_return import VatReturn
from projections.kinds.webhook import DeliveryView
from projections.report import ReportRow
from projections.timeline import Timeline
from services.references.balance import InvoiceBalanceView
from services.shops import ShopRecord
from web.api import batches, document_responses, dry_run, invoices, pdf, receipts, reports
from web.app import create_api

_REQUEST_MODELS = (
    document_responses.Decision,
    pdf.Branding,
    cashier_routes.ShiftRequest,
    cashier_routes.CashRequest,
)
_CLOUD_RESPONSES = (
    invoices.InvoicePage,
    InvoiceBalanceView,
    batches.BatchResults,
    batches.Invoices,
    dry_run.DryRun,
    Logs,
    Timeline,
    receipts.ReceiptPage,
    ShopRecord,
    DeliveryView,
    ReportRow,
    VatReturn,
    reports.RegisterPage,
)
_EDGE_RESPONSES = (views.ReceiptDetails, views.HealthReport, ShiftTotals, OpenedShift, ClosedShift)
_BODY_NAME = re.compile(r"`((?:[A-Z][a-z]+){2,})`")
_EXTERNAL_LINKS = {"InvoiceRequest": "[InvoiceRequest](invoice-fields.md)", "Sale": "[Sale](sale-fields.md)"}


def render_http_api() -> Iterator[str]:
    unit_app = FastAPI()
    unit_app.include_router(unit_routes.signing_router)
    unit_app.include_router(unit_routes.router)
    # The apps use their services only while they handle a request.
    apps = (
        ("Cloud routes", create_api(Mock()), "web/api/authentication.py"),
        ("Edge agent routes", edge_routes.create_api(Mock()), "edge_agent/api/authentication.py"),
        ("Saudi edge unit routes", unit_app, "edge_agent/zatca_unit/routes.py"),
    )
    other_titles = ("HTTP errors", "Error and warning codes", "Search queries", "Request and response bodies")
    yield "\n".join(f"- {format_link(title)}" for title in (*(app[0] for app in apps), *other_titles))
    for title, app, module_path in apps:
        yield f"## {title}"
        yield read_module_details(module_path)
        yield from _render_routes(app.openapi())
    yield "## HTTP errors"
    yield read_module_details("web/common/errors.py")
    yield render_section("HTTP statuses", "Status", "Meaning")
    yield "## Error and warning codes"
    yield (
        "Any document can have these in `errors` or `warnings`. See also the codes of"
        " [invoices](invoice-fields.md#error-codes) and of [receipts](sale-fields.md#error-codes)."
    )
    yield render_section("Document codes")
    yield "## Search queries"
    yield render_section("Searchable values", "Value", "Matches by")
    yield "## Request and response bodies"
    yield from render_models(*_CLOUD_RESPONSES, *_EDGE_RESPONSES, *_REQUEST_MODELS)


def _render_routes(document: Schema) -> Iterator[str]:
    operations = [
        (path, method.upper(), operation)
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    ]
    # The routes that only edge agents call come last.
    operations.sort(key=lambda item: ("/edge/" in item[0], item[2].get("tags", []), item[0]))
    for path, method, operation in operations:
        yield f"### {method} {path}"
        yield _BODY_NAME.sub(
            lambda match: format_link(match[1]), format_description(operation.get("description"))
        )
        bodies = {
            "Request": operation.get("requestBody", {}),
            "Response": operation["responses"].get("200", {}),
        }
        yield " ".join(
            f"{label}: {link}." for label, body in bodies.items() if (link := _format_body_link(body))
        )
        yield format_table(
            ("Parameter", "In", "Type", "Default", "Description"),
            [
                (
                    format_code(parameter["name"]),
                    parameter["in"],
                    format_type(parameter["schema"], document["components"]["schemas"]),
                    format_default(parameter["schema"].get("default"), is_required=parameter.get("required")),
                    format_description(parameter.get("description")),
                )
                for parameter in operation.get("parameters", ())
                if parameter["in"] != "path"
            ],
        )


def _format_body_link(body: dict[str, Any]) -> str | None:
    schema = body.get("content", {}).get("application/json", {}).get("schema", {})
    name = schema.get("$ref", "").rpartition("/")[2]
    return _EXTERNAL_LINKS.get(name) or (format_link(name) if name else None)

"""Converts an invoice request from the API to the event that starts its workflow."""

from datetime import datetime

from domain.workflow.events import RequestDiscovered
from domain.zatca.invoice_document import (
    ROUTES,
    build_discovered_event,
    build_invoice_content,
    derive_invoice_id,
    require_field_value,
)
from domain.zatca.request import parse_invoice_request
from services.accounts import ApiKey


def build_invoice_event(key: ApiKey, text: str, now: datetime) -> tuple[str, RequestDiscovered]:
    request = parse_invoice_request(text)
    require_field_value("environment", request.environment, key.environment, "this API key's")
    content = build_invoice_content(request, text, request.invoice_date)
    return (
        derive_invoice_id(key.tenant, key.environment, request),
        build_discovered_event(key.tenant, key.environment, ROUTES[request.mode], content, now),
    )

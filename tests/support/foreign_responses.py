"""Responses that a proxy, a captive portal or an API gateway generates instead of the real service."""

import json

from adapters.transport import HttpResponse
from simulators.wire import build_gateway_page


def generate_foreign_responses(statuses=range(200, 600)):
    for status in statuses:
        json_bodies = [
            [],
            {},
            {"message": "Request already submitted"},
            {"title": "Blocked", "status": status, "detail": "Blocked by policy"},
            {"error": {"code": 13, "message": "Internal"}},
            {"error": {"code": 30, "message": "Blocked"}},
            {"status": "fail", "data": None},
            {"status": "done", "id": "request-1", "uuid": "request-1"},
            {"results": [], "invoices": []},
            {"results": [{"ok": True}], "invoices": [{"ok": True}]},
        ]
        for body in (
            b"",
            build_gateway_page(status).body,
            *(json.dumps(body).encode() for body in json_bodies),
        ):
            yield HttpResponse(status, {}, body)

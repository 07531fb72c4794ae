"""Counts the request units that Cosmos DB reports in each response's `x-ms-request-charge` header."""

from typing import Any
from urllib.parse import urlsplit

from azure.core.pipeline import PipelineResponse

from services.metrics import create_counter

_OPERATION_BY_METHOD = {"GET": "read", "POST": "create", "PATCH": "patch", "DELETE": "delete"}

_request_units = create_counter(
    "cosmos_request_units", "Request units that Cosmos DB charged", "container", "operation"
)


def record_request_charge(response: PipelineResponse[Any, Any]) -> None:
    """The SDK's `raw_response_hook`. It also sees conflicts and other failed calls, which are charged too."""
    request = response.http_request
    if not (charge := response.http_response.headers.get("x-ms-request-charge")):
        return
    match urlsplit(request.url).path.strip("/").split("/"):
        case ["dbs", _, "colls", container, "docs", *_]:
            is_query = "x-ms-documentdb-isquery" in request.headers
            operation = "query" if is_query else _OPERATION_BY_METHOD.get(request.method, "other")
        case _:
            container, operation = "", "metadata"
    _request_units(container, operation).inc(float(charge))

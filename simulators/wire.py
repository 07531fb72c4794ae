"""HTTP requests and outcomes as values, so that the simulators can run without a socket."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

import msgspec
from pydantic import ValidationError

_ENCODER = msgspec.json.Encoder(decimal_format="number")


@dataclass(frozen=True, slots=True)
class Request:
    method: str
    path: str
    headers: Mapping[str, str] = field(default_factory=dict)  # names in lower case
    body: bytes = b""
    query: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_json(self) -> bool:
        return self.headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json"

    def json_object(self) -> dict[str, Any] | None:
        """Return the parsed body, or None if it is not a JSON object."""
        try:
            return msgspec.json.decode(self.body, type=dict[str, Any])
        except ValueError, RecursionError:
            return None


@dataclass(frozen=True, slots=True)
class Response:
    status: int
    body: bytes = b""
    headers: Mapping[str, str] = field(default_factory=dict)

    def json(self) -> Any:
        return json.loads(self.body)


@dataclass(frozen=True, slots=True)
class Dropped:
    """The connection is aborted without a response."""


@dataclass(frozen=True, slots=True)
class Delayed:
    """The outcome `then`, delivered after a delay of `seconds`."""

    seconds: float
    then: Response | Dropped


Outcome = Response | Dropped | Delayed


class RequestRejectedError(Exception):
    """Aborts request handling and sends `response`."""

    def __init__(self, response: Response) -> None:
        self.response = response


def format_validation_error(error: ValueError) -> str:
    """Return `error` as one line, with the path of each invalid field."""
    if not isinstance(error, ValidationError):
        return str(error)
    return "; ".join(
        f"{'.'.join(map(str, field_error['loc']))}: {field_error['msg']}"
        for field_error in error.errors()[:20]
    )


def build_json_response(status: int, content: object) -> Response:
    return Response(status, _ENCODER.encode(content), {"content-type": "application/json; charset=utf-8"})


def build_text_response(status: int, text: str) -> Response:
    return Response(status, text.encode(), {"content-type": "text/plain; charset=utf-8"})


def build_gateway_page(status: int) -> Response:
    """Return the error page that the nginx proxy sends when the upstream service does not respond."""
    phrases = {http_status.value: http_status.phrase for http_status in HTTPStatus}
    phrases |= {
        413: "Request Entity Too Large",
        503: "Service Temporarily Unavailable",
        504: "Gateway Time-out",
    }
    title = f"{status} {phrases.get(status, 'Error')}"
    page = (
        f"<html>\r\n<head><title>{title}</title></head>\r\n<body>\r\n<center><h1>{title}</h1></center>\r\n"
        "<hr><center>nginx</center>\r\n</body>\r\n</html>\r\n"
    )
    return Response(status, page.encode(), {"content-type": "text/html"})

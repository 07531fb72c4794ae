"""HTTP client for the invoice API. Every request is idempotent, so it is retried if no response arrives."""

import asyncio
import re
from collections.abc import Sequence
from copy import copy
from itertools import batched
from threading import Event
from typing import Any, Self

import msgspec

from adapters.transport import HttpResponse, Transport, TransportError
from domain.errors import CommandError
from fiscalflow.escaping import escape_control_characters

MAX_IDS = 100
TIMEOUT_SECONDS = 120
RETRY_DELAYS_SECONDS = (0.5, 1, 2, 4, 8, 15, 30, 30, 30)

_RETRYABLE_STATUSES = (429, 500, 502, 503, 504)
_RESULT_FIELDS = frozenset(("outcome", "id", "invoice_number", "status", "errors"))
_INVOICE_FIELDS = frozenset(("id", "status", "error_message", "errors", "warnings"))


class InvoiceClient:
    def __init__(self, transport: Transport, url: str, key: str) -> None:
        if not re.fullmatch(r"https?://[^\s/?#@]+(/[^\s?#]*)?", url):
            raise CommandError("--url must be an address such as https://invoices.example.com.")
        if not re.fullmatch(r"[\w-]+", key := key.strip(), re.ASCII):
            raise CommandError("That is not an API key. Create one with `fiscalflow key issue`.")
        self._transport = transport
        self._url = url.rstrip("/")
        self._headers = {"X-API-Key": key, "Content-Type": "application/json", "Prefer": "respond-async"}
        self._connected = Event()

    def copy_with_transport(self, transport: Transport) -> Self:
        """Return a client with other connections. It shares whether the server has ever responded."""
        client = copy(self)
        client._transport = transport
        return client

    async def submit_batch(self, invoices: Sequence[bytes]) -> list[dict[str, Any]]:
        response = await self._send_request("POST", "/batch", b"[" + b",".join(invoices) + b"]")
        return self._parse_list_field(response, "results", len(invoices), _RESULT_FIELDS)

    async def get_invoices(self, ids: Sequence[str], *, wait: bool = False) -> list[dict[str, Any] | None]:
        invoices: list[dict[str, Any] | None] = []
        for page_ids in batched(ids, MAX_IDS, strict=False):
            query = f"ids={','.join(page_ids)}{'&wait=true' if wait else ''}"
            response = await self._send_request("GET", f"/batch?{query}", None)
            invoices += self._parse_list_field(response, "invoices", len(page_ids), _INVOICE_FIELDS)
        return invoices

    async def retry_invoice(self, id: str, invoice: bytes) -> bool:
        """Return whether the server accepted `invoice` as the correction of invoice `id`."""
        response = await self._send_request("POST", f"/{id}/retry", invoice)
        if response.status in (200, 202) and _parse_body(response).get("id") == id:
            return True
        if _get_error_detail(response) is None:
            raise CommandError(self._format_error(response))
        # The server also refuses a repeated request whose first response was lost after it was stored.
        (result,) = await self.submit_batch([invoice])
        return bool(result["outcome"] == "known" and result["status"] != "REJECTED")

    async def _send_request(self, method: str, path: str, body: bytes | None) -> HttpResponse:
        url = f"{self._url}/api/v1/invoices{path}"
        for delay_seconds in (0, *RETRY_DELAYS_SECONDS):
            await asyncio.sleep(delay_seconds)
            try:
                response = await self._transport.send_request(
                    method, url, self._headers, body, TIMEOUT_SECONDS
                )
            except TransportError as error:
                failure = f"No response from {self._url}: {error}."
                if not self._connected.is_set() and not error.may_have_arrived:
                    raise CommandError(
                        f"{failure} Is the server running? Specify another with --url."
                    ) from None
                continue
            self._connected.set()
            if response.status not in _RETRYABLE_STATUSES:
                return response
            failure = self._format_error(response)
        raise CommandError(f"{failure} Run the same command again: nothing is fiscalised twice.")

    def _parse_list_field(
        self, response: HttpResponse, name: str, item_count: int, item_fields: frozenset[str]
    ) -> list[Any]:
        items = _parse_body(response).get(name)
        if (
            isinstance(items, list)
            and len(items) == item_count
            and all(item is None or (isinstance(item, dict) and item.keys() >= item_fields) for item in items)
        ):
            return items
        raise CommandError(self._format_error(response))

    def _format_error(self, response: HttpResponse) -> str:
        detail = _get_error_detail(response) or "That is not fiscalflow's answer."
        return escape_control_characters(f"{self._url} answered HTTP {response.status}: {detail}")


def _get_error_detail(response: HttpResponse) -> object:
    """Return `detail` if it is the body's only field, as in the server's errors, or else None."""
    body = _parse_body(response)
    return body["detail"] if body.keys() == {"detail"} else None


def _parse_body(response: HttpResponse) -> dict[str, Any]:
    try:
        return msgspec.json.decode(response.body, type=dict[str, Any])
    except ValueError, RecursionError:
        return {}

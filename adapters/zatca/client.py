"""Builds and sends requests to ZATCA's HTTP API. responses.py interprets the responses."""

from base64 import b64encode
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import msgspec

from adapters.authority_urls import AuthorityUrls
from adapters.transport import HttpResponse, Transport
from domain.environment import Environment
from domain.zatca.unit import Credentials

CLEARANCE_PATH = "/invoices/clearance/single"
REPORTING_PATH = "/invoices/reporting/single"

_HEADERS = {
    "Accept": "application/json",
    "Accept-Language": "en",
    "Accept-Version": "V2",
    "Content-Type": "application/json",
}


def build_document_body(xml: str, hash: str, uuid: str) -> dict[str, Any]:
    return {"invoiceHash": hash, "uuid": uuid, "invoice": xml.encode()}  # msgspec writes bytes as base64.


@lru_cache(maxsize=4096)
def _build_basic_auth(credentials: Credentials) -> str:
    return "Basic " + b64encode(f"{credentials.token}:{credentials.secret}".encode()).decode()


class ZatcaClient:
    def __init__(self, transport: Transport, authority_urls: AuthorityUrls, timeout_seconds: float):
        self._transport = transport
        self._authority_urls = authority_urls
        self.timeout_seconds = timeout_seconds

    async def post(
        self,
        environment: Environment,
        path: str,
        body: Mapping[str, Any],
        credentials: Credentials | None,
        headers: Mapping[str, str] | None = None,
        timeout_seconds: float | None = None,
        method: str = "POST",
    ) -> HttpResponse:
        all_headers = {**_HEADERS, **(headers or {})}
        if credentials:
            all_headers["Authorization"] = _build_basic_auth(credentials)
        url = self._authority_urls.get_url("zatca", environment) + path
        timeout_seconds = timeout_seconds or self.timeout_seconds
        return await self._transport.send_request(
            method, url, all_headers, msgspec.json.encode(body), timeout_seconds
        )

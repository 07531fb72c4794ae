"""Client for First OFD's reconciliation API. One request lists a shift, which is cached for its receipts."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import quote, urlencode

import msgspec
from msgspec import Struct

from adapters.russia.session import TokenSession, catch_call_failures, encode_json
from domain.environment import Environment
from domain.russia import FiscalDoc
from domain.workflow.results import AttemptFailure, FailureKind
from services.accounts import OfdAccount

MAX_CACHED_SHIFTS = 1000
CACHE_TTL = timedelta(seconds=30)


class OfdTicket(Struct, rename="camel"):
    operation_type: int
    total_sum: Decimal


class OfdReceipt(Struct, rename="camel"):
    fiscal_document_number: int
    fiscal_sign: str
    ticket: OfdTicket
    fns_flc_status: str | None = None
    """Result of the tax service's validation: OK, WARNING, ERROR or WAITING."""
    transaction_type: str | None = None

    @property
    def is_ordinary_receipt(self) -> bool:
        """False for a correction, and for a type that is absent or unknown."""
        return self.transaction_type in ("TICKET", "Кассовый чек")


@dataclass
class _ShiftCache:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    fetched_at: datetime | None = None
    failure: AttemptFailure | None = None
    documents: dict[int, OfdReceipt] = field(default_factory=dict)


class OfdClient(TokenSession):
    @cached_property
    def _get_shift_cache(self) -> Any:
        return lru_cache(MAX_CACHED_SHIFTS)(lambda url, account: _ShiftCache())

    async def find_receipt(
        self, environment: Environment, account: OfdAccount, fiscal_doc: FiscalDoc
    ) -> OfdReceipt | AttemptFailure | None:
        """Return the OFD's record of `fiscal_doc`, a failure, or None if it is not listed yet."""
        return await catch_call_failures("the OFD", self._find_receipt(environment, account, fiscal_doc))

    async def _find_receipt(
        self, environment: Environment, account: OfdAccount, fiscal_doc: FiscalDoc
    ) -> OfdReceipt | AttemptFailure | None:
        base_url = self.authority_urls.get_url("ofd", environment)
        query = {
            "kkmRegId": fiscal_doc.rn_kkt,
            "fsFactoryNumber": fiscal_doc.fn_number,
            "shiftNum": fiscal_doc.shift_number,
            "transactionTypes": "TICKET,RECEIPT_CORRECTION",
        }
        url = (
            f"{base_url}/api/rent/v2/organisations/{quote(fiscal_doc.inn, safe='')}/documents?"
            f"{urlencode(query)}"
        )
        cache: _ShiftCache = self._get_shift_cache(url, account)
        async with cache.lock:
            receipt = cache.documents.get(fiscal_doc.fiscal_doc_number)
            if receipt and receipt.fns_flc_status == "OK":
                return receipt
            if cache.fetched_at is None or abs(self.clock() - cache.fetched_at) >= CACHE_TTL:
                cache.failure = await catch_call_failures(
                    "the OFD", self._fetch_shift(base_url, url, account, cache)
                )
                cache.fetched_at = self.clock()
            return cache.failure or cache.documents.get(fiscal_doc.fiscal_doc_number)

    async def _fetch_shift(
        self, base_url: str, url: str, account: OfdAccount, cache: _ShiftCache
    ) -> AttemptFailure | None:
        login_body = encode_json({"apiKey": account.api_key})
        response = await self.call_with_token(
            f"{base_url}/api/auth", login_body, lambda token: self.send_request(url, {"Authorization": token})
        )
        if response.status != 200:
            # A 404 concerns one register, and must not open the breaker for the tenant's other registers.
            is_outage = response.status == 429 or response.status >= 500
            failure_kind = (
                FailureKind.ACCOUNT
                if response.status == 401
                else FailureKind.OUTAGE
                if is_outage
                else FailureKind.RETRYABLE
            )
            return AttemptFailure(failure_kind, f"HTTP {response.status} from the OFD.", False, response)
        if "documents" not in response.body:
            message = "HTTP 200: the response has no `documents` of the OFD. Check any proxy."
            return AttemptFailure(FailureKind.RETRYABLE, message, False, response)
        cache.documents = {
            receipt.fiscal_document_number: receipt for receipt in _parse_receipts(response.body)
        }
        return None


def _parse_receipts(listing: dict[str, Any]) -> Iterator[OfdReceipt]:
    """Parse each entry separately, so that an invalid one does not hide the rest of the shift."""
    documents = listing.get("documents")
    for entry in documents if isinstance(documents, list) else ():
        with suppress(msgspec.ValidationError):
            receipt = msgspec.convert(entry, OfdReceipt, strict=False)
            if receipt.ticket.total_sum.is_finite():
                yield receipt

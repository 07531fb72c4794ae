"""Validates and stores the sales that arrive together as one batch.

Each step runs over the whole batch before the next, so its code stays in the CPU's caches. With 32
connections, that takes about half the CPU time of running all steps for one sale after another.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from domain.parsing import MAX_FIELD_ERRORS, FieldError, MalformedRequestError, parse_request
from domain.russia import (
    ALL_FEATURES,
    Sale,
    ShopSettings,
    compute_sale_digest,
    resolve_sale,
    validate_correction_date,
)
from domain.russia.stored_sale import decode_sale
from domain.russia.unchecked_sale import compute_unchecked_digest
from edge_agent.alerts import AlertRegistry
from edge_agent.register import RegisterDriver
from edge_agent.storage.buffer import Buffer, NewSale, encode
from edge_agent.storage.receipt import BufferedReceipt

MAX_KEY_LENGTH = 255


class IdempotencyKeyReusedError(Exception):
    pass


def validate_key(key: str) -> None:
    if not 0 < len(key) <= MAX_KEY_LENGTH:
        advice = f"Give each sale or cash move a unique key of 1 to {MAX_KEY_LENGTH} characters."
        raise MalformedRequestError(
            FieldError(("header", "Idempotency-Key"), advice, "too_long" if key else "missing")
        )


@dataclass(slots=True)
class _Request:
    key: str
    body: str | Sale
    result: asyncio.Future[BufferedReceipt]
    stored_receipt: BufferedReceipt | None = None
    sale: Sale = field(init=False)
    digest: bytes = field(init=False)
    new_sale: NewSale = field(init=False)


class SaleIntake:
    def __init__(
        self,
        buffer: Buffer,
        shop_settings: ShopSettings,
        register: RegisterDriver | None,
        alerts: AlertRegistry,
    ) -> None:
        self._buffer, self._shop_settings = buffer, shop_settings
        self._register, self._alerts = register, alerts
        self._requests: list[_Request] = []
        self._tasks: set[asyncio.Task[None]] = set()

    def store_sale(self, key: str, body: str | Sale) -> asyncio.Future[BufferedReceipt]:
        """Return the receipt of `key` once it is durable. `body` is a sale, or its JSON."""
        loop = asyncio.get_running_loop()
        if not self._requests:
            self._tasks.add(task := loop.create_task(self._process_batch()))
            task.add_done_callback(self._tasks.discard)
        self._requests.append(request := _Request(key, body, loop.create_future()))
        return request.result

    async def _process_batch(self) -> None:
        requests, self._requests = self._requests, []
        try:
            # Keys are looked up first, so that a repeat succeeds if the settings changed or the disk is full.
            receipts_by_key = self._buffer.find_by_keys([request.key for request in requests])
            for request in requests:
                request.stored_receipt = receipts_by_key.get(request.key)
            for step in (self._parse_sale, self._compute_digest, self._resolve_sale):
                requests = _run_step(step, requests)
            if requests:
                await self._store_sales(requests)
        except Exception as error:
            for request in requests:
                if not request.result.done():
                    request.result.set_exception(error)

    def _parse_sale(self, request: _Request) -> None:
        key, body = request.key, request.body
        if not isinstance(body, str):
            request.sale = body
            return
        try:
            request.sale = parse_request(Sale, body)
            validate_key(key)
        except MalformedRequestError as error:
            # An earlier release may have accepted this request.
            receipt = request.stored_receipt
            if not receipt or receipt.digest.hex() != compute_unchecked_digest(body, error):
                raise
            request.result.set_result(receipt)

    def _compute_digest(self, request: _Request) -> None:
        request.digest = bytes.fromhex(compute_sale_digest(request.sale))
        if request.stored_receipt:
            self._complete_request(request, request.stored_receipt)

    def _resolve_sale(self, request: _Request) -> None:
        sale = resolve_sale(request.sale, self._shop_settings, ALL_FEATURES)
        if sale.correction:
            validate_correction_date(sale, self._buffer.timing.now().date())
        if self._register and (field_errors := list(self._register.iter_unsupported_fields(sale))):
            raise MalformedRequestError(*field_errors[:MAX_FIELD_ERRORS])
        request.new_sale = NewSale(request.key, request.digest, encode(sale), sale.pos_id, str(sale.change))

    async def _store_sales(self, requests: list[_Request]) -> None:
        sales = [request.new_sale for request in requests]
        write = self._buffer.add_sales(sales, "register" if self._register else "cloud")
        for request, receipt in zip(requests, await self._alerts.track_write_errors(write), strict=True):
            if not request.result.done():
                self._complete_request(request, receipt)

    def _complete_request(self, request: _Request, receipt: BufferedReceipt) -> None:
        if receipt.digest == request.digest or self._matches_stored_sale(request.sale, receipt):
            request.result.set_result(receipt)
        else:
            message = f"This Idempotency-Key belongs to another sale, receipt {receipt.id}."
            request.result.set_exception(IdempotencyKeyReusedError(message))

    def _matches_stored_sale(self, sale: Sale, receipt: BufferedReceipt) -> bool:
        """Return whether `sale` differs from the stored sale only by stating a default that was applied."""
        stored_sale = self._buffer.load_sale(receipt)
        try:
            return bool(stored_sale) and compute_sale_digest(
                resolve_sale(sale, self._shop_settings, ALL_FEATURES)
            ) == compute_sale_digest(decode_sale(stored_sale))
        except MalformedRequestError:
            return False


def _run_step(step: Callable[[_Request], None], requests: list[_Request]) -> list[_Request]:
    """Run `step` on each request that has no result, and return those that still have none."""
    for request in requests:
        try:
            if not request.result.done():
                step(request)
        except Exception as error:
            request.result.set_exception(error)
    return [request for request in requests if not request.result.done()]

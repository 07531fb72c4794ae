"""Batch routes for invoices. A batch is stored at once, and its invoices are processed asynchronously."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager
from itertools import batched
from typing import Annotated, Literal, NamedTuple

import msgspec
from fastapi import APIRouter, HTTPException, Query, Request, Response
from msgspec import Meta, Struct

from domain.diagnostics import Diagnostic
from domain.parsing import FieldError, MalformedRequestError
from domain.workflow.document import Status
from domain.workflow.events import RequestDiscovered
from domain.zatca.references import may_have_references
from domain.zatca.request import parse_invoice_request
from handlers.context import WorkflowContext
from handlers.unit_of_work import UnitOfWork
from projections.kinds.invoice_view import InvoiceView, build_invoice_view
from services.batch_runner import BatchRunner, LeasedDocument
from services.cpu_pool import MAX_INLINE_LENGTH
from services.documents import IdempotencyConflictError
from services.repeats import find_repeated_invoice
from web.api.authentication import ApiPrincipal, ClientPrincipal
from web.api.invoices import format_conflict_message, parse_invoice
from web.common.bodies import build_json_response, read_body_text
from web.common.schemas import ERROR_RESPONSES, describe_response

MAX_INVOICES = 500
MAX_IDS = 100
MAX_BACKLOG = 500
"""A tenant's retries and receipts queue behind at most this many of its invoices, plus one batch."""

CHUNK_SIZE = 25
BACKLOG_POLL_INTERVAL_SECONDS = 0.05
RESULT_WAIT_SECONDS = 1

_REFERRING_TYPE_ORDER = ("386", "388", "383", "381")
"""An invoice with references is stored after the types that it usually refers to."""

router = APIRouter(prefix="/api/v1/invoices/batch", tags=["invoices"], responses=ERROR_RESPONSES)

# As a struct, the array is decoded up to one element past the limit. A list would hold millions of them.
_BatchPrefix = msgspec.defstruct(
    "_BatchPrefix",
    [(f"invoice_{index}", msgspec.Raw, None) for index in range(MAX_INVOICES + 1)],
    array_like=True,
)
_IDS_PATTERN = f"^[^,]*(,[^,]*){{0,{MAX_IDS - 1}}}$"
_BATCH_SCHEMA = {
    "type": "array",
    "maxItems": MAX_INVOICES,
    "items": {"$ref": "#/components/schemas/InvoiceRequest"},
}


class BatchResult(Struct):
    outcome: Literal["stored", "known", "conflict", "invalid"]
    """`known` was sent before, `conflict` has a number with other content, and `invalid` does not match the
    schema.
    """
    id: Annotated[str | None, Meta(description="Null if invalid")]
    invoice_number: str | None
    """The request's number, if it could be read."""
    status: Annotated[Status | None, Meta(description="For a conflict, the status of the existing invoice")]
    errors: Annotated[list[Diagnostic], Meta(description="Why it was not stored")] = []


class BatchResults(Struct):
    results: list[BatchResult]
    """One for each invoice, in the request's order."""


class Invoices(Struct):
    invoices: list[InvoiceView | None]
    """One for each ID, in order."""


class BatchLimiter:
    """Admits one batch per tenant at a time, once it has under `MAX_BACKLOG` due or running documents."""

    def __init__(self) -> None:
        self._tenant_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.runner = BatchRunner()

    @asynccontextmanager
    async def admit_batch(self, context: WorkflowContext, tenant: str) -> AsyncIterator[None]:
        try:
            async with (
                asyncio.timeout(context.policy.verdict_wait_seconds) as timeout,
                self._tenant_locks[tenant],
            ):
                while await self._is_backlog_full(context, tenant):
                    await asyncio.sleep(BACKLOG_POLL_INTERVAL_SECONDS)
                timeout.reschedule(None)
                yield
        except TimeoutError:
            message = (
                f"The tenant's backlog is at its limit of {MAX_BACKLOG} documents, or its earlier batches "
                "are still being stored. Send the same batch again."
            )
            raise HTTPException(429, message, {"Retry-After": "1"}) from None

    async def _is_backlog_full(self, context: WorkflowContext, tenant: str) -> bool:
        free_count = MAX_BACKLOG - self.runner.count_running(tenant)
        return free_count <= 0 or free_count == len(
            await context.store.intake.list_due(tenant, context.clock(), free_count)
        )


@router.post(
    "",
    responses=describe_response(BatchResults),
    openapi_extra={
        "requestBody": {"required": True, "content": {"application/json": {"schema": _BATCH_SCHEMA}}}
    },
)
async def submit_batch(request: Request, principal: ClientPrincipal) -> Response:
    """Store an array of up to 500 invoices, and return one result for each, in order.

    It does not wait for final results, and only invalid JSON refuses the whole batch. While 500 of the
    tenant's documents wait for a worker, a batch waits for up to 10 s and then gets a 429. Resending a batch
    is safe.
    """
    invoices = _split_batch(await read_body_text(request))
    limiter: BatchLimiter = request.app.state.batch_limiter
    async with limiter.admit_batch(principal.documents.context, principal.key.tenant):
        writer = _BatchWriter(principal, limiter.runner.can_run_batch(principal.documents))
        try:
            results = await writer.store_invoices(invoices)
        finally:
            await limiter.runner.start_documents(principal.documents, writer.leased_documents)
    return build_json_response(BatchResults(results))


@router.get("", responses=describe_response(Invoices))
async def get_invoices(
    request: Request,
    principal: ClientPrincipal,
    ids: Annotated[str, Query(pattern=_IDS_PATTERN, description=f"Up to {MAX_IDS}, separated by commas")],
    wait: Annotated[
        bool, Query(description="True lets a host wait up to 1 s for invoices that it is processing")
    ] = False,
) -> Response:
    """Return the invoices in the order of `ids`, with null for each ID that this key cannot access."""
    runner: BatchRunner = request.app.state.batch_limiter.runner
    if wait:
        await runner.wait_for_documents(principal.key.tenant, ids.split(","), RESULT_WAIT_SECONDS)

    async def load_view(id: str) -> InvoiceView | msgspec.Raw | None:
        if cached_view := await runner.pop_view(principal.documents, principal.key, id):
            return cached_view
        try:
            return build_invoice_view((await principal.load_document("invoice", id)).document)
        except HTTPException:
            return None

    chunks = batched(ids.split(","), CHUNK_SIZE, strict=False)
    return build_json_response({"invoices": await _map_chunks(chunks, load_view)})


def _split_batch(text: str) -> list[msgspec.Raw]:
    try:
        prefix = msgspec.json.decode(text, type=_BatchPrefix)
    except (msgspec.DecodeError, RecursionError) as error:
        message = f"The body must be a JSON array of invoices: {error}"
        raise MalformedRequestError(FieldError(("body",), message, "json_invalid")) from None
    invoices = [invoice for invoice in msgspec.structs.astuple(prefix) if invoice is not None]
    if len(invoices) > MAX_INVOICES:
        raise HTTPException(413, f"A batch holds at most {MAX_INVOICES} invoices.")
    return invoices


def _split_into_chunks(invoices: list[msgspec.Raw]) -> Iterator[list[msgspec.Raw]]:
    """Yield up to `CHUNK_SIZE` invoices that are quick to parse together, or a single large one.

    Invoices that the CPU pool parses could otherwise be stored out of order.
    """
    chunk: list[msgspec.Raw] = []
    byte_count = 0
    for invoice in invoices:
        byte_count += len(invoice)
        if chunk and (len(chunk) == CHUNK_SIZE or byte_count > MAX_INLINE_LENGTH):
            yield chunk
            chunk, byte_count = [], len(invoice)
        chunk.append(invoice)
    yield chunk


async def _map_chunks[T, R](chunks: Iterable[Sequence[T]], function: Callable[[T], Awaitable[R]]) -> list[R]:
    """Apply `function` to the items of one chunk at a time.

    The writes of a chunk share a commit, and the event loop serves other requests between chunks.
    """
    results: list[R] = []
    for chunk in chunks:
        results += await asyncio.gather(*map(function, chunk))
    return results


class _ParsedInvoice(NamedTuple):
    id: str
    discovered: RequestDiscovered
    parsed_request: object
    """None unless this process will run the invoice."""


class _BatchWriter:
    """Stores the invoices of one batch: leased to this process if `can_run`, or else due for discovery."""

    def __init__(self, principal: ApiPrincipal, can_run: bool) -> None:
        self._principal, self._documents, self._can_run = principal, principal.documents, can_run
        self._document_locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._deferred_ids: set[str] = set()
        self.leased_documents: list[LeasedDocument] = []

    async def store_invoices(self, invoices: list[msgspec.Raw]) -> list[BatchResult]:
        """Store the invoices with references last, and return the results in the order of `invoices`.

        A worker may sign a note as soon as it is stored, and would not check it against an unstored original.
        """
        entries = await _map_chunks(_split_into_chunks(invoices), self._store_or_defer_invoice)
        results = {index: entry for index, entry in enumerate(entries) if isinstance(entry, BatchResult)}
        for invoice_type in _REFERRING_TYPE_ORDER:
            deferred = {
                index: entry
                for index, entry in enumerate(entries)
                if isinstance(entry, _ParsedInvoice)
                and entry.discovered.content.metadata["invoice_type"] == invoice_type
            }
            chunks = batched(deferred.values(), CHUNK_SIZE, strict=False)
            results.update(zip(deferred, await _map_chunks(chunks, self._store_invoice), strict=True))
        return [results[index] for index in range(len(entries))]

    async def _store_or_defer_invoice(self, raw_invoice: msgspec.Raw) -> BatchResult | _ParsedInvoice:
        key, text = self._principal.key, bytes(raw_invoice).decode()
        try:
            # Discovery paces large invoices.
            is_run_here = self._can_run and len(text) <= MAX_INLINE_LENGTH
            parsed_request = parse_invoice_request(text) if is_run_here else None
            invoice = _ParsedInvoice(*await parse_invoice(self._principal, text), parsed_request)
        except MalformedRequestError as error:
            if uow := await find_repeated_invoice(self._documents, key, text, error):
                return BatchResult("known", uow.id, uow.document.current.content.number, uow.document.status)
            return BatchResult("invalid", None, None, None, list(map(_build_diagnostic, error.field_errors)))
        # A later invoice with the same number must not be stored before a deferred one.
        if may_have_references(invoice.discovered.content) or invoice.id in self._deferred_ids:
            self._deferred_ids.add(invoice.id)
            return invoice
        return await self._store_invoice(invoice)

    async def _store_invoice(self, invoice: _ParsedInvoice) -> BatchResult:
        id, discovered, parsed_request = invoice
        number = discovered.content.number
        try:
            # The lock ensures on every store that, of two invoices with one number, the first is stored.
            async with self._document_locks[id]:
                if parsed_request:
                    uow = await self._lease_document(id, discovered, parsed_request)
                else:
                    uow = await self._documents.enqueue_document(id, discovered)
        except IdempotencyConflictError:
            uow = await self._documents.find_document(discovered.tenant, id)
            conflict = Diagnostic("CONFLICT", format_conflict_message(id, number), "invoice_number")
            return BatchResult("conflict", id, number, uow.document.status if uow else None, [conflict])
        if uow:
            return BatchResult("known", id, number, uow.document.status)
        return BatchResult("stored", id, number, Status.CREATED)

    async def _lease_document(
        self, id: str, discovered: RequestDiscovered, parsed_request: object
    ) -> UnitOfWork | None:
        """Return the existing document for a duplicate, like `enqueue_document`."""
        uow = await self._documents.create_leased_document(id, discovered)
        # A duplicate without a stream may be left from a failed batch, and would wait for its lease.
        if not uow.stream:
            self.leased_documents.append(LeasedDocument(uow, parsed_request))
        return None if uow.document.origin is discovered else uow


def _build_diagnostic(field_error: FieldError) -> Diagnostic:
    return Diagnostic(field_error.type, field_error.msg, ".".join(map(str, field_error.loc[1:])) or None)

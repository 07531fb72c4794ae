"""Sends a file's invoices in batches, and reports each result in file order."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import cycle
from typing import Any

import msgspec
from msgspec import Struct

from domain.diagnostics import Diagnostic
from fiscalflow.cli.common.invoice_client import InvoiceClient
from fiscalflow.cli.common.json_files import JsonEntry
from projections.progress import format_diagnostics

MAX_BATCH_INVOICES = 100
MAX_BATCH_BYTES = 1024 * 1024
MAX_INVOICE_BYTES = 10 * 1024 * 1024 - len("[]")
MAX_PENDING_BATCHES = 10
CONNECTION_COUNT = 12
"""A host's worker process runs the batches of its own connections. This divides by 2, 3, 4 and 6."""
POLL_INTERVAL_SECONDS = 0.1
PROGRESS_TIMEOUT_SECONDS = 120

ERROR_STATUSES = ("REJECTED", "INVALID", "CONFLICT")
_PENDING_STATUSES = ("CREATED", "PROCESSING")


class EntryResult(Struct):
    index: int
    line: int
    status: str
    """The invoice's status, or INVALID or CONFLICT if it was not stored."""
    invoice_number: str | None = None
    id: str | None = None
    sent_before: bool = False
    errors: tuple[Diagnostic, ...] = ()
    warnings: tuple[Diagnostic, ...] = ()
    error_message: str | None = None
    needs_retry_flag: bool = False
    """True for a CONFLICT with a REJECTED invoice, which `--retry-rejected` would correct."""


class BatchSubmitter:
    """Sends batches sequentially to preserve order, polling once more than `MAX_PENDING_BATCHES` are open."""

    def __init__(self, clients: Sequence[InvoiceClient], wait: bool, retry_rejected: bool) -> None:
        """Each of `clients` has a connection of its own, and they send the batches in rotation."""
        self._clients = clients
        self._wait = wait
        self._retry_rejected = retry_rejected

    async def submit_entries(
        self, invoices: Iterable[JsonEntry], report_results: Callable[[list[EntryResult]], None]
    ) -> None:
        pending_batches: deque[tuple[InvoiceClient, list[EntryResult]]] = deque()

        async def report_oldest_batch() -> None:
            await self._poll_results(*pending_batches[0])
            report_results(pending_batches.popleft()[1])

        try:
            for client, batch in zip(cycle(self._clients), _iter_batches(invoices), strict=False):
                pending_batches.append((client, await self._submit_batch(client, batch)))
                if len(pending_batches) > MAX_PENDING_BATCHES:
                    await report_oldest_batch()
            while pending_batches:
                await report_oldest_batch()
        finally:
            # Report every stored invoice, even if submission fails.
            for _, results in pending_batches:
                report_results(results)

    async def _submit_batch(
        self, client: InvoiceClient, batch: list[tuple[JsonEntry, bytes]]
    ) -> list[EntryResult]:
        valid_bodies = [body for entry, body in batch if not _find_entry_error(entry, body)]
        batch_items = iter(await client.submit_batch(valid_bodies) if valid_bodies else ())
        results = []
        for entry, body in batch:
            if error := _find_entry_error(entry, body):
                result = EntryResult(
                    entry.index, entry.line, "INVALID", errors=(Diagnostic("json_invalid", error),)
                )
            else:
                result = await self._resolve_result(client, entry, body, next(batch_items))
            result.error_message = format_diagnostics(result.errors)
            results.append(result)
        return results

    async def _resolve_result(
        self, client: InvoiceClient, entry: JsonEntry, body: bytes, batch_item: dict[str, Any]
    ) -> EntryResult:
        outcome, id, number = batch_item["outcome"], batch_item["id"], batch_item["invoice_number"]
        if (
            self._retry_rejected
            and batch_item["status"] == "REJECTED"
            and await client.retry_invoice(id, body)
        ):
            return EntryResult(entry.index, entry.line, "PROCESSING", number, id, sent_before=True)
        if outcome == "conflict":
            return self._build_conflict_result(entry, batch_item)
        status = "INVALID" if outcome == "invalid" else batch_item["status"]
        return EntryResult(
            entry.index,
            entry.line,
            status,
            number,
            id,
            outcome == "known",
            _parse_diagnostics(batch_item["errors"]),
        )

    def _build_conflict_result(self, entry: JsonEntry, batch_item: dict[str, Any]) -> EntryResult:
        """Replace the server's message, which names an HTTP route, with one for the command line."""
        number, stored_status = batch_item["invoice_number"], batch_item["status"]
        needs_retry_flag = stored_status == "REJECTED" and not self._retry_rejected
        message = f"Invoice {number} exists with other content, and is {stored_status or 'CREATED'}."
        if needs_retry_flag:
            message += " To correct it, submit with --retry-rejected."
        return EntryResult(
            entry.index,
            entry.line,
            "CONFLICT",
            number,
            batch_item["id"],
            errors=(Diagnostic("CONFLICT", message, "invoice_number"),),
            needs_retry_flag=needs_retry_flag,
        )

    async def _poll_results(self, client: InvoiceClient, results: list[EntryResult]) -> None:
        """Poll until `results` are final. Disable waiting after `PROGRESS_TIMEOUT_SECONDS` of no progress."""
        clock = asyncio.get_running_loop().time
        pending = [
            result
            for result in results
            if result.status not in ("INVALID", "CONFLICT") and (self._wait or result.sent_before)
        ]
        progressed_at = clock()
        while pending:
            invoices = await client.get_invoices([result.id or "" for result in pending], wait=self._wait)
            for result, invoice in zip(pending, invoices, strict=True):
                if invoice:
                    result.status, result.error_message = invoice["status"], invoice["error_message"]
                    result.errors, result.warnings = (
                        _parse_diagnostics(invoice["errors"]),
                        _parse_diagnostics(invoice["warnings"]),
                    )
            still_pending = [result for result in pending if result.status in _PENDING_STATUSES]
            if len(still_pending) < len(pending):
                progressed_at = clock()
            self._wait = self._wait and clock() - progressed_at < PROGRESS_TIMEOUT_SECONDS
            if pending := still_pending if self._wait else []:
                await asyncio.sleep(POLL_INTERVAL_SECONDS + min(clock() - progressed_at, 10) / 4)


def _iter_batches(invoices: Iterable[JsonEntry]) -> Iterator[list[tuple[JsonEntry, bytes]]]:
    batch: list[tuple[JsonEntry, bytes]] = []
    batch_bytes = 0
    for entry in invoices:
        body = entry.text.encode()
        if batch and (len(batch) == MAX_BATCH_INVOICES or batch_bytes + len(body) > MAX_BATCH_BYTES):
            yield batch
            batch, batch_bytes = [], 0
        batch.append((entry, body))
        batch_bytes += len(body)
    if batch:
        yield batch


def _find_entry_error(entry: JsonEntry, body: bytes) -> str | None:
    return "The invoice is larger than the limit of 10 MiB." if len(body) > MAX_INVOICE_BYTES else entry.error


def _parse_diagnostics(messages: list[dict[str, Any]]) -> tuple[Diagnostic, ...]:
    return msgspec.convert(messages, tuple[Diagnostic, ...])

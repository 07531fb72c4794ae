"""Adds the check of notes and prepayments to an invoice route, after its own rules and before it signs."""

import asyncio
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from weakref import WeakValueDictionary

from msgspec.structs import replace

from domain.diagnostics import Diagnostic
from domain.workflow.document import Document, Status
from domain.workflow.events import SubmissionPrepared
from domain.workflow.results import AttemptFailure, AwaitsInput, FailureKind, FinalResult, RouteResult
from domain.zatca.reference_check import ReferenceCheck
from domain.zatca.references import ReferringInvoice, may_have_references
from handlers.ports import AppendEntry, ChainEntry, Route, SignCallback, Store
from services.records import retry_record_update
from services.references.backfill import backfill_claims, load_referring_invoice
from services.references.repository import StoredOriginalRepository

ORIGINAL_POLL_DELAYS_SECONDS = (0.02, 0.05, 0.1, 0.3, 0.5, 1)
"""ZATCA usually responds within their sum. After that the note is queued, which frees its worker."""
ORIGINAL_RETRY_DELAY = timedelta(seconds=2)

_PrepareResult = SubmissionPrepared | FinalResult | AwaitsInput | AttemptFailure


class _SigningCancelledError(Exception):
    def __init__(self, result: _PrepareResult) -> None:
        super().__init__()
        self.result = result


@dataclass(frozen=True)
class ReferenceCheckingRoute:
    route: Route
    store: Store
    is_dry_run: bool = False
    _locks: WeakValueDictionary[tuple[str, ...], asyncio.Lock] = field(default_factory=WeakValueDictionary)
    """They only avoid repeated work and write conflicts within a process. Correctness does not need them."""

    @property
    def resend_window(self) -> timedelta | None:
        return self.route.resend_window

    async def submit_document(self, document: Document) -> RouteResult:
        return await self.route.submit_document(document)

    async def prepare_submission(
        self, document: Document, now: datetime, append_entry: AppendEntry
    ) -> _PrepareResult:
        if not may_have_references(document.current.content):
            return await self.route.prepare_submission(document, now, append_entry)
        warnings: list[Diagnostic] | None = None

        async def check_and_append(chain: str, sign: SignCallback) -> ChainEntry:
            nonlocal warnings
            warnings = await self._check_references(document)
            return await append_entry(chain, sign)

        try:
            result = await self.route.prepare_submission(document, now, check_and_append)
            if not isinstance(result, SubmissionPrepared):
                return result
            if warnings is None:  # The route has no chain in the cloud.
                warnings = await self._check_references(document)
        except _SigningCancelledError as cancellation:
            return cancellation.result
        return replace(result, warnings=(*result.warnings, *warnings))

    async def _check_references(self, document: Document) -> list[Diagnostic]:
        """Claim the amounts of `document` and return its warnings, or raise _SigningCancelledError."""
        invoice, origin = await load_referring_invoice(document), document.origin
        if not invoice.references:
            return []
        async with self._get_lock(origin.tenant, origin.environment):
            await backfill_claims(self.store, origin.tenant, origin.environment)
        check = await self._run_check(document, invoice)
        for delay_seconds in ORIGINAL_POLL_DELAYS_SECONDS:
            if not check.awaited_original or check.awaited_original.status is Status.FAILED:
                break
            await asyncio.sleep(delay_seconds)
            check = await self._run_check(document, invoice)

        if check.errors:
            raise _SigningCancelledError(FinalResult("rejected", tuple(check.errors), tuple(check.warnings)))
        if original := check.awaited_original:
            if original.status is not Status.FAILED:
                raise _SigningCancelledError(AwaitsInput(ORIGINAL_RETRY_DELAY))
            message = f"It waits for its original, invoice {original.number}, which is being retried."
            raise _SigningCancelledError(AttemptFailure(FailureKind.OUTAGE, message, False))
        return check.warnings

    async def _run_check(self, document: Document, invoice: ReferringInvoice) -> ReferenceCheck:
        # A pinned revision may have its chain entry already.
        is_signed = bool(document.current.pin or invoice.metadata.edge_unit)

        async def try_check() -> ReferenceCheck:
            repository = StoredOriginalRepository(self.store, document, is_read_only=self.is_dry_run)
            check = ReferenceCheck(repository, invoice, is_signed, can_wait=not self.is_dry_run)
            await check.check_and_claim()
            return check

        async with self._get_lock(
            document.origin.tenant, document.origin.environment, invoice.references[0].number
        ):
            return await retry_record_update(try_check)

    def _get_lock(self, *key: str) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())

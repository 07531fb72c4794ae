"""Verifies the consistency of streams, intake rows, projections, chains and signatures.

It is read-only. A worker's writes are not atomic across stores, so each failed check is repeated after
`RECHECK_DELAYS_SECONDS`.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, closing
from datetime import datetime

from msgspec import Struct, field
from msgspec.structs import replace

from domain.errors import CorruptStreamError
from domain.workflow.document import Status
from handlers.ports import RowStatus, Store, StoredProjection
from handlers.stored_document import StoredDocument
from projections.signatures import SignatureRecord
from services import scan
from services.document_reader import DECODE_ERRORS, load_document_by_stream
from services.edge_units import list_replaced_chains
from services.maintenance.chain_verifier import ChainVerifier
from services.maintenance.rebuild import check_projection
from services.maintenance.signatures import SignatureIndex
from services.maintenance.verification_result import MAX_REPORTED_MESSAGES, VerificationResult
from services.scan import PAGE_SIZE, DiskIdSet, ProgressCallback, ignore_progress
from services.scan_pool import StoreLocation, map_pages

RECHECK_DELAYS_SECONDS = (0.05, 0.4)


class _Page(Struct):
    projections: list[StoredProjection] = []
    stream_ids: list[str] = []
    row_keys: list[tuple[str, str]] = []
    has_failed: bool = False
    """The verification has so many errors that a repeated check need not be delayed."""


class _PageResult(Struct):
    projection_count: int
    messages: VerificationResult = field(default_factory=VerificationResult)
    valid_ids: list[str] = []
    signatures: list[SignatureRecord] = []
    pinned_chains: set[str] = set()


async def verify_store(
    store: Store,
    now: datetime,
    progress: ProgressCallback = ignore_progress,
    location: StoreLocation | None = None,
) -> VerificationResult:
    """Verify `store`. With `location`, a large one is verified on every core."""
    result = VerificationResult()
    if messages := await store.maintenance.list_damage():
        # The other checks would fail on the same pages or records, or skip documents without an error.
        for message in messages:
            result.add_error(
                "store", f"{message.removesuffix('.')}. Run `fiscalflow rebuild`, then verify again."
            )
        return result
    with closing(SignatureIndex()) as signatures, closing(DiskIdSet()) as verified_ids:
        pinned_chains: set[str] = set()
        # A valid document is read only in the first pass. The second skips `verified_ids`.
        for pages in (
            (_Page(projections) async for projections in scan.iter_projections(store)),
            _iter_unverified_pages(store, verified_ids, result, progress),
        ):
            flagged_pages = (
                replace(page, has_failed=result.error_count >= MAX_REPORTED_MESSAGES) async for page in pages
            )
            async with aclosing(map_pages(store, location, _check_page, flagged_pages)) as page_results:
                async for page_result in page_results:
                    result.add_messages(page_result.messages)
                    verified_ids.add(page_result.valid_ids)
                    pinned_chains |= page_result.pinned_chains
                    for signature in page_result.signatures:
                        signatures.add(signature)
                    progress("Projections", page_result.projection_count)
        if mismatch_count := await store.projections.check_counters(False):
            result.add_error("counts", f"{mismatch_count} running totals differ from the projections.")
        chain_verifier = ChainVerifier(store, signatures, result)
        max_counters = dict.fromkeys(pinned_chains, 0) | signatures.get_cloud_chain_heads()
        for chain, max_counter in max_counters.items():
            await chain_verifier.check_chain(chain, max_counter, progress)
        chain_verifier.check_chain_continuity(now, set(await list_replaced_chains(store.records)))
        result.signatures = len(signatures)
        return result


async def _iter_unverified_pages(
    store: Store, verified_ids: DiskIdSet, result: VerificationResult, progress: ProgressCallback
) -> AsyncIterator[_Page]:
    """Yield the streams and the intake rows that are not in `verified_ids`, and count the documents."""
    async for ids in scan.iter_stream_ids(store):
        if unverified_ids := verified_ids.filter_absent(ids):
            yield _Page(stream_ids=unverified_ids)
        result.documents += len(ids)
        progress("Streams", len(ids))
    async for keys in scan.iter_row_keys(store):
        if unverified_row_ids := set(verified_ids.filter_absent([id for _, id in keys])):
            yield _Page(row_keys=[key for key in keys if key[1] in unverified_row_ids])
        progress("Intake rows", len(keys))


async def _check_page(store: Store, page: _Page) -> _PageResult:
    verifier = _PageVerifier(store, page)
    await verifier.check_items(page.projections, verifier.check_stored_projection, lambda stored: stored.id)
    await verifier.check_items(page.stream_ids, verifier.check_stream, lambda id: id)
    await verifier.check_items(page.row_keys, verifier.check_row, lambda key: key[1])
    return verifier.result


class _PageVerifier:
    def __init__(self, store: Store, page: _Page) -> None:
        self._store, self._has_failed = store, page.has_failed
        self._checked_keys: set[str] = set()
        self.result = _PageResult(len(page.projections))

    async def check_items[T](
        self, items: Sequence[T], check_item: Callable[[T], Awaitable[list[str]]], get_id: Callable[[T], str]
    ) -> None:
        failing_items = [(item, list[str]()) for item in items]
        for delay_seconds in (0, *RECHECK_DELAYS_SECONDS):
            await asyncio.sleep(0 if self._has_failed else delay_seconds)
            results = await asyncio.gather(*(check_item(item) for item, _ in failing_items))
            failing_items = [
                (item, errors) for (item, _), errors in zip(failing_items, results, strict=True) if errors
            ]
            if not failing_items:
                return
        for item, errors in failing_items:
            for message in errors:
                self.result.messages.add_error(f"document {get_id(item)}", message)

    async def check_stream(self, id: str) -> list[str]:
        corrupt_versions = await self._store.streams.find_corrupt_versions(id)
        errors = [f"Commit {version} of its stream is changed or missing." for version in corrupt_versions]
        try:
            if stored_document := await load_document_by_stream(self._store, id):
                errors += self._check_document(stored_document)
                is_closed = stored_document.row and not stored_document.row.is_open
                if is_closed and await self._store.projections.get_summary(stored_document.summary) is None:
                    errors.append("It has no projection, so lists omit it. Run `fiscalflow rebuild`.")
        except CorruptStreamError:
            pass  # It is one of `corrupt_versions`.
        except DECODE_ERRORS:
            errors.append("Its stream, or the command on its intake row, cannot be read.")
        return errors

    def _check_document(self, stored_document: StoredDocument) -> list[str]:
        errors = _check_row_consistency(stored_document)
        self.result.pinned_chains.update(
            revision.pin.chain for revision in stored_document.document.revisions if revision.pin
        )
        for signature, signature_errors in stored_document.kind.iter_checked_signatures(
            stored_document.document
        ):
            self.result.signatures.append(signature)
            errors += signature_errors
        for note in stored_document.kind.list_audit_notes(stored_document.document):
            self.result.messages.add_note(f"document {stored_document.id}", note)
        return errors

    async def check_row(self, key: tuple[str, str]) -> list[str]:
        row = await self._store.intake.get_row(*key)
        try:
            if row is None or await self._store.streams.load_commits(row.id):
                return []
        except DECODE_ERRORS:
            return []  # check_stream reports it.
        if row.version or not row.is_open:
            return ["It has an intake row, but its stream is missing."]
        try:
            has_same_digest = (
                StoredDocument(self._store.kinds, row.id, row, []).document.origin.content.digest
                == row.digest
            )
        except DECODE_ERRORS:
            return ["The request on its intake row cannot be read."]
        return [] if has_same_digest else ["The request on its intake row does not have the row's digest."]

    async def check_stored_projection(self, stored: StoredProjection) -> list[str]:
        """Return the errors of `stored`, and add its ID to `valid_ids` if all checks pass."""
        if stored.key in self._checked_keys:
            # A worker may have replaced or moved it since the page was read.
            page = await self._store.projections.scan_projections(stored.key[:-1], PAGE_SIZE)
            if (
                reloaded := next((projection for projection in page if projection.key == stored.key), None)
            ) is None:
                return []
            stored = reloaded
        self._checked_keys.add(stored.key)
        try:
            stored_document = await load_document_by_stream(self._store, stored.id)
            if error := await check_projection(self._store, stored, stored_document):
                return [error]
            if stored_document and not (
                self._check_document(stored_document)
                or await self._store.streams.find_corrupt_versions(stored.id)
            ):
                self.result.valid_ids.append(stored.id)
        except DECODE_ERRORS:
            pass  # check_stream reports it.
        return []


def _check_row_consistency(stored_document: StoredDocument) -> list[str]:
    row, document = stored_document.row, stored_document.document
    if row is None:
        return ["It has no intake row, so it can be neither found nor finished. Run `fiscalflow rebuild`."]
    if row.digest != document.origin.content.digest:
        return ["Its intake row has a different digest from its request."]
    if row.version > len(stored_document.stream):
        return [
            f"Its stream has {len(stored_document.stream)} commits, "
            f"but its intake row has version {row.version}."
        ]
    if not row.is_open and not document.current.completed:
        return [f"Its intake row is {row.status}, but it is not finished. Reset it."]
    if not row.is_open and (row.status is RowStatus.PASS) != (document.status is Status.CLEARED):
        return [f"Its intake row is {row.status}, but it is {document.status}. Reset it."]
    return []

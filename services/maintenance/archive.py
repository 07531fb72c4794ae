"""Exports a period's legal documents and audit trail as a tar.gz file, and verifies it without a store.

Both run in one pass and in constant memory. A zip file's index would grow with the period.
"""

import asyncio
import tarfile
import zlib
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, closing, suppress
from copy import deepcopy
from datetime import date, datetime
from functools import partial
from hashlib import sha256
from itertools import batched, groupby, starmap
from typing import IO

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from domain.errors import CommandError, CorruptStreamError
from handlers.ports import Store
from handlers.stored_document import StoredDocument
from projections.document_kind import DocumentKinds, list_sale_kinds
from projections.summary import Summary
from services.document_reader import DECODE_ERRORS, TruncatedStreamError, load_document
from services.edge_units import list_replaced_chains
from services.maintenance import tar_stream
from services.maintenance.archive_files import (
    EVENTS_SUFFIX,
    REPORT_NAME,
    AuditTrail,
    DailyReports,
    PathClaim,
    UsedPaths,
    format_checksum_line,
    format_day_directory,
    iter_document_files,
)
from services.maintenance.signatures import ChainGap, SignatureIndex, describe_gap
from services.maintenance.verification_result import VerificationResult
from services.queries.report import CorruptDocumentError, read_with_complete_projections, restore_projections
from services.queries.search import DocumentFilter, iter_pages
from services.scan import ProgressCallback, ignore_progress
from services.scan_pool import StoreLocation, map_pages

FORMAT_VERSION = 2
"""Version 2 gives a legal XML the file name that its authority prescribes, and reports unknown VAT."""
FILES_PER_CHECKSUM_LIST = 1000
"""A list ends with the first gzip member that reaches this number."""
DOCUMENTS_PER_SEGMENT = 20
"""A process holds this many uncompressed, and a large invoice takes tens of megabytes."""

_MANIFEST_NAME, _TRAILER_NAME, _CHECKSUM_PREFIX = "manifest.json", "end.json", "sha256sums/"


class _FormatHeader(Struct):
    fiscalflow_export: int


class Manifest(_FormatHeader):
    created_at: datetime
    date_from: date | None
    date_to: date | None
    replaced_chains: list[str] = []


class ExportResult(Struct):
    documents: int
    digest: str
    """SHA-256 of all checksum lists. A copy kept elsewhere proves that no file was changed."""


class _Page(Struct):
    tenant: str
    ids: list[str]
    mtime: int
    used_paths: UsedPaths = field(default_factory=UsedPaths)


class _Segment(Struct):
    """The files of consecutive documents in one directory."""

    gzip_member: bytes
    checksum_lines: list[bytes]
    summaries: list[Summary]


class _PackedPage(Struct):
    page: _Page
    segments: list[_Segment] = []
    claims: list[PathClaim] = []


async def export_archive(
    store: Store,
    filters: Sequence[DocumentFilter],
    output: IO[bytes],
    now: datetime,
    progress: ProgressCallback = ignore_progress,
    location: StoreLocation | None = None,
) -> ExportResult:
    """Write the documents that match `filters` to `output`, which must be seekable.

    All filters must have the same period. With `location`, a large export uses every core.
    """
    manifest = Manifest(FORMAT_VERSION, now, filters[0].date_from, filters[0].date_to)
    for document_filter in filters:
        manifest.replaced_chains += await list_replaced_chains(
            store.records, document_filter.tenant, document_filter.environment
        )
    write = partial(_write_archive, store, location, filters, manifest, output, progress)
    # A comparison of counts does not suffice for an archive: a surplus projection hides a missing one.
    if await store.projections.has_every_projection():
        return await read_with_complete_projections(store, filters, write, progress)
    await restore_projections(store, filters, progress)
    return await write()


def verify_archive(
    file: IO[bytes], kinds: DocumentKinds, progress: ProgressCallback = ignore_progress
) -> tuple[VerificationResult, ExportResult | None]:
    """Check the checksums, signatures and chains, and compare each derived file with the archived events."""
    with closing(SignatureIndex()) as signatures:
        verifier = _ArchiveVerifier(kinds, signatures, progress)
        try:
            for name, content in tar_stream.iter_files(file):
                verifier.check_member(name, content)
        except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
            verifier.result.add_error("archive", f"The archive is truncated or corrupt: {error}")
        if verifier.trailer is None:
            verifier.result.add_error("archive", f"The archive is incomplete: it has no {_TRAILER_NAME}.")
        for chain_break in signatures.iter_chain_breaks():
            if isinstance(chain_break, ChainGap):
                note = f"The archive lacks {describe_gap(chain_break)}, which another period may hold."
                verifier.result.add_note(f"chain {chain_break.next_signature.chain}", note)
            else:
                verifier.result.add_fork(*chain_break, verifier.replaced_chain_ids)
        verifier.result.signatures = len(signatures)
        return verifier.result, verifier.trailer


async def _write_archive(
    store: Store,
    location: StoreLocation | None,
    filters: Sequence[DocumentFilter],
    manifest: Manifest,
    output: IO[bytes],
    progress: ProgressCallback,
) -> ExportResult:
    output.seek(0)
    output.truncate()
    mtime, used_paths = int(manifest.created_at.timestamp()), UsedPaths()
    writer = _ArchiveWriter(output, mtime)
    writer.add_file(_MANIFEST_NAME, msgspec.json.encode(manifest))
    async with aclosing(map_pages(store, location, _pack_page, _iter_pages(store, filters, mtime))) as pages:
        async for packed in pages:
            if not used_paths.claims.isdisjoint(packed.claims):
                # Pages are packed independently, and this one took a path that an earlier one has.
                packed = await _pack_page(store, replace(packed.page, used_paths=deepcopy(used_paths)))
            for claim in packed.claims:
                used_paths.claim_path(claim)
            for segment in packed.segments:
                writer.add_segment(segment)
            progress("Documents", len(packed.page.ids))
    return writer.write_trailer()


async def _iter_pages(store: Store, filters: Sequence[DocumentFilter], mtime: int) -> AsyncIterator[_Page]:
    for document_filter in filters:
        for kind in list_sale_kinds(store.kinds):
            if document_filter.kind in (None, kind):
                async for summaries in iter_pages(store, replace(document_filter, kind=kind)):
                    if summaries:
                        yield _Page(document_filter.tenant, [summary.id for summary in summaries], mtime)


async def _pack_page(store: Store, page: _Page) -> _PackedPage:
    packed = _PackedPage(page)

    def claim_path(claim: PathClaim) -> bool:
        packed.claims.append(claim)
        return page.used_paths.claim_path(claim)

    for ids in batched(page.ids, DOCUMENTS_PER_SEGMENT, strict=False):
        documents = await asyncio.gather(*(_load_intact_document(store, page.tenant, id) for id in ids))
        for _, group in groupby(documents, lambda stored: format_day_directory(stored.summary)):
            files, summaries = list[tuple[str, bytes]](), []
            for stored_document in group:
                files += iter_document_files(stored_document, FORMAT_VERSION, claim_path)
                summaries.append(
                    replace(stored_document.summary, view={})
                )  # A report does not read the view.
            checksum_lines = list(starmap(format_checksum_line, files))
            packed.segments.append(
                _Segment(tar_stream.compress_files(files, page.mtime), checksum_lines, summaries)
            )
    return packed


async def _load_intact_document(store: Store, tenant: str, id: str) -> StoredDocument:
    """Raise CorruptDocumentError for a damaged stream, which the archive's checksums must not certify."""
    with suppress(CorruptStreamError, TruncatedStreamError):
        stored = await load_document(store, tenant, id)
        # Loading checks each commit that it returns, and a closed row states how many there are.
        if stored and stored.row and not stored.row.is_open and stored.row.version == len(stored.stream):
            return stored
        if stored and not await store.streams.find_corrupt_versions(id):
            return stored
    raise CorruptDocumentError(id)


class _ArchiveWriter:
    def __init__(self, output: IO[bytes], mtime: int) -> None:
        self._output, self._mtime = output, mtime
        self._daily_reports = DailyReports(FORMAT_VERSION)
        self._checksum_lines: list[bytes] = []
        self._document_count, self._checksum_list_count, self._digest = 0, 0, sha256()

    def add_file(self, name: str, content: bytes) -> None:
        self._write_file(name, content)
        self._add_checksums([format_checksum_line(name, content)])

    def add_segment(self, segment: _Segment) -> None:
        for summary in segment.summaries:
            for name, content in self._daily_reports.add_summary(summary):
                self.add_file(name, content)
        self._output.write(segment.gzip_member)
        self._add_checksums(segment.checksum_lines)
        self._document_count += len(segment.summaries)

    def write_trailer(self) -> ExportResult:
        for name, content in self._daily_reports.flush():
            self.add_file(name, content)
        if self._checksum_lines:
            self._write_checksums()
        result = ExportResult(self._document_count, self._digest.hexdigest())
        self._write_file(_TRAILER_NAME, msgspec.json.encode(result), is_last=True)
        return result

    def _add_checksums(self, lines: list[bytes]) -> None:
        self._checksum_lines += lines
        if len(self._checksum_lines) >= FILES_PER_CHECKSUM_LIST:
            self._write_checksums()

    def _write_checksums(self) -> None:
        checksums, self._checksum_lines = b"".join(self._checksum_lines), []
        self._checksum_list_count += 1
        self._digest.update(checksums)
        self._write_file(f"{_CHECKSUM_PREFIX}{self._checksum_list_count:06}", checksums)

    def _write_file(self, name: str, content: bytes, *, is_last: bool = False) -> None:
        self._output.write(tar_stream.compress_files([(name, content)], self._mtime, is_last=is_last))


class _ArchiveVerifier:
    def __init__(self, kinds: DocumentKinds, signatures: SignatureIndex, progress: ProgressCallback) -> None:
        self._kinds, self._signatures, self._progress = kinds, signatures, progress
        self._has_read_manifest, self._daily_reports, self._digest = (
            False,
            DailyReports(FORMAT_VERSION),
            sha256(),
        )
        self._format_version, self._used_paths = FORMAT_VERSION, UsedPaths()
        self._unverified_checksums: set[bytes] = set()
        self._expected_files: dict[str, bytes] = {}
        self.result = VerificationResult()
        self.trailer: ExportResult | None = None
        self.replaced_chain_ids: set[str] = set()

    def check_member(self, name: str, content: bytes) -> None:
        try:
            if not self._has_read_manifest:
                self._read_manifest(name, content)
            if self.trailer:
                self.result.add_error(name, "The file was added after the export.")
            elif name == _TRAILER_NAME:
                self._check_trailer(msgspec.json.decode(content, type=ExportResult))
            elif name.startswith(_CHECKSUM_PREFIX):
                self._check_checksums(content)
            else:
                self._unverified_checksums.add(format_checksum_line(name, content))
                self._check_content(name, content)
        except DECODE_ERRORS:
            self.result.add_error(name, "The file cannot be decoded.")

    def _read_manifest(self, name: str, content: bytes) -> None:
        self._has_read_manifest = True
        if name != _MANIFEST_NAME:
            raise CommandError(
                "This is not an archive that `fiscalflow export` wrote, or it was packed again."
            )
        if (
            format_version := msgspec.json.decode(content, type=_FormatHeader).fiscalflow_export
        ) > FORMAT_VERSION:
            raise CommandError(
                f"The archive has format {format_version}, "
                f"and this fiscalflow reads {FORMAT_VERSION}. Upgrade fiscalflow."
            )
        self._format_version = format_version
        self._daily_reports = DailyReports(format_version)
        self.replaced_chain_ids = set(msgspec.json.decode(content, type=Manifest).replaced_chains)

    def _check_content(self, name: str, content: bytes) -> None:
        if name.endswith(EVENTS_SUFFIX):
            self._report_missing_files()
            self.result.documents += 1
            self._progress("Documents", 1)
            trail = msgspec.json.decode(content, type=AuditTrail)
            stored_document = StoredDocument(self._kinds, trail.id, None, trail.commits)
            for missing_name, _ in self._daily_reports.add_summary(stored_document.summary):
                self.result.add_error(missing_name, "The file is missing.")
            _, *derived_files = iter_document_files(
                stored_document, self._format_version, self._used_paths.claim_path
            )
            self._expected_files = dict(derived_files)
            for signature, errors in stored_document.kind.iter_checked_signatures(stored_document.document):
                self._signatures.add(signature)
                for message in errors:
                    self.result.add_error(name, message)
        elif name != _MANIFEST_NAME:
            if name.endswith(REPORT_NAME):
                self._expected_files.update(self._daily_reports.flush())
            if self._expected_files.pop(name, None) != content:
                self.result.add_error(name, "The file does not match the archived events.")

    def _check_checksums(self, content: bytes) -> None:
        self._digest.update(content)
        mismatched_lines = self._unverified_checksums ^ set(content.splitlines(keepends=True))
        for name in sorted({line[66:].decode(errors="replace").strip() for line in mismatched_lines}):
            self.result.add_error(name, "The file was changed, added or removed after the export.")
        self._unverified_checksums = set()

    def _check_trailer(self, trailer: ExportResult) -> None:
        self.trailer = trailer
        self._expected_files.update(self._daily_reports.flush())
        self._report_missing_files()
        self._check_checksums(b"")
        if (trailer.digest, trailer.documents) != (self._digest.hexdigest(), self.result.documents):
            self.result.add_error("archive", f"The document count or digest does not match {_TRAILER_NAME}.")

    def _report_missing_files(self) -> None:
        for name in self._expected_files:
            self.result.add_error(name, "The file is missing.")
        self._expected_files = {}

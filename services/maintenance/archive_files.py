"""Names and builds the files of an export, for both writing and verifying it."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from hashlib import sha256
from typing import NamedTuple

import msgspec
from msgspec import Struct

from domain.workflow.events import Commit
from handlers.stored_document import StoredDocument
from projections.report import ReportBuilder, render_csv
from projections.summary import Summary

EVENTS_SUFFIX = "events.json"
REPORT_NAME = "report.csv"

_UNSAFE_CHARACTERS = re.compile(r"[^\w.-]")


class AuditTrail(Struct):
    id: str
    commits: list[Commit]


class PathClaim(NamedTuple):
    """A document's claim on the path that its authority prescribes."""

    issue_time: str
    casefolded_path: str


class UsedPaths:
    """A prescribed name contains the issue time, so only the claims of the latest second are kept."""

    def __init__(self) -> None:
        self._issue_time = ""
        self.claims: set[PathClaim] = set()

    def claim_path(self, claim: PathClaim) -> bool:
        """Return whether no earlier document has the path, also on a file system that ignores case."""
        if claim.issue_time != self._issue_time:
            self._issue_time, self.claims = claim.issue_time, set()
        is_unused = claim not in self.claims
        self.claims.add(claim)
        return is_unused


def iter_document_files(
    stored_document: StoredDocument, format_version: int, claim_path: Callable[[PathClaim], bool]
) -> Iterator[tuple[str, bytes]]:
    """Yield each file's name and content. The events come first, as the others are derived from them."""
    summary, document, kind = stored_document.summary, stored_document.document, stored_document.kind
    directory = format_day_directory(summary)
    stem = f"{directory}/{_UNSAFE_CHARACTERS.sub('_', summary.number)[:36]}.{summary.id[:8]}"
    yield f"{stem}.{EVENTS_SUFFIX}", msgspec.json.encode(AuditTrail(summary.id, stored_document.commits))
    for suffix, content in kind.build_export_files(document, stored_document.view).items():
        has_legal_name = suffix == "xml" and format_version > 1
        if not (has_legal_name and (name := kind.build_legal_file_name(document, content.decode()))):
            yield f"{stem}.{suffix}", content
        elif claim_path(PathClaim(summary.position[:19], f"{directory}/{name}".casefold())):
            yield f"{directory}/{name}", content
        else:
            yield f"{directory}/{summary.id}/{name}", content


def format_day_directory(summary: Summary) -> str:
    return (
        f"{_UNSAFE_CHARACTERS.sub('_', summary.tenant)}/{summary.environment}/{summary.kind}s/"
        f"{summary.position[:10]}"
    )


class DailyReports:
    """Accumulates summaries, and returns a day's report file after that day's last document."""

    def __init__(self, format_version: int) -> None:
        self._create_builder = partial(ReportBuilder, marks_unknown_vat=format_version > 1)
        self._directory, self._report_builder = "", self._create_builder()

    def add_summary(self, summary: Summary) -> list[tuple[str, bytes]]:
        directory = format_day_directory(summary)
        report_files = self.flush() if directory != self._directory else []
        self._directory = directory
        self._report_builder.add_summary(summary)
        return report_files

    def flush(self) -> list[tuple[str, bytes]]:
        rows, self._report_builder = self._report_builder.get_rows(), self._create_builder()
        return [(f"{self._directory}/{REPORT_NAME}", render_csv(rows))] if rows else []


def format_checksum_line(name: str, content: bytes) -> bytes:
    """Format a line in the format of `sha256sum`."""
    return f"{sha256(content).hexdigest()}  {name}\n".encode(errors="replace")

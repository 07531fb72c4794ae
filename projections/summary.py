"""The stored read model: one small record for each document, from which listings are served."""

from datetime import date
from typing import Any, Literal, Self

import msgspec
from msgspec import Struct, field

from domain.environment import Environment
from domain.workflow.document import Document
from projections.document_kind import DocumentKinds, OperatorRules, Presentation
from projections.processing_state import (
    DocumentState,
    IndexKeys,
    ProcessingState,
    build_index_keys,
    build_processing_state,
)
from projections.progress import DocumentView
from projections.search_terms import encode_terms
from projections.turnover import Turnover

PROJECTION_FORMAT = 2
"""Raise it once per release in which `build_summary` gives another result for the same stream.

A projection of a lower format is rebuilt, and is not an error. It must still decode until then, so a new
field of `Summary` or of a view needs a default.
"""


class Summary(Struct, frozen=True):
    id: str
    tenant: str
    environment: Environment
    kind: str
    version: int
    status: str
    number: str
    position: str
    """The sort key of listings and cursors: local issue time, then arrival. It starts with the date."""
    former_months: tuple[str, ...]
    """The issue months of earlier revisions, for a store that is partitioned by month."""
    view: dict[str, Any]
    """The kind's view as JSON values. Read it through `progress` or `read_view`."""
    processing_state: ProcessingState = field(name="standing")
    turnover: Turnover | None
    """None if the document is not a sale."""
    format: int = 1
    search_terms: str = ""
    """Read it through `expand_terms`."""

    @property
    def is_outdated(self) -> bool:
        return self.format < PROJECTION_FORMAT

    @property
    def keys(self) -> IndexKeys:
        tax_date = self.turnover and self.turnover.tax_date
        backdated_key = f"{tax_date} {self.position}" if tax_date else None
        return build_index_keys(self.processing_state, self.id, backdated_key)

    @property
    def progress(self) -> DocumentView:
        """The fields of the view that all kinds share."""
        return self.read_view(DocumentView)

    def read_view[V: DocumentView](self, view_type: type[V]) -> V:
        return msgspec.convert(self.view, view_type)

    def get_operator_rules(self, kinds: DocumentKinds) -> OperatorRules:
        kind = kinds[self.kind]
        return kind.get_operator_rules(self.read_view(kind.view_type))

    def describe_document(self, kinds: DocumentKinds) -> Presentation:
        kind = kinds[self.kind]
        return kind.describe_document(self.read_view(kind.view_type))


class Scope(Struct, frozen=True):
    tenant: str
    environment: Environment
    kind: str


class KeyRange(Struct, frozen=True):
    """The documents whose key is at least `low`, and below `high`."""

    key: Literal["position", "open_since", "open_due", "stuck_due", "outage", "backdated"]
    limit: int
    low: str = ""
    high: str = "~"

    @classmethod
    def from_prefix(cls, key: Literal["outage"], prefix: str, limit: int) -> Self:
        return cls(key, limit, prefix, prefix + "\U0010ffff")


class Listing(Struct, frozen=True):
    """A query for one page of a tenant's documents, newest first."""

    tenant: str
    environment: Environment
    kind: str
    limit: int
    status: str | None = None
    number: str | None = None
    date_from: date | None = None
    date_to: date | None = None
    before: str | None = None
    state: DocumentState | None = None
    location: str | None = None
    search_terms: tuple[str, ...] | None = None
    """A document must have all of them. An empty tuple, from a query without a word, matches nothing."""

    @property
    def bounds(self) -> tuple[str, str]:
        """The range of `Summary.position` to list: start inclusive, end exclusive."""
        end = f"{self.date_to or date.max}U"
        return str(self.date_from or date.min), min(end, self.before or end)


def build_summary(kinds: DocumentKinds, document: Document, version: int) -> Summary:
    origin, content = document.origin, document.current.content
    issued = content.issued_at.isoformat()[:19]
    months = {revision.content.issued_at.isoformat()[:7] for revision in document.revisions[:-1]}
    kind = kinds[origin.kind]
    view = kind.build_view(document)
    turnover = kind.calculate_turnover(document, view)
    return Summary(
        id=document.id,
        tenant=origin.tenant,
        environment=origin.environment,
        kind=origin.kind,
        version=version,
        status=str(view.status),
        number=content.number,
        position=f"{issued} {origin.at.timestamp():017.6f} {document.id}",
        former_months=tuple(sorted(months - {issued[:7]})),
        view=msgspec.to_builtins(view),
        processing_state=build_processing_state(
            document, turnover.location if turnover else "", kind.get_reporting_deadline(document, view)
        ),
        turnover=turnover,
        format=PROJECTION_FORMAT,
        search_terms=encode_terms(kind.list_search_terms(document, view)),
    )

"""The protocol through which generic code reads everything that is specific to one kind of document."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, Literal, NamedTuple, Protocol

from msgspec import Struct

from domain.workflow.decisions import InvalidStateError
from domain.workflow.document import Document, Revision
from domain.workflow.events import Content
from projections.breakdown import Breakdown
from projections.processing_state import DocumentState
from projections.progress import DocumentView
from projections.request_form import RequestForm
from projections.search_terms import split_number_terms
from projections.signatures import CheckedSignature
from projections.turnover import Turnover

NextAction = Literal["correct", "retry", "decide", "reset", "visit_shop", "fix_account"]


class Advice(NamedTuple):
    action: NextAction
    text: str
    cause: str = ""
    """Appended to the cause that the document's errors or deadline give."""


class OperatorRules(Struct, frozen=True, kw_only=True):
    """What an operator, or a restore from a backup, may do with one document."""

    is_sent_by_cloud: bool = True
    """If so, a restore marks it as in doubt when it is unfinished."""
    may_be_sold_again: bool = False
    """Its shop sees it as unsigned when it has failed or is rejected, so a bulk retry excludes it."""
    can_be_settled: bool = False
    """Its sender may never complete it, so an operator can accept or dismiss it when it is overdue."""
    can_be_corrected: bool = False
    revision_error: str | None = None
    """The reason why the cloud cannot revise it, or None if it can."""
    advice: Mapping[DocumentState, Advice] = {}
    """Overrides the generic advice for these states."""


class Detail(NamedTuple):
    """A labelled value on the console. It is omitted if `value` is empty."""

    label: str
    value: object


class Presentation(Struct, frozen=True, kw_only=True):
    """How the console shows one document."""

    label: str
    subtype: str | None = None
    amount: str | None = None
    """The total as a decimal number, in the currency of its turnover."""
    reference: str | None = None
    """What a customer knows it by, apart from its number: the buyer, or the fiscal document number."""
    issued_at: str | None = None
    """An ISO timestamp in the sender's time zone."""
    max_number_length: int = 60
    identifiers: tuple[Detail, ...] = ()
    """The values by which its authority finds it."""
    source_id: str | None = None
    """The ID of the document that it describes."""


class DocumentKind[V: DocumentView](Protocol):
    """One kind of document, such as a country's invoice. A subclass overrides the defaults that it needs."""

    view_type: type[V]
    authority_name: str
    confirmation_service_name: str = "authority"
    """The service that confirms a document which the cloud does not send. It follows "the" on a page."""
    fiscal_record_name: str = "fiscal document"
    """What a sale lacks if its document is dismissed."""
    tax_currency: str | None = None
    """The currency in which its VAT is due. None if it is not a sale: reports and exports exclude it."""
    has_account_per_location: bool = False
    """True if an outage of one account affects only one shop or unit."""
    has_resales: bool = False
    """False if `OperatorRules.may_be_sold_again` is never set, so that counts can use the running totals."""
    correction_form: RequestForm = RequestForm(())
    """It must have every field of the request if `OperatorRules.can_be_corrected` is ever set."""
    booked_decision_notice: str = ""
    """What a document lacks if an operator marks it as accepted, without the authority's response."""
    reporting_limit_label: str = "Reporting limit"
    reporting_limit_cause: str = "Its authority must have it by the legal deadline."

    def build_view(self, document: Document) -> V: ...

    def calculate_turnover(self, document: Document, view: V) -> Turnover | None:
        """Return None if, and only if, `tax_currency` is None."""

    def describe_document(self, view: V) -> Presentation: ...

    def list_search_terms(self, document: Document, view: V) -> Iterable[str]:
        """Return the terms by which `q` finds it, from the functions of `projections.search_terms`."""
        return split_number_terms(document.current.content.number) if self.tax_currency else ()

    def get_reporting_deadline(self, document: Document, view: V) -> datetime | None:
        """Return the time by which the law requires the authority to have it, if there is one."""
        return None

    def get_operator_rules(self, view: V) -> OperatorRules:
        return OperatorRules()

    def build_correction(self, document: Document, request: str) -> Content:
        """Return the content of a new revision. Raise MalformedRequestError if `request` is invalid."""
        raise InvalidStateError(document.status)

    def is_request_readable(self, document: Document) -> bool:
        """Return False if the current validation rules cannot parse the stored request."""
        return True

    def is_request_parsed_for_summary(self, document: Document) -> bool:
        """Return True if building its summary parses the whole request, which is slow for a large one."""
        return False

    def list_details(self, view: V, request: Mapping[str, Any], location: str) -> Iterable[Detail]:
        """Return the values for its console page. `request` is empty if the stored one is unreadable."""
        return ()

    def build_breakdown(self, request: str) -> Breakdown | None:
        """Return the lines and totals of a stored request, or None if it has none or is unreadable."""
        return None

    def get_qr_text(self, view: V) -> str | None:
        return None

    def select_legal_xml(self, document: Document, view: V) -> str | None:
        return None

    def build_legal_file_name(self, document: Document, xml: str) -> str | None:
        """Return the name that its authority prescribes for the file of `xml`, its legal XML."""
        return None

    def build_export_files(self, document: Document, view: V) -> dict[str, bytes]:
        """Return its legal documents by file name suffix. Verifying an export requires the same bytes."""
        return {}

    def list_audit_notes(self, document: Document) -> list[str]:
        """Return what `verify` should point out about it, although it is not known to be wrong."""
        return []

    def iter_checked_signatures(self, document: Document) -> Iterable[CheckedSignature]:
        return ()

    def check_chain_entry(
        self, document: Document, revision: Revision, payload: str, counter: int, hash: str
    ) -> CheckedSignature | None:
        """Verify a chain entry that `iter_checked_signatures` did not return. None if it has no signature."""
        return None


DocumentKinds = Mapping[str, DocumentKind[Any]]
"""Every kind that an installation handles, by `RequestDiscovered.kind`."""


def list_sale_kinds(kinds: DocumentKinds) -> list[str]:
    return [name for name, kind in kinds.items() if kind.tax_currency]


def build_view(kinds: DocumentKinds, document: Document) -> DocumentView:
    view: DocumentView = kinds[document.origin.kind].build_view(document)
    return view


def get_operator_rules(kinds: DocumentKinds, document: Document) -> OperatorRules:
    kind = kinds[document.origin.kind]
    return kind.get_operator_rules(kind.build_view(document))

"""The Saudi invoice as a document kind."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, override

from domain.workflow.document import Document, Revision, Status
from domain.workflow.events import AuthorityResponse, Content, JobTerminal
from domain.zatca.duplicate_response import DUPLICATE_STATUSES, is_duplicate_body
from domain.zatca.file_names import build_file_stem
from domain.zatca.invoice_document import REPORTING_LIMIT, build_corrected_content, is_format_1, is_readable
from projections.breakdown import Breakdown
from projections.document_kind import Advice, Detail, DocumentKind, OperatorRules, Presentation
from projections.kinds.invoice_breakdown import build_invoice_breakdown
from projections.kinds.invoice_form import INVOICE_FORM, INVOICE_TYPE_LABELS
from projections.kinds.invoice_signatures import check_signature, iter_invoice_signatures
from projections.kinds.invoice_tax_parts import CATEGORY_BY_RATE
from projections.kinds.invoice_turnover import calculate_invoice_turnover
from projections.kinds.invoice_view import InvoiceView, build_invoice_view
from projections.search_terms import split_name_terms, split_number_terms, split_terms
from projections.signatures import CheckedSignature
from projections.turnover import Turnover

_CORRECTION_ADVICE = Advice(
    "correct", "Send a correction, or fix the cause and retry. If another replaces it, dismiss it."
)
_EDGE_UNIT_ADVICE = Advice("visit_shop", "Correct it at its edge unit. If it is replaced, dismiss it.")


class InvoiceKind(DocumentKind[InvoiceView]):
    view_type = InvoiceView
    authority_name = "ZATCA"
    tax_currency = "SAR"
    has_account_per_location = True
    reporting_limit_label = "24-hour limit"
    reporting_limit_cause = "ZATCA must have it within 24 hours of its issue."
    correction_form = INVOICE_FORM
    booked_decision_notice = (
        "A standard invoice then has no cleared XML and no PDF here. Request its copy from ZATCA."
    )

    @override
    def build_view(self, document: Document) -> InvoiceView:
        return build_invoice_view(document)

    @override
    def calculate_turnover(self, document: Document, view: InvoiceView) -> Turnover:
        return calculate_invoice_turnover(document, view)

    @override
    def list_search_terms(self, document: Document, view: InvoiceView) -> Iterable[str]:
        return (
            *split_number_terms(view.invoice_number),
            *split_name_terms(view.buyer_name or None),
            *split_terms(f"{view.buyer_tax_number or ''} {view.total_amount or ''} {view.uuid or ''}"),
        )

    @override
    def get_reporting_deadline(self, document: Document, view: InvoiceView) -> datetime | None:
        if view.subtype != "simplified" or view.mode == "PHASE_1":
            return None
        # A future-dated invoice is rejected, so its date must not extend the deadline.
        return min(document.current.content.issued_at, document.origin.at) + REPORTING_LIMIT

    @override
    def get_operator_rules(self, view: InvoiceView) -> OperatorRules:
        if view.edge_unit:
            error = (
                f"The edge unit {view.edge_unit!r} signed this invoice,"
                " and only that edge unit can sign a correction."
            )
            return OperatorRules(revision_error=error, advice={"rejected": _EDGE_UNIT_ADVICE})
        return OperatorRules(
            is_sent_by_cloud=view.mode != "PHASE_1",
            can_be_corrected=True,
            advice={"rejected": _CORRECTION_ADVICE},
        )

    @override
    def build_correction(self, document: Document, request: str) -> Content:
        return build_corrected_content(document, request)

    @override
    def is_request_readable(self, document: Document) -> bool:
        return is_readable(document.current.content)

    @override
    def is_request_parsed_for_summary(self, document: Document) -> bool:
        if is_format_1(document.current.content):
            return True
        breakdown = build_invoice_view(document).tax_breakdown
        return breakdown is None or any(part.rate in CATEGORY_BY_RATE for part in breakdown)

    @override
    def describe_document(self, view: InvoiceView) -> Presentation:
        return Presentation(
            label=INVOICE_TYPE_LABELS.get(view.invoice_type, "Invoice"),
            reference=view.buyer_name or None,
            issued_at=view.invoice_date,
            subtype=view.subtype,
            amount=view.total_amount,
            identifiers=(Detail("UUID", view.uuid), Detail("Hash", view.hash)) if view.uuid else (),
        )

    @override
    def list_details(self, view: InvoiceView, request: Mapping[str, Any], location: str) -> Iterable[Detail]:
        return (
            Detail("Of which VAT", view.total_tax_amount),
            Detail("Buyer", request.get("buyer_name")),
            Detail("Buyer's VAT no.", request.get("buyer_tax_number")),
            Detail("Amends", request.get("original_invoice_number")),
            Detail("Unit", location),
            Detail("Edge unit", view.edge_unit),
            Detail("At ZATCA", view.authority_status),
            Detail("ICV", view.icv),
        )

    @override
    def build_breakdown(self, request: str) -> Breakdown | None:
        return build_invoice_breakdown(request)

    @override
    def get_qr_text(self, view: InvoiceView) -> str | None:
        return view.qr

    @override
    def select_legal_xml(self, document: Document, view: InvoiceView) -> str | None:
        return select_legal_xml(document, view)

    @override
    def build_legal_file_name(self, document: Document, xml: str) -> str:
        content = document.current.content
        return f"{build_file_stem(xml, content.issued_at, content.number)}.xml"

    @override
    def build_export_files(self, document: Document, view: InvoiceView) -> dict[str, bytes]:
        xml = select_legal_xml(document, view)
        return {"xml": xml.encode()} if xml else {}

    @override
    def list_audit_notes(self, document: Document) -> list[str]:
        """Find an acceptance that release 0.1.0 recorded from a status code alone."""
        match document.current.terminal_event:
            case JobTerminal(outcome="accepted", response=AuthorityResponse(status, body)) if (
                status in DUPLICATE_STATUSES and not is_duplicate_body(status, body)
            ):
                return [
                    f"It is CLEARED from an HTTP {status} without ZATCA's body, which a proxy may have sent. "
                    "Ask ZATCA whether it has this invoice."
                ]
        return []

    @override
    def iter_checked_signatures(self, document: Document) -> Iterable[CheckedSignature]:
        return iter_invoice_signatures(document)

    @override
    def check_chain_entry(
        self, document: Document, revision: Revision, payload: str, counter: int, hash: str
    ) -> CheckedSignature | None:
        pin = revision.pin
        return check_signature(document, revision, pin.chain, payload, counter, hash) if pin else None


def select_legal_xml(document: Document, view: InvoiceView) -> str | None:
    """Return ZATCA's cleared XML, or the submitted XML if that is the buyer's copy, or None."""
    current = document.current
    if current.terminal_event and current.terminal_event.legal_copy:
        return current.terminal_event.legal_copy
    is_submission_legal_copy = view.subtype == "simplified" or view.authority_status == "REPORTED"
    if current.submission and is_submission_legal_copy and view.status is not Status.REJECTED:
        return current.submission.payload or None
    return None

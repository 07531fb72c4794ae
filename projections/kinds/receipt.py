"""The Russian receipt as a document kind."""

from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Annotated, Any, override

import msgspec
from msgspec import UNSET, Meta, UnsetType

from domain.edge_protocol import SignerKind
from domain.money import ZERO_AMOUNT, round_amount
from domain.russia import FiscalDoc, ResolvedSale
from domain.russia.codes import SaleType, Vat
from domain.russia.metadata import ConfirmationSource, read_prepaid_by_rate
from domain.russia.prepayments import PERCENTS_BY_LABEL, allocate_prepayment, sum_items_by_rate
from domain.russia.stored_sale import decode_sale, read_sale
from domain.workflow.document import Document
from projections.breakdown import Breakdown, BreakdownLine, BreakdownTotal
from projections.document_kind import Advice, Detail, DocumentKind, OperatorRules, Presentation
from projections.processing_state import DocumentState
from projections.progress import DocumentView, Timestamp, assemble_view
from projections.search_terms import split_name_terms, split_terms
from projections.turnover import RATE_NOT_STATED, Turnover, TurnoverPart

_LABELS = {
    SaleType.SALE: "Receipt",
    SaleType.REFUND: "Refund",
    SaleType.SALE_CORRECTION: "Correction",
    SaleType.REFUND_CORRECTION: "Refund correction",
}

_LOST_DISK_ADVICE = (
    "If the shop lost its disk, ask the OFD, then settle it:"
    " in the console, or with `fiscalflow decide --booked` or `dismiss`."
)
_UNSIGNED_ADVICE = Advice(
    "visit_shop", f"Check the shop's register. {_LOST_DISK_ADVICE}", "The register has not signed it."
)
_UNCONFIRMED_ADVICE = Advice(
    "visit_shop", f"Check the register's uplink. {_LOST_DISK_ADVICE}", "The OFD has not confirmed it."
)
_REGISTER_REJECTION_ADVICE = Advice(
    "visit_shop", "Only its shop can fix it, on the register. Once it is replaced there, dismiss it."
)
_REGISTER_ERROR_CODES = ("REGISTER_REFUSED", "SIGNED_TOTAL_DIFFERS")
_RESALE_ADVICE = Advice(
    "visit_shop",
    "Ask the shop whether it was sold again, as a retry would then double it. "
    "If so, have the shop dismiss it. If not, fix the cause and retry this one.",
)

# Kept as JSON values: the API's encoder would write the total of a FiscalDoc as a number, not as text.
_EncodedFiscalDoc = Annotated[
    dict[str, Any], Meta(extra_json_schema=msgspec.json.schema(FiscalDoc)["$defs"]["FiscalDoc"])
]
_BusinessBuyerValue = Annotated[str | UnsetType, Meta(description="Only for a business buyer")]
_AtolValue = Annotated[str | UnsetType, Meta(description="Only once it is prepared for ATOL")]


class ReceiptView(DocumentView, frozen=True, kw_only=True):
    receipt_id: str
    """The ID that the receipt routes take. A shop's agent has the same."""
    sold_at: Timestamp
    """The time of the sale."""
    pos_id: str
    """The request's `pos_id`."""
    type: SaleType
    """The request's `type`."""
    total: str
    """The total after discounts."""
    change: Annotated[str | UnsetType, Meta(description="Absent if stored in format 1")] = UNSET
    """The cash to give back."""
    buyer_name: _BusinessBuyerValue = UNSET
    buyer_inn: _BusinessBuyerValue = UNSET
    signer: SignerKind
    """The shop's register, or the cloud register."""
    device: Annotated[str | None, Meta(description="The shop that sent it. Null for an online sale")]
    fiscal_doc: _EncodedFiscalDoc | None = None
    """The fiscal document, once it is signed."""
    confirmed_by: ConfirmationSource | None = None
    """Who confirmed a CLEARED receipt. With no OFD account it is the `register`, which has seen the OFD's
    acknowledgement.
    """
    external_id: _AtolValue = UNSET
    """The ID under which ATOL has it."""
    atol_group: _AtolValue = UNSET
    """The ATOL group code."""
    inn: _AtolValue = UNSET
    """The seller's INN."""
    idempotency_key_sha256: Annotated[str | UnsetType, Meta(description="Only for an online sale")] = UNSET
    installation: Annotated[str | UnsetType, Meta(description="Only from a shop: its buffer")] = UNSET
    sequence: Annotated[
        int | UnsetType, Meta(description="Only from a shop: its position in that buffer")
    ] = UNSET
    hlc: Annotated[str | UnsetType, Meta(description="Only from a shop: its hybrid logical clock")] = UNSET

    def read_fiscal_doc(self) -> FiscalDoc | None:
        return msgspec.convert(self.fiscal_doc, FiscalDoc) if self.fiscal_doc else None


def build_receipt_view(document: Document) -> ReceiptView:
    content = document.current.content
    fields = {"receipt_id": content.number, "sold_at": content.issued_at.isoformat(), **document.inputs}
    return assemble_view(ReceiptView, document, fields)


class ReceiptKind(DocumentKind[ReceiptView]):
    view_type = ReceiptView
    authority_name = "Cloud register"
    confirmation_service_name = "OFD"
    fiscal_record_name = "fiscal receipt"
    tax_currency = "RUB"
    has_resales = True
    booked_decision_notice = "If its fiscal sign and QR code were never received, it stays without them."

    @override
    def build_view(self, document: Document) -> ReceiptView:
        return build_receipt_view(document)

    @override
    def calculate_turnover(self, document: Document, view: ReceiptView) -> Turnover:
        sale = read_sale(document)
        return Turnover(
            view.device or sale.pos_id, "RUB", _calculate_turnover_parts(sale, read_prepaid_by_rate(document))
        )

    @override
    def list_search_terms(self, document: Document, view: ReceiptView) -> Iterator[str]:
        fiscal_doc = view.fiscal_doc or {}
        # The four-digit groups of the ID would be mistaken for totals and fiscal document numbers.
        first_group, *_, last_group = view.receipt_id.split("-")
        yield from split_terms(
            f"{view.receipt_id} {first_group} {last_group} {view.total} {view.buyer_inn or ''}"
        )
        yield from split_terms(
            f"{fiscal_doc.get('fiscal_doc_number', '')} {fiscal_doc.get('fiscal_sign', '')}"
        )
        yield from split_name_terms(view.buyer_name or None)

    @override
    def get_operator_rules(self, view: ReceiptView) -> OperatorRules:
        if view.signer == "register":
            advice: dict[DocumentState, Advice] = {
                "pending": _UNCONFIRMED_ADVICE if view.fiscal_doc else _UNSIGNED_ADVICE
            }
            if any(error.code in _REGISTER_ERROR_CODES for error in view.errors):
                advice["rejected"] = _REGISTER_REJECTION_ADVICE
            return OperatorRules(is_sent_by_cloud=False, can_be_settled=True, advice=advice)
        if view.device and view.errors:
            return OperatorRules(
                may_be_sold_again=True, advice={"rejected": _RESALE_ADVICE, "failed": _RESALE_ADVICE}
            )
        return OperatorRules()

    @override
    def describe_document(self, view: ReceiptView) -> Presentation:
        is_signed_as_correction = view.fiscal_doc and view.fiscal_doc.get("is_correction")
        label = _LABELS[view.type.as_correction() if is_signed_as_correction else view.type]
        fiscal_reference = view.fiscal_doc and f"Fiscal document {view.fiscal_doc['fiscal_doc_number']}"
        return Presentation(
            label=label,
            amount=view.total,
            reference=", ".join(filter(None, (fiscal_reference or None, view.buyer_name or None))),
            issued_at=view.sold_at,
            max_number_length=13,
        )

    @override
    def list_details(self, view: ReceiptView, request: Mapping[str, Any], location: str) -> Iterator[Detail]:
        yield Detail("Shop", location)
        yield Detail("POS", view.pos_id)
        yield Detail("Cashier", request.get("cashier"))
        yield Detail("Buyer", view.buyer_name)
        yield Detail("Buyer's INN", view.buyer_inn)
        yield Detail("Signer", view.signer)
        if fiscal_doc := view.read_fiscal_doc():
            yield Detail("Fiscal document", fiscal_doc.fiscal_doc_number)
            yield Detail("Fiscal sign", fiscal_doc.fiscal_sign)
            yield Detail("Fiscal drive", fiscal_doc.fn_number)
        yield Detail("Confirmed by", view.confirmed_by)

    @override
    def build_breakdown(self, request: str) -> Breakdown:
        sale = decode_sale(request)
        lines = [
            BreakdownLine(
                item.name,
                item.quantity,
                item.price,
                _format_vat_rate(item.vat_rate),
                item.total - round_amount(item.price * item.quantity),
                item.total,
            )
            for item in sale.items
        ]
        totals = [BreakdownTotal("Total", sale.total, is_emphasized=True)]
        totals += (
            BreakdownTotal(f"Payment: {payment.type.replace('_', ' ')}", payment.amount)
            for payment in sale.payments
        )
        if sale.change:
            totals.append(BreakdownTotal("Change", sale.change))
        return Breakdown("RUB", sale.total, True, lines, totals)

    @override
    def get_qr_text(self, view: ReceiptView) -> str | None:
        fiscal_doc = view.read_fiscal_doc()
        return fiscal_doc.qr_code_data if fiscal_doc else None

    @override
    def build_export_files(self, document: Document, view: ReceiptView) -> dict[str, bytes]:
        receipt = {"fiscal_doc": view.fiscal_doc, "sale": msgspec.Raw(document.current.content.request)}
        return {"receipt.json": msgspec.json.encode(receipt)} if view.fiscal_doc else {}


def _format_vat_rate(rate: Vat) -> str:
    return "No VAT" if rate is Vat.NONE else f"{rate}%" if rate.isdigit() else str(rate)


def _calculate_turnover_parts(
    sale: ResolvedSale, prepaid_by_rate: Mapping[str, Decimal]
) -> tuple[TurnoverPart, ...]:
    stated_totals = sum_items_by_rate(sale.items)
    totals, unallocated_amount = allocate_prepayment(sale, prepaid_by_rate)
    sign, parts = -1 if sale.type.is_refund else 1, []
    for rate in stated_totals | totals:
        total, percent = totals.get(rate, ZERO_AMOUNT), PERCENTS_BY_LABEL[rate]
        vat = round_amount(total * percent / (100 + percent)) if percent else ZERO_AMOUNT
        counted_earlier = stated_totals.get(rate, ZERO_AMOUNT) - total
        parts.append(TurnoverPart(rate, sign * total, sign * vat, sign * counted_earlier))
    if unallocated_amount:
        parts.append(
            TurnoverPart(RATE_NOT_STATED, -sign * unallocated_amount, ZERO_AMOUNT, sign * unallocated_amount)
        )
    return tuple(parts)

"""The references of a note or a final invoice to earlier invoices, and the rules that compare the two.

Invoice errors:
- `BEFORE_ORIGINAL`: A note or a settlement is dated before its original. 00:00:00 matches its whole day.
- `ORIGINAL_REJECTED`: The original invoice is REJECTED.
- `OTHER_BUYER`: The original has another VAT number, or another `buyer_id` of the same scheme.
- `OTHER_EXCHANGE_RATE`: The rate differs from the original's by a factor of over 1.1 for USD, over 2 if the
  currency is pegged or the rate is above its expected range, and otherwise over 5.

Invoice warnings:
- `DIFFERS_FROM_ORIGINAL`: The subtype, currency, exchange rate, buyer or a prepayment's date differs from the
  original's, which may be intended.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from decimal import Decimal

import msgspec
from msgspec import Struct

from domain.diagnostics import Diagnostic
from domain.workflow.document import Document, Status
from domain.workflow.events import Content
from domain.zatca.amount_metadata import build_amount_metadata, format_rate_label
from domain.zatca.amounts import calculate_totals
from domain.zatca.claims import Amount, AmountsByRate, ClaimKind, Currency, add_amounts
from domain.zatca.currency_rules import are_rates_incompatible
from domain.zatca.fields import format_riyadh_time, is_dated_before, normalize_invoice_number
from domain.zatca.invoice_document import is_format_1, read_complete_metadata
from domain.zatca.metadata import AmountMetadata, InvoiceMetadata
from domain.zatca.request import NOTE_TYPES, parse_invoice_request

_NUMBER_SEPARATOR = re.compile("[,;،؛]")


class Reference(Struct, frozen=True):
    kind: ClaimKind
    field: str
    number: str
    amounts: AmountsByRate
    stated_issue_time: datetime | None = None
    """The original's issue time, as a prepayment states it."""

    @property
    def is_prepayment(self) -> bool:
        return self.kind in ("settlement", "reversal")


class ReferringInvoice(Struct, frozen=True):
    id: str
    revision: int
    number: str
    issued_at: datetime
    metadata: InvoiceMetadata
    currency: Currency
    references: list[Reference]


class Original(Struct, frozen=True):
    id: str
    number: str
    issued_at: datetime
    metadata: InvoiceMetadata
    status: Status
    currency: Currency | None
    """None until the invoice is signed."""
    amounts: AmountsByRate
    needs_operator: bool
    """True if it is FAILED and will not be retried automatically, as when it is in doubt."""

    @property
    def is_issued(self) -> bool:
        """A simplified invoice is issued once it is signed, and a standard one once it is cleared."""
        is_final = self.status is Status.CLEARED or self.metadata.subtype == "simplified"
        return is_final and self.currency is not None and self.status is not Status.REJECTED


def may_have_references(content: Content) -> bool:
    """Return False if the metadata shows that the request has no reference, which saves parsing it."""
    metadata = content.metadata
    return metadata["invoice_type"] in NOTE_TYPES or "prepayment_count" in metadata or is_format_1(content)


def read_referring_invoice(id: str, revision: int, content: Content) -> ReferringInvoice:
    request, references = parse_invoice_request(content.request), []
    is_credit_note = request.invoice_type == "381"
    if request.is_note and request.original_invoice_number:
        amounts = _read_amounts(build_amount_metadata("", request, calculate_totals(request)))
        number = str(normalize_invoice_number(request.original_invoice_number))
        references.append(
            Reference("credit" if is_credit_note else "debit", "original_invoice_number", number, amounts)
        )

    indexes_by_number: dict[str, list[int]] = defaultdict(list)
    for index, prepayment in enumerate(request.prepayments):
        indexes_by_number[str(normalize_invoice_number(prepayment.invoice_number))].append(index)
    for number, indexes in indexes_by_number.items():
        parts = [request.prepayments[index] for index in indexes]
        amounts = add_amounts(
            {
                format_rate_label(part.tax_category, part.tax_rate): Amount(
                    part.taxable_amount, part.taxable_amount + part.tax_amount
                )
            }
            for part in parts
        )
        kind: ClaimKind = "reversal" if is_credit_note else "settlement"
        references.append(
            Reference(kind, f"prepayments.{indexes[0]}", number, amounts, parts[0].invoice_date)
        )

    currency = Currency(request.currency, request.exchange_rate or Decimal(1))
    metadata = read_complete_metadata(content)
    return ReferringInvoice(id, revision, content.number, content.issued_at, metadata, currency, references)


def read_original(document: Document, status: Status) -> Original:
    content, submission = document.current.content, document.current.submission
    currency, amounts = None, {}
    if submission or status is Status.CLEARED:
        if submission:
            amount_metadata = msgspec.convert(submission.metadata, AmountMetadata)
        else:  # After a restore, an operator has recorded it as booked.
            request = parse_invoice_request(content.request)
            amount_metadata = build_amount_metadata("", request, calculate_totals(request))
        currency = Currency(amount_metadata.currency, Decimal(amount_metadata.exchange_rate or 1))
        amounts = _read_amounts(amount_metadata)
    metadata = read_complete_metadata(content)
    failure = document.current.failure
    needs_operator = status is Status.FAILED and not (failure and failure.next_attempt_at)
    return Original(
        document.id, content.number, content.issued_at, metadata, status, currency, amounts, needs_operator
    )


def _read_amounts(metadata: AmountMetadata) -> AmountsByRate:
    return {
        part.rate: Amount(Decimal(part.taxable), Decimal(part.taxable) + Decimal(part.tax))
        for part in metadata.tax_breakdown
    }


def split_numbers(text: str) -> list[str]:
    """Return the distinct invoice numbers in a list such as `INV-1, INV-2`."""
    return list(dict.fromkeys(filter(None, map(str.strip, _NUMBER_SEPARATOR.split(text)))))


def iter_mismatch_errors(invoice: ReferringInvoice, original: Original, field: str) -> Iterator[Diagnostic]:
    """Yield each reason, other than an amount, why `invoice` cannot refer to `original`."""
    label = f"Invoice {original.number}"
    if original.status is Status.REJECTED:
        yield Diagnostic("ORIGINAL_REJECTED", f"{label} is REJECTED, so ZATCA has not booked it.", field)
        return
    if is_dated_before(invoice.issued_at, original.issued_at):
        message = f"{label} was issued later, at {format_riyadh_time(original.issued_at)} in Riyadh."
        yield Diagnostic("BEFORE_ORIGINAL", message, "invoice_date")
    if identifiers := _find_comparable_identifiers(invoice.metadata, original.metadata):
        buyer_field, own_identifier, original_identifier = identifiers
        if own_identifier != original_identifier:
            yield Diagnostic("OTHER_BUYER", f"{label} has another buyer, {original_identifier}.", buyer_field)
    if (
        original.currency
        and original.currency.code == invoice.currency.code
        and invoice.metadata.invoice_type in NOTE_TYPES
        and are_rates_incompatible(
            invoice.currency.code, invoice.currency.exchange_rate, original.currency.exchange_rate
        )
    ):
        message = f"{label} has the exchange rate {original.currency.exchange_rate:f}."
        yield Diagnostic("OTHER_EXCHANGE_RATE", message, "exchange_rate")


def iter_mismatch_warnings(
    invoice: ReferringInvoice, reference: Reference, original: Original
) -> Iterator[Diagnostic]:
    label, own, other = f"Invoice {original.number}", invoice.metadata, original.metadata
    has_same_name = (own.buyer_name or "").casefold() == (other.buyer_name or "").casefold()
    if not _find_comparable_identifiers(own, other) and (
        (own.buyer_tax_number, own.buyer_id) != (other.buyer_tax_number, other.buyer_id)
        or (own.buyer_name and other.buyer_name and not has_same_name)
    ):
        buyer = other.buyer_tax_number or other.buyer_id or other.buyer_name or "not stated"
        yield Diagnostic("DIFFERS_FROM_ORIGINAL", f"{label} may have another buyer: {buyer}.", "buyer_name")
    if not reference.is_prepayment and own.subtype != other.subtype:
        yield Diagnostic("DIFFERS_FROM_ORIGINAL", f"{label} is {other.subtype}.", "subtype")
    if currency := original.currency:
        if currency.code != invoice.currency.code:
            yield Diagnostic("DIFFERS_FROM_ORIGINAL", f"{label} is in {currency.code}.", "currency")
        elif currency != invoice.currency and not reference.is_prepayment:
            message = f"{label} has the exchange rate {currency.exchange_rate:f}."
            yield Diagnostic("DIFFERS_FROM_ORIGINAL", message, "exchange_rate")
    if reference.stated_issue_time and reference.stated_issue_time.date() != original.issued_at.date():
        message = f"{label} was issued on {original.issued_at.date()}."
        yield Diagnostic("DIFFERS_FROM_ORIGINAL", message, f"{reference.field}.invoice_date")


def _find_comparable_identifiers(own: InvoiceMetadata, other: InvoiceMetadata) -> tuple[str, str, str] | None:
    """Return a request field and its two values, if both buyers have an identifier of one scheme."""
    if own.buyer_tax_number and other.buyer_tax_number:
        return (
            "buyer_tax_number",
            _normalize_identifier(own.buyer_tax_number),
            _normalize_identifier(other.buyer_tax_number),
        )
    if own.buyer_id and other.buyer_id and own.buyer_id.split()[0] == other.buyer_id.split()[0]:
        return "buyer_id", own.buyer_id.upper(), other.buyer_id.upper()
    return None


def _normalize_identifier(tax_number: str) -> str:
    return re.sub("[ ./-]", "", tax_number).upper()

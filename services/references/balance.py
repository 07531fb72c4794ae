"""An invoice's view with its notes and its balance, which come from other documents' streams."""

import asyncio
from itertools import batched
from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import asdict

from domain.workflow.document import Document, Status
from domain.zatca.claims import ClaimKind, calculate_balance, convert_amounts, sum_rates
from domain.zatca.invoice_document import is_format_1
from domain.zatca.reference_check import is_effective
from domain.zatca.references import read_original
from handlers.ports import Store
from projections.kinds.invoice_view import InvoiceView, build_invoice_view
from services.projection_repair import LOAD_BATCH_SIZE
from services.references.backfill import backfill_claims
from services.references.repository import StoredOriginalRepository

MAX_BACKFILL_PAGES = 10
"""For each read, so that a large store's first read after an upgrade does not time out."""


class NoteView(Struct, frozen=True):
    id: str
    """The ID of the note, or of the settling invoice."""
    invoice_number: str
    """Its number."""
    kind: ClaimKind
    """A `credit` (381) or a `settlement` lowers the balance. A `debit` (383) or a `reversal` raises it."""
    status: Status
    """Its status."""
    amount: Annotated[str, Meta(description="With VAT, in the original's currency")]


class InvoiceBalanceView(InvoiceView, frozen=True, kw_only=True):
    notes: Annotated[
        list[NoteView] | UnsetType,
        Meta(description="Only if it has any: its notes and settling invoices, except rejected ones"),
    ] = UNSET
    balance: Annotated[
        str | UnsetType, Meta(description="Only with `notes`: what is left to credit or settle, with VAT")
    ] = UNSET


async def load_balance_view(store: Store, document: Document) -> InvoiceView:
    """Return the view of an invoice, as an InvoiceBalanceView if another document refers to it."""
    view, origin = build_invoice_view(document), document.origin
    if not document.current.submission or view.status is Status.REJECTED:
        return view
    if is_format_1(origin.content) and not await backfill_claims(
        store, origin.tenant, origin.environment, MAX_BACKFILL_PAGES
    ):
        return view
    repository = StoredOriginalRepository(store, document)
    claims = []
    for batch in batched(await repository.list_claims(document.id), LOAD_BATCH_SIZE, strict=False):
        statuses = await asyncio.gather(*map(repository.get_claim_status, batch))
        claims += [
            (claim, status)
            for claim, status in zip(batch, statuses, strict=True)
            if status is not Status.REJECTED
        ]
    if not claims or not (currency := (original := read_original(document, view.status)).currency):
        return view
    notes = [
        NoteView(
            claim.document,
            claim.number,
            claim.kind,
            status,
            f"{sum_rates(convert_amounts(claim.amounts, claim.currency, currency)).total:.2f}",
        )
        for claim, status in claims
    ]
    effective_claims = [claim for claim, status in claims if is_effective(claim, status)]
    balance = sum_rates(calculate_balance(original.amounts, currency, effective_claims))
    return InvoiceBalanceView(**asdict(view), notes=notes, balance=f"{balance.total:.2f}")

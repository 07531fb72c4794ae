"""Compares an invoice's references with the stored originals, and claims its amounts on them.

A claim is stored before its invoice is signed, and only if the original's claims are unchanged since they
were read, so concurrent notes cannot exceed a balance together. Nothing releases a claim: it stops counting
once its invoice is rejected, so a crash between the two cannot leave an amount reserved.

Invoice errors:
- `EXCEEDS_ORIGINAL`: The amount is over the original's balance. The message gives the balance and the earlier
  notes.
- `ORIGINAL_FAILED`: The original is in doubt, or has used all its attempts. Resolve it, then retry.
- `RATE_NOT_ON_ORIGINAL`: The original has nothing at this VAT rate.

Invoice warnings:
- `ORIGINAL_NOT_FOUND`: No stored invoice has the number, or several Saudi edge units have it. The amount is
  not checked.
- `ORIGINAL_PENDING`: The original has no result yet. Only in a dry run, or if the original is a note.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Protocol

from domain.diagnostics import Diagnostic
from domain.workflow.document import Status
from domain.zatca.claims import (
    ZERO,
    Amount,
    AmountsByRate,
    Claim,
    add_amounts,
    allocate_amounts,
    calculate_balance,
    convert_amounts,
    exceeds_balance,
    subtract_amounts,
    sum_rates,
)
from domain.zatca.currency_rules import is_floating
from domain.zatca.fields import normalize_invoice_number
from domain.zatca.references import (
    Original,
    Reference,
    ReferringInvoice,
    iter_mismatch_errors,
    iter_mismatch_warnings,
    split_numbers,
)
from domain.zatca.request import NOTE_TYPES
from domain.zatca.validation_result import MAX_DIAGNOSTICS

MAX_ORIGINALS_PER_NOTE = 100
MAX_FOLLOWED_NOTES = 100
MAX_CLAIMS_ON_UNKNOWN_ORIGINAL = 100
"""Bounds the record of a placeholder number, such as `N/A`, that a sender puts on every note."""
FLOATING_CONVERSION_MARGIN = Decimal("1.1")
"""The sender may have converted the original's currency at another day's rate."""
FIXED_CONVERSION_MARGIN = Decimal("1.01")
"""The original's value in riyals is constant, so only the rounding of converted prices can differ."""
MAX_LISTED_CLAIMS = 5

_ORIGINAL_TYPES = ("388", "386", "383", "381")


class OriginalRepository(Protocol):
    """The invoices that one invoice can refer to. A series is the cloud's numbers, or one edge unit's."""

    def derive_id(self, invoice_type: str, number: str) -> str:
        """Return the ID that this invoice has, or would have, in the referring invoice's series."""

    async def find_original(self, id: str) -> Original | None: ...

    async def list_ids_in_other_series(self, invoice_types: Sequence[str], number: str) -> list[str]: ...

    async def list_claims(self, original_id: str) -> list[Claim]: ...

    async def add_claim(self, original_id: str, claim: Claim) -> None:
        """Raise ConcurrencyError if the claims have changed since `list_claims`."""

    async def get_claim_status(self, claim: Claim) -> Status:
        """Return the status of the claim's revision, which is REJECTED if another has replaced it."""


async def filter_effective_claims(repository: OriginalRepository, claims: Sequence[Claim]) -> list[Claim]:
    return [claim for claim in claims if is_effective(claim, await repository.get_claim_status(claim))]


def is_effective(claim: Claim, status: Status) -> bool:
    """An unfinished document may yet be booked, or not. It counts only if that lowers the balance."""
    return status is not Status.REJECTED if claim.reduces_balance else status is Status.CLEARED


def _list_distinct_originals(originals_by_number: dict[str, list[Original]]) -> list[Original]:
    return list(
        {original.id: original for found in originals_by_number.values() for original in found}.values()
    )


def _get_conversion_margin(original: Original, currency: str) -> Decimal:
    if not original.currency or original.currency.code == currency:
        return Decimal(1)
    return FLOATING_CONVERSION_MARGIN if is_floating(original.currency.code) else FIXED_CONVERSION_MARGIN


@dataclass
class ReferenceCheck:
    """One attempt. It is idempotent, so run a new one after a ConcurrencyError."""

    repository: OriginalRepository
    invoice: ReferringInvoice
    is_signed: bool = False
    """If so it cannot be rejected or delayed: its claims are always stored, and its errors are warnings."""
    can_wait: bool = True
    errors: list[Diagnostic] = field(default_factory=list)
    warnings: list[Diagnostic] = field(default_factory=list)
    awaited_original: Original | None = None
    """An original that is not issued yet. If it is set, nothing was claimed."""
    _originals_by_note_id: dict[str, list[Original]] = field(default_factory=dict)

    async def check_and_claim(self) -> None:
        resolved = [
            (reference, await self._resolve_reference(reference)) for reference in self.invoice.references
        ]
        for reference, originals in resolved:
            for original in filter(None, originals):
                self._compare_with_original(reference, original)
        if self.errors:
            self.awaited_original = None
        elif not self.awaited_original:
            for reference, originals in resolved:
                await self._claim_reference(reference, originals)
        del self.errors[MAX_DIAGNOSTICS:], self.warnings[MAX_DIAGNOSTICS:]

    async def _resolve_reference(self, reference: Reference) -> list[Original | None]:
        """Return the distinct originals that `reference` names, and None if any is not found."""
        originals_by_number = await self._find_listed_originals(reference, reference.number)
        originals = _list_distinct_originals(originals_by_number)
        if missing_numbers := [number for number, found in originals_by_number.items() if not found]:
            self._add_not_found_warning(reference, missing_numbers)
            return [*originals, None]
        return [*originals]

    async def _find_listed_originals(self, reference: Reference, text: str) -> dict[str, list[Original]]:
        """Return the originals of each number in `text`, which is one number or a list."""
        originals = await self._find_by_number(reference, text)
        numbers = [] if originals or reference.is_prepayment else split_numbers(text)
        if not numbers or numbers == [text] or len(numbers) > MAX_ORIGINALS_PER_NOTE:
            return {text: originals}
        return {number: await self._find_by_number(reference, number) for number in numbers}

    async def _find_by_number(self, reference: Reference, number: str) -> list[Original]:
        invoice_types = ("386",) if reference.is_prepayment else _ORIGINAL_TYPES
        for spelling in dict.fromkeys([number, number.upper(), number.lower()]):
            if original := await self._select_candidate(invoice_types, spelling):
                if original.metadata.invoice_type not in NOTE_TYPES:
                    return [original]
                roots = await self._find_corrected_invoices(reference, original)
                return roots or ([original] if original.metadata.invoice_type == "383" else [])
        return []

    async def _find_corrected_invoices(self, reference: Reference, note: Original) -> list[Original]:
        """Return the originals that have the claim of `note`, and so get the claim of a note on it."""
        cache = self._originals_by_note_id
        if note.id not in cache and note.status is not Status.REJECTED and len(cache) < MAX_FOLLOWED_NOTES:
            cache[note.id] = []  # Ends a cycle of notes.
            text = str(normalize_invoice_number(note.metadata.original_invoice_number or ""))
            originals_by_number = await self._find_listed_originals(reference, text)
            if all(originals_by_number.values()):
                cache[note.id] = _list_distinct_originals(originals_by_number)
        return cache.get(note.id, [])

    async def _select_candidate(self, invoice_types: Sequence[str], number: str) -> Original | None:
        """Numbers are unique only within a type and a series, so prefer an invoice that has no mismatch."""
        mismatched = None
        for invoice_type in invoice_types:
            id = self.repository.derive_id(invoice_type, number)
            if id != self.invoice.id and (original := await self.repository.find_original(id)):
                if self._is_match(original):
                    return original
                mismatched = mismatched or original
        if mismatched:
            return mismatched
        ids = await self.repository.list_ids_in_other_series(invoice_types, number)
        candidates = [original for id in ids if (original := await self.repository.find_original(id))]
        candidates = list(filter(self._is_match, candidates)) or candidates
        return candidates[0] if len(candidates) == 1 else None

    def _is_match(self, original: Original) -> bool:
        return not any(iter_mismatch_errors(self.invoice, original, ""))

    def _compare_with_original(self, reference: Reference, original: Original) -> None:
        for error in iter_mismatch_errors(self.invoice, original, reference.field):
            self._add_error(error)
        if original.status is Status.REJECTED:
            return
        self.warnings += iter_mismatch_warnings(self.invoice, reference, original)
        if original.is_issued or self.is_signed:
            return
        if original.needs_operator:
            message = f"Invoice {original.number} is FAILED. Resolve it, then retry this document."
            self._add_error(Diagnostic("ORIGINAL_FAILED", message, reference.field))
        # Two notes that refer to each other would wait forever.
        elif self.can_wait and original.metadata.invoice_type not in NOTE_TYPES:
            self.awaited_original = original
        else:
            message = f"Invoice {original.number} is {original.status}, and may yet be rejected."
            self.warnings.append(Diagnostic("ORIGINAL_PENDING", message, reference.field))

    async def _claim_reference(self, reference: Reference, resolved: Sequence[Original | None]) -> None:
        originals = list(filter(None, resolved))
        if not originals:
            # The claim counts if the original is stored later.
            id = self.repository.derive_id("386" if reference.is_prepayment else "388", reference.number)
            claims = await self.repository.list_claims(id)
            if len(claims) < MAX_CLAIMS_ON_UNKNOWN_ORIGINAL and not self._find_own_claim(reference, claims):
                await self._add_claim(id, reference, reference.amounts)
            return

        # If one of several originals is not found, the share of each is unknown.
        amounts = reference.amounts if len(originals) == len(resolved) else {}
        claims_by_id = {original.id: await self.repository.list_claims(original.id) for original in originals}
        own_claims = {
            id: own for id, claims in claims_by_id.items() if (own := self._find_own_claim(reference, claims))
        }
        # An earlier attempt may have stored some of the claims. Those never change.
        if unclaimed := [original for original in originals if original.id not in own_claims]:
            amounts = subtract_amounts(amounts, add_amounts(claim.amounts for claim in own_claims.values()))
        balances = await self._check_balances(reference, amounts, unclaimed or originals, claims_by_id)
        for original, share in zip(unclaimed, allocate_amounts(amounts, balances), strict=False):
            await self._add_claim(original.id, reference, share)

    async def _check_balances(
        self,
        reference: Reference,
        amounts: AmountsByRate,
        originals: Sequence[Original],
        claims_by_id: dict[str, list[Claim]],
    ) -> list[AmountsByRate]:
        """Add an error if `amounts` exceeds the balances of `originals`. Return those in its currency."""
        other_claims = [
            [claim for claim in claims_by_id[original.id] if claim.document != self.invoice.id]
            for original in originals
        ]
        # The lowest possible balance needs no claim's status, so most checks read no other note.
        claim_lists = [[claim for claim in claims if claim.reduces_balance] for claims in other_claims]
        balances = list(map(self._calculate_balance, originals, claim_lists, strict=True))
        is_limited = reference.kind in ("credit", "settlement") and all(
            original.currency for original in originals
        )
        if is_limited and self._build_excess_error(reference, amounts, originals, balances, claim_lists):
            claim_lists = [await filter_effective_claims(self.repository, claims) for claims in other_claims]
            balances = list(map(self._calculate_balance, originals, claim_lists, strict=True))
            if error := self._build_excess_error(reference, amounts, originals, balances, claim_lists):
                self._add_error(error)
        return balances

    def _calculate_balance(self, original: Original, claims: Sequence[Claim]) -> AmountsByRate:
        if not original.currency:
            return {}
        balance = calculate_balance(original.amounts, original.currency, claims)
        return convert_amounts(balance, original.currency, self.invoice.currency)

    def _build_excess_error(
        self,
        reference: Reference,
        amounts: AmountsByRate,
        originals: Sequence[Original],
        balances: Sequence[AmountsByRate],
        claim_lists: Sequence[Sequence[Claim]],
    ) -> Diagnostic | None:
        balance, currency = add_amounts(balances), self.invoice.currency.code
        claims = [claim for claims in claim_lists for claim in claims]
        label = f"Invoice {', '.join(original.number for original in originals)}"
        margin = max(_get_conversion_margin(original, currency) for original in originals)
        for rate, amount in amounts.items():
            if amount.total > 0 and rate not in balance:
                message = f"{label} has no amount at {rate}, only at: {', '.join(balance)}."
                return Diagnostic("RATE_NOT_ON_ORIGINAL", message, reference.field)
        comparisons = [(f"at {rate}", amount, balance.get(rate, ZERO)) for rate, amount in amounts.items()]
        for scope, amount, left in (*comparisons, ("in total", sum_rates(amounts), sum_rates(balance))):
            if exceeds_balance(amount, Amount(left.taxable * margin, left.total * margin), len(claims)):
                numbers = ", ".join(claim.number for claim in claims[-MAX_LISTED_CLAIMS:])
                history = (
                    f" after {'…, ' if len(claims) > MAX_LISTED_CLAIMS else ''}{numbers}" if claims else ""
                )
                message = (
                    f"{label} has {currency} {left.total:.2f} left {scope}{history}, "
                    f"and this {reference.kind} is {amount.total:.2f}, both with VAT."
                )
                return Diagnostic("EXCEEDS_ORIGINAL", message, reference.field)
        return None

    def _find_own_claim(self, reference: Reference, claims: Sequence[Claim]) -> Claim | None:
        identity = (self.invoice.id, self.invoice.revision, reference.kind)
        return next(
            (claim for claim in claims if (claim.document, claim.revision, claim.kind) == identity), None
        )

    async def _add_claim(self, original_id: str, reference: Reference, amounts: AmountsByRate) -> None:
        if not self.errors:
            invoice = self.invoice
            claim = Claim(
                invoice.id, invoice.revision, reference.kind, invoice.number, invoice.currency, amounts
            )
            await self.repository.add_claim(original_id, claim)

    def _add_error(self, error: Diagnostic) -> None:
        (self.warnings if self.is_signed else self.errors).append(error)

    def _add_not_found_warning(self, reference: Reference, numbers: Sequence[str]) -> None:
        label = "prepayment invoice (386)" if reference.is_prepayment else "invoice"
        message = (
            f"No single stored {label} has the number {', '.join(numbers)}, so the amounts are not checked."
        )
        self.warnings.append(Diagnostic("ORIGINAL_NOT_FOUND", message, reference.field))

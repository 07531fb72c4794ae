"""Compares the invoices that a restore left in doubt with the numbers that the authority holds."""

import asyncio
import re
from collections.abc import Iterable
from itertools import batched

from msgspec import Struct
from msgspec.structs import replace

from handlers.ports import Store
from projections.summary import Listing, Summary
from services.actions import MAX_CONCURRENT_ACTIONS, SelectedVersions
from services.lost_interval import LOST_INTERVAL_CODE
from services.queries.search import DocumentFilter, count_matches, iter_matches

_LEADING_ZEROS = re.compile(r"(?<!\d)0+(?=\d)")


class Reconciliation(Struct):
    booked: SelectedVersions = {}
    not_booked: SelectedVersions = {}
    ambiguous: list[tuple[Summary, str]] = []
    """The invoices that stay in doubt, each with the reason."""
    unknown_numbers: list[str] = []
    """The listed numbers that no stored invoice has. Reports lack them until they are sent again."""
    rejected_numbers: list[str] = []
    """The listed numbers that are stored only as rejected, so were corrected after the backup."""


async def match_invoices(
    store: Store, scope: DocumentFilter, booked_numbers: Iterable[str]
) -> Reconciliation:
    """Classify the invoices of `scope`. One is not booked only if no listed number resembles its own."""
    numbers, result = set(booked_numbers), Reconciliation()
    similar_numbers = {_normalize_number(number): number for number in numbers}
    scope = replace(scope, kind="invoice")
    async for summary in iter_matches(store, replace(scope, states=("in_doubt",))):
        if all(error.code != LOST_INTERVAL_CODE for error in summary.progress.errors):
            continue
        if (similar_number := similar_numbers.get(_normalize_number(summary.number))) is None:
            result.not_booked[summary.id] = summary.version
        elif summary.number not in numbers:
            result.ambiguous.append((summary, f"The file has the similar number {similar_number}."))
        elif await count_matches(store, replace(scope, number=summary.number)) > 1:
            result.ambiguous.append((summary, "Another invoice or note has the same number."))
        else:
            result.booked[summary.id] = summary.version
    async for summary in iter_matches(store, replace(scope, states=("rejected",))):
        if summary.number in numbers and not await count_matches(
            store, replace(scope, number=summary.number, states=("accepted", "in_doubt"))
        ):
            result.rejected_numbers.append(summary.number)
    for batch in batched(sorted(numbers), MAX_CONCURRENT_ACTIONS, strict=False):
        listings = (Listing(scope.tenant, scope.environment, "invoice", 1, number=number) for number in batch)
        pages = await asyncio.gather(*map(store.projections.list_page, listings))
        result.unknown_numbers += (number for number, page in zip(batch, pages, strict=True) if not page)
    return result


def _normalize_number(number: str) -> str:
    """Remove what a spreadsheet program may change: case, punctuation, white space and leading zeros."""
    return "".join(filter(str.isalnum, _LEADING_ZEROS.sub("", number.casefold())))

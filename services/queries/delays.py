"""Finds sales that have neither a result nor a failure, long after they arrived.

An authority that accepts connections and never responds causes no failure until the call times out.
A document has no projection during its first call, so the open intake rows are sampled instead.
"""

import asyncio
from contextlib import suppress
from datetime import datetime, timedelta

from domain.environment import Environment
from domain.errors import ConcurrencyError
from domain.workflow.document import Document
from handlers.ports import IntakeRow, Store
from handlers.stored_document import read_stored_document
from projections.document_kind import get_operator_rules
from projections.summary import Summary
from services.document_reader import DECODE_ERRORS
from services.summaries import build_summary_by_size

DELAY_THRESHOLD = timedelta(seconds=20)
SAMPLE_SIZE = 10
LEASE_HORIZON = timedelta(minutes=5)
"""Longer than a lease, so that rows which a worker holds are included."""


async def list_delayed_sales(
    store: Store, tenant: str, environment: Environment, now: datetime
) -> list[Summary]:
    """Return, for each kind, a sale that the cloud sends and that is pending beyond DELAY_THRESHOLD."""
    rows = await store.intake.list_due(tenant, now + LEASE_HORIZON, SAMPLE_SIZE)
    documents = await asyncio.gather(*(_load_if_readable(store, row) for row in rows))
    oldest_by_kind: dict[str, Document] = {}
    for document in sorted(filter(None, documents), key=lambda document: document.origin.at):
        origin = document.origin
        if (
            origin.environment == environment
            and store.kinds[origin.kind].tax_currency
            and now - origin.at > DELAY_THRESHOLD
            and not (document.current.failure or document.current.terminal_event)
            and get_operator_rules(store.kinds, document).is_sent_by_cloud
        ):
            oldest_by_kind.setdefault(origin.kind, document)
    return [await build_summary_by_size(store.kinds, document, 0) for document in oldest_by_kind.values()]


async def _load_if_readable(store: Store, row: IntakeRow) -> Document | None:
    """Return None for a stale read or a corrupt document, neither of which may fail the overview."""
    with suppress(ConcurrencyError, *DECODE_ERRORS):
        return (await read_stored_document(store, row.id, row)).document
    return None

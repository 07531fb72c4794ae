"""Rebuilds the projections that an earlier release stored, from their streams.

Each store indexes the outdated projections, so an interrupted upgrade needs no checkpoint to resume, and
several processes can run it at once.
"""

import asyncio
import logging
from collections.abc import Sequence
from itertools import batched
from typing import get_args

from domain.environment import Environment
from domain.errors import ServiceUnavailableError
from handlers.ports import Store
from projections.summary import Scope, Summary
from services.accounts import list_tenants
from services.document_reader import DECODE_ERRORS, TruncatedStreamError, load_document
from services.projection_repair import LOAD_BATCH_SIZE
from services.scan import ProgressCallback, ignore_progress
from services.scan_pacing import wait_for_next_page

log = logging.getLogger(__name__)

REQUEST_TIMEOUT_SECONDS = 20
RETRY_DELAY_SECONDS = 60


class UpgradeInProgressError(ServiceUnavailableError):
    def __init__(self) -> None:
        super().__init__("Documents of an earlier release are still being indexed.")


async def upgrade_scope(store: Store, scope: Scope, progress: ProgressCallback = ignore_progress) -> set[str]:
    """Rebuild the outdated projections of `scope`. Return the IDs of those that remain, which are corrupt."""
    failed_ids: set[str] = set()
    attempted_ids: set[str] = set()
    while True:
        outdated_ids = set(
            await store.projections.list_outdated_ids(scope, LOAD_BATCH_SIZE + len(failed_ids))
        )
        if outdated_ids <= failed_ids:
            return outdated_ids
        failed_ids |= outdated_ids & attempted_ids
        attempted_ids = outdated_ids - failed_ids
        await asyncio.gather(*(_rebuild_summary(store, scope.tenant, id) for id in sorted(attempted_ids)))
        progress("Upgrade", len(attempted_ids))
        await wait_for_next_page(scope.tenant)


async def upgrade_scope_for_request(store: Store, scope: Scope) -> None:
    """Upgrade `scope` before a query that needs the current format. A timeout keeps the work done."""
    try:
        async with asyncio.timeout(REQUEST_TIMEOUT_SECONDS):
            await upgrade_scope(store, scope)
    except TimeoutError:
        raise UpgradeInProgressError from None


async def upgrade_store(store: Store) -> None:
    """Upgrade every scope, and retry while the store is unavailable. Servers run it in the background."""
    while True:
        try:
            for tenant in await list_tenants(store.records):
                for environment in get_args(Environment):
                    for kind in store.kinds:
                        if failed_ids := await upgrade_scope(store, Scope(tenant.id, environment, kind)):
                            log.error("Document %s is corrupt. Run `fiscalflow verify`.", min(failed_ids))
        except ServiceUnavailableError as error:
            log.error("The upgrade of the projections will be retried: %s", error)
            await asyncio.sleep(RETRY_DELAY_SECONDS)
        else:
            return


async def upgrade_summaries(store: Store, summaries: Sequence[Summary]) -> list[Summary]:
    """Return `summaries` with the current views, so that a listing need not wait for the whole upgrade."""
    upgraded = list(summaries)
    outdated = [(index, summary) for index, summary in enumerate(summaries) if summary.is_outdated]
    for batch in batched(outdated, LOAD_BATCH_SIZE, strict=False):
        rebuilt = await asyncio.gather(*(_load_summary(store, old.tenant, old.id) for _, old in batch))
        for (index, old), new in zip(batch, rebuilt, strict=True):
            # A later state might not match the listing's filters or its cursor.
            if new and (new.position, new.status, new.keys.state) == (
                old.position,
                old.status,
                old.keys.state,
            ):
                upgraded[index] = new
    return upgraded


async def _rebuild_summary(store: Store, tenant: str, id: str) -> None:
    if summary := await _load_summary(store, tenant, id):
        await store.projections.put_summary(summary, True)


async def _load_summary(store: Store, tenant: str, id: str) -> Summary | None:
    try:
        stored_document = await load_document(store, tenant, id)
        return stored_document.summary if stored_document else None
    except (*DECODE_ERRORS, TruncatedStreamError):
        return None

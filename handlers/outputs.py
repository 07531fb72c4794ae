"""What is derived from a document's commits: its projection, its webhook deliveries and notifications."""

from contextlib import suppress
from datetime import datetime

from domain.errors import ConcurrencyError
from domain.workflow.document import fold_commits
from domain.workflow.events import format_event_id, get_event_type
from handlers.ports import Notification, RowStatus
from handlers.unit_of_work import UnitOfWork
from projections.document_kind import build_view


async def try_commit_with_outputs(uow: UnitOfWork, status: RowStatus, lease_until: datetime | None) -> bool:
    """Do `uow.commit`, `store_outputs` and `uow.write_row` in one transaction, if the store has them.

    After False, the caller makes the separate writes. They meet any error again, but first record the
    authority's response, which a stale row or a damaged projection must not prevent.
    """
    context = uow.context
    if not (context.store.transactions and uow.pending_events) or uow.is_draft:
        return False
    with suppress(Exception):
        row = uow.row or await context.store.intake.get_row(uow.tenant, uow.id)
        if row and row.is_open:
            summary = await context.summary_builder(context.store.kinds, uow.document, uow.version + 1)
            deliveries = await context.webhooks.build_delivery_rows(uow.document, uow.commits, row.version)
            await uow.commit_with_row(row, status, lease_until, summary, deliveries)
            return True
    return False


async def store_outputs(uow: UnitOfWork) -> None:
    """Store the projection and webhook deliveries of the commits after the intake row's version.

    This must precede `uow.write_row`: nothing stores them later for a version that the row has reached.
    """
    if (await uow.get_row()).version < uow.version:
        await store_projection(uow)
        await enqueue_webhooks(uow)


async def store_projection(uow: UnitOfWork) -> None:
    store, likely_stored = uow.context.store, _get_projected_version(uow) > 0
    uow.summary = await uow.context.summary_builder(store.kinds, uow.document, uow.version)
    await store.projections.put_summary(uow.summary, likely_stored)


async def store_projection_if_changed(uow: UnitOfWork) -> None:
    """Store the projection if the commits of `uow` changed the view. Skipping it saves a Cosmos DB call."""
    kinds, version = uow.context.store.kinds, _get_projected_version(uow)
    if version == uow.version:
        return
    if version == 0 or build_view(kinds, fold_commits(uow.id, uow.stream[:version])) != build_view(
        kinds, uow.document
    ):
        await store_projection(uow)


async def enqueue_webhooks(uow: UnitOfWork) -> None:
    """Enqueue the webhook deliveries for the commits after the intake row's version."""
    row = await uow.get_row()
    if row.version < uow.version:
        for delivery in await uow.context.webhooks.build_delivery_rows(uow.document, uow.stream, row.version):
            with suppress(ConcurrencyError):
                await uow.context.store.intake.add_row(delivery)


async def publish_latest_event(uow: UnitOfWork) -> None:
    """Publish a notification for the latest committed event."""
    commit = uow.stream[-1]
    event, id = commit[-1], format_event_id(uow.id, uow.version, len(commit) - 1)
    await uow.context.publisher.publish_notification(
        Notification(id, get_event_type(event), event.at, uow.tenant, uow.id, uow.version)
    )


def _get_projected_version(uow: UnitOfWork) -> int:
    """Return the latest version that is probably projected. Only the row's version is certain."""
    return max(uow.loaded_version, uow.row.version if uow.row else 0)

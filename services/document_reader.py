"""Loads documents read-only from the store, without a master key, route or publisher."""

from domain.errors import ServiceUnavailableError
from domain.workflow.document import create_document
from handlers.conflicts import PersistentConflictError, retry_on_conflict
from handlers.ports import Store
from handlers.stored_document import StoredDocument, read_stored_document

DECODE_ERRORS = (ValueError, LookupError, TypeError, ArithmeticError)
"""The exceptions that decoding or folding a corrupt stream can raise."""


class TruncatedStreamError(ServiceUnavailableError):
    """A stream is still shorter than the version on its intake row after all retries."""


async def load_document(store: Store, tenant: str, id: str) -> StoredDocument | None:
    """Return the document, or None if `tenant` has none with this ID. The caller checks the environment."""

    async def read_row_and_stream() -> StoredDocument | None:
        row = await store.intake.get_row(tenant, id)
        return await read_stored_document(store, id, row) if row else None

    try:
        return await retry_on_conflict(read_row_and_stream)
    except PersistentConflictError:
        raise TruncatedStreamError(
            f"The stream of {id} is shorter than its intake row's version."
            " Run `fiscalflow restored` if the store was restored, or else `fiscalflow verify`."
        ) from None


async def load_document_by_stream(store: Store, id: str) -> StoredDocument | None:
    """Return the document for any tenant, even without an intake row.

    The row is read last, so its version may be ahead of the stream.
    """
    stream = await store.streams.load_commits(id)
    if not stream:
        return None
    return StoredDocument(
        store.kinds,
        id,
        await store.intake.get_row(create_document(id, stream[0][0]).origin.tenant, id),
        stream,
    )

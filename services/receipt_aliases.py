"""Finds a receipt by the provisional ID that its POS got from a new buffer, which later replaced that ID."""

from uuid import UUID

from handlers.ports import KeyValueStore
from services.accounts import ApiKey
from services.receipts import derive_receipt_document_id

_RECORD_KIND = "receipt-alias"


async def record_alias(records: KeyValueStore, key: ApiKey, provisional_id: UUID, receipt_id: UUID) -> None:
    alias_id = derive_receipt_document_id(key, str(provisional_id))
    document_id = derive_receipt_document_id(key, str(receipt_id))
    await records.claim_record(_RECORD_KIND, alias_id, document_id.encode())


async def find_aliased_id(records: KeyValueStore, alias_id: str) -> str | None:
    """Return the document's ID, if `alias_id` was derived from a provisional receipt ID."""
    record = await records.get_record(_RECORD_KIND, alias_id)
    return record.decode() if record else None

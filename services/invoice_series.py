"""Detects an invoice that is sent both to an edge unit and to the cloud, whose number series are separate.

The first of the two to reach the cloud claims the invoice's type, number and content for its own document.
"""

from datetime import datetime, timedelta

import msgspec
from msgspec import Struct

from domain.errors import ServiceUnavailableError
from domain.workflow.document import Document, Status
from domain.workflow.events import Content, RequestDiscovered
from domain.zatca.invoice_document import derive_id_from_number
from domain.zatca.metadata import read_invoice_metadata
from handlers.ports import KeyValueStore
from services.accounts import AccountRepository, ApiKey
from services.documents import DocumentService
from services.records import retry_record_update

_RECORD_KIND = "invoice-content"
# A claim precedes its document. After this time, the request that made it has failed.
_CLAIM_TIMEOUT = timedelta(minutes=2)


class _Claim(Struct, frozen=True):
    document_id: str
    at: datetime


async def resolve_invoice_id(
    documents: DocumentService, accounts: AccountRepository, key: ApiKey, id: str, request: RequestDiscovered
) -> str:
    """Return `id`, or the ID of the document if an edge unit has already uploaded this invoice."""
    if not any(unit.device for unit in await accounts.list_units(key.tenant, key.environment)):
        return id
    other = await _claim_content(documents, key, id, id, request.content)
    return other.id if other and not await documents.find_document(key.tenant, id) else id


async def find_cloud_original(
    documents: DocumentService, key: ApiKey, id: str, content: Content
) -> str | None:
    """Return the ID of the cloud's own document, if it has issued the edge unit's invoice `id` too."""
    invoice_type = read_invoice_metadata(content).invoice_type
    cloud_id = derive_id_from_number(key.tenant, key.environment, invoice_type, content.number, None)
    other = await _claim_content(documents, key, cloud_id, id, content)
    return cloud_id if other and other.id == cloud_id else None


async def restore_content_claim(
    records: KeyValueStore, accounts: AccountRepository, document: Document
) -> None:
    """Store the claim of the invoice `document` again, after the records were lost."""
    origin = document.origin
    if not any(unit.device for unit in await accounts.list_units(origin.tenant, origin.environment)):
        return
    claim = msgspec.json.encode(_Claim(document.id, origin.at))
    for content in (revision.content for revision in document.revisions):
        metadata = read_invoice_metadata(content)
        if document.status is not Status.REJECTED and not metadata.duplicate_of:
            cloud_id = derive_id_from_number(
                origin.tenant, origin.environment, metadata.invoice_type, content.number, None
            )
            await records.claim_record(_RECORD_KIND, f"{cloud_id}:{content.digest}", claim)


async def _claim_content(
    documents: DocumentService, key: ApiKey, cloud_id: str, id: str, content: Content
) -> Document | None:
    """Claim `content` for the document `id`, or return the other document that has it and is not rejected."""
    records, now = documents.context.store.records, documents.context.clock()
    record_key = f"{cloud_id}:{content.digest}"

    async def try_claim() -> Document | None:
        encoded, version = await records.get_versioned(_RECORD_KIND, record_key)
        if encoded:
            claim = msgspec.json.decode(encoded, type=_Claim)
            if claim.document_id == id:
                return None
            if uow := await documents.find_document(key.tenant, claim.document_id):
                digests = [revision.content.digest for revision in uow.document.revisions]
                if content.digest in digests and uow.document.status is not Status.REJECTED:
                    return uow.document
            # Two edge units may issue equal invoices, so neither waits for the other.
            elif cloud_id not in (id, claim.document_id):
                return None
            elif abs(now - claim.at) < _CLAIM_TIMEOUT:
                raise ServiceUnavailableError(
                    f"Invoice {content.number} is being stored as {claim.document_id}. Send it again."
                )
        await records.compare_and_swap(
            _RECORD_KIND, record_key, version, msgspec.json.encode(_Claim(id, now))
        )
        return None

    return await retry_record_update(try_claim)

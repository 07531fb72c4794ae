"""Detects a duplicate of a stored document, even if current settings or rules reject its request.

The store is read only after a validation error or a conflict, so a valid first request costs no extra read.
"""

from msgspec.structs import replace

from domain.edge_protocol import Upload
from domain.errors import ServiceUnavailableError
from domain.parsing import FieldError, MalformedRequestError, decode_body
from domain.russia import compute_sale_digest
from domain.russia.metadata import read_receipt_metadata
from domain.russia.stored_sale import read_sale
from domain.russia.unchecked_sale import compute_unchecked_digest
from domain.workflow.document import Document, create_document
from domain.workflow.events import RequestDiscovered
from domain.zatca.edge_invoice import compute_upload_hash, derive_duplicate_id, has_upload
from domain.zatca.invoice_document import derive_invoice_id
from domain.zatca.unchecked_invoice import read_unchecked_invoice
from domain.zatca.unit_protocol import EdgeInvoice, ReportingStatus
from handlers.unit_of_work import UnitOfWork
from projections.kinds.reporting_status import build_reporting_status
from services import receipts
from services.accounts import ApiKey
from services.cpu_pool import run_by_size
from services.documents import DocumentService, IdempotencyConflictError


async def create_online_receipt(
    documents: DocumentService, key: ApiKey, idempotency_key: str, request: RequestDiscovered
) -> UnitOfWork:
    """Store the sale or return its existing receipt.

    Raises IdempotencyConflictError if `idempotency_key` was used for a different sale.
    """
    receipt_ids = receipts.generate_receipt_ids(idempotency_key)
    while True:
        receipt_id = next(receipt_ids)
        id = receipts.derive_receipt_document_id(key, receipt_id)
        try:
            uow = await documents.create_leased_document(
                id, replace(request, content=replace(request.content, number=receipt_id))
            )
        except IdempotencyConflictError:
            if not (stored_uow := await documents.find_document(key.tenant, id)):
                raise ServiceUnavailableError(
                    f"The intake row of document {id} exists but could not be read."
                ) from None
            uow = stored_uow
            if receipts.belongs_to_other_key(uow.document, idempotency_key):
                continue
            if not _resolves_to_stored_sale(request, uow.document):
                raise
        if not receipts.belongs_to_other_key(uow.document, idempotency_key):
            return uow


async def find_repeated_upload(
    documents: DocumentService, key: ApiKey, upload: Upload, validation_error: MalformedRequestError
) -> UnitOfWork | None:
    """Return the receipt that this device has already uploaded with the same sale and signer, or None."""
    if not (sale_digest := compute_unchecked_digest(decode_body(bytes(upload.sale)), validation_error)):
        return None
    uow = await documents.find_document(
        key.tenant, receipts.derive_receipt_document_id(key, str(upload.receipt_id))
    )
    expected = receipts.format_content_digest(key, upload.signer, sale_digest)
    return uow if uow and uow.document.origin.content.digest == expected else None


async def find_repeated_invoice(
    documents: DocumentService, key: ApiKey, text: str, validation_error: MalformedRequestError
) -> UnitOfWork | None:
    """Return the invoice that has `text` as the request of one of its revisions, or None."""
    id = await run_by_size(
        key.tenant, len(text), _derive_unchecked_id, key, text, validation_error.field_errors, None
    )
    if not id or not (uow := await documents.find_document(key.tenant, id)):
        return None
    stored_texts = [revision.content.request for revision in uow.document.revisions]
    length = max(map(len, [text, *stored_texts]))
    return uow if await run_by_size(key.tenant, length, _matches_any_request, text, stored_texts) else None


def _derive_unchecked_id(
    key: ApiKey, text: str, field_errors: tuple[FieldError, ...], edge_unit_name: str | None
) -> str | None:
    invoice = read_unchecked_invoice(text, MalformedRequestError(*field_errors))
    return derive_invoice_id(key.tenant, key.environment, invoice, edge_unit_name) if invoice else None


def _matches_any_request(text: str, stored_texts: list[str]) -> bool:
    invoice = read_unchecked_invoice(text, MalformedRequestError())
    return invoice is not None and any(map(invoice.matches_request, stored_texts))


async def find_repeated_edge_invoice(
    documents: DocumentService,
    key: ApiKey,
    upload: Upload,
    edge_invoice: EdgeInvoice,
    validation_error: MalformedRequestError,
) -> ReportingStatus | None:
    """Return the status of the invoice for which this device has already uploaded `edge_invoice`, or None."""
    text, field_errors = edge_invoice.request, validation_error.field_errors
    if not (
        id := await run_by_size(
            key.tenant, len(text), _derive_unchecked_id, key, text, field_errors, key.device or ""
        )
    ):
        return None
    for candidate_id in (derive_duplicate_id(id, edge_invoice), id):
        uow = await documents.find_document(key.tenant, candidate_id)
        if uow and has_upload(uow.document, compute_upload_hash(upload)):
            return build_reporting_status(uow.document, edge_invoice)
    return None


async def find_repeated_sale(
    documents: DocumentService,
    key: ApiKey,
    idempotency_key: str,
    text: str,
    validation_error: MalformedRequestError,
) -> UnitOfWork | None:
    if not (sale_digest := compute_unchecked_digest(text, validation_error)):
        return None
    receipt_ids = receipts.generate_receipt_ids(idempotency_key)
    while uow := await documents.find_document(
        key.tenant, receipts.derive_receipt_document_id(key, next(receipt_ids))
    ):
        if not receipts.belongs_to_other_key(uow.document, idempotency_key):
            expected = receipts.format_content_digest(key, "cloud", sale_digest)
            return uow if uow.document.origin.content.digest == expected else None
    return None


def _resolves_to_stored_sale(request: RequestDiscovered, document: Document) -> bool:
    """Return whether `request` differs from the stored online sale only by stating a default that it used."""
    is_online = read_receipt_metadata(document.origin.content).device is None
    sale = read_sale(create_document(document.id, request))
    return is_online and compute_sale_digest(sale) == compute_sale_digest(read_sale(document))

"""Stores the receipts and invoices that edge agents upload."""

import asyncio
import logging
from uuid import UUID

import msgspec
from msgspec.structs import replace

from domain.edge_protocol import (
    Upload,
    UploadBatch,
    UploadBatchResult,
    UploadResult,
)
from domain.errors import ServiceUnavailableError
from domain.parsing import FieldError, MalformedRequestError, decode_struct
from domain.workflow.document import Document, create_document, fold_commits
from domain.workflow.events import InputReceived, Metadata, RequestDiscovered
from domain.zatca.unit_protocol import EdgeInvoice
from services import arrivals, atol_uploads, edge_units, receipts, repeats
from services.accounts import AccountRepository, ApiKey
from services.device_history import DeviceHistory
from services.documents import DocumentService, IdempotencyConflictError
from services.receipt_aliases import record_alias

log = logging.getLogger(__name__)

_CONFLICT_MESSAGE = (
    "This receipt_id already belongs to a sale with other content, signer, signature or device."
)
_SIGNATURE_FIELDS = ("fn_number", "fiscal_doc_number", "fiscal_sign", "total")
_SIGNER_CONFLICT_MESSAGE = "ofd_acknowledged and drive_removed must be false when signer is cloud."


async def store_batch(
    documents: DocumentService, accounts: AccountRepository, key: ApiKey, batch: UploadBatch
) -> UploadBatchResult:
    """Store each upload of `batch` independently and idempotently, and return one result for each."""
    context = documents.context
    # The page comes first: a stored sale that the history lacked would be doubled by a resend.
    try:
        history = DeviceHistory(documents, accounts, key)
        cursor = await history.append_page(batch.history) if batch.history else None
    except ServiceUnavailableError as error:
        if not batch.receipts:
            raise
        return UploadBatchResult(
            context.clock(), [UploadResult("unavailable", str(error))] * len(batch.receipts)
        )
    stored_sequences: list[int] = []
    results = await asyncio.gather(
        *(
            _process_upload(documents, accounts, key, batch, raw_upload, stored_sequences)
            for raw_upload in batch.receipts
        )
    )
    await arrivals.record_arrivals(context.store.records, key, batch.installation, stored_sequences)
    return UploadBatchResult(context.clock(), results, cursor)


async def _process_upload(
    documents: DocumentService,
    accounts: AccountRepository,
    key: ApiKey,
    batch: UploadBatch,
    raw_upload: msgspec.Raw,
    stored_sequences: list[int],
) -> UploadResult:
    try:
        upload = decode_struct(raw_upload, Upload)
        if batch.sent_at and upload.signer != "till":  # An edge unit's time is in its signed XML.
            sold_at = receipts.correct_sale_time(upload.sold_at, batch.sent_at, documents.context.clock())
            upload = replace(upload, sold_at=sold_at)
        result = await _store_upload(documents, accounts, key, batch.installation, upload)
    except (MalformedRequestError, edge_units.UnitOwnershipError) as error:
        return UploadResult("refused", str(error))
    except IdempotencyConflictError:
        return UploadResult("refused", _CONFLICT_MESSAGE)
    except ServiceUnavailableError as error:
        return UploadResult("unavailable", str(error))
    except Exception:
        log.exception("Failed to store a receipt uploaded with key %s", key.id)
        return UploadResult("refused", "An unexpected error was logged in the cloud.")
    stored_sequences.append(upload.sequence)
    return result


async def _store_upload(
    documents: DocumentService, accounts: AccountRepository, key: ApiKey, installation: UUID, upload: Upload
) -> UploadResult:
    if upload.signer == "till":
        edge_invoice = decode_struct(upload.sale, EdgeInvoice)
        try:
            return await edge_units.store_edge_invoice(documents, accounts, key, upload, edge_invoice)
        except MalformedRequestError as error:
            reporting_status = await repeats.find_repeated_edge_invoice(
                documents, key, upload, edge_invoice, error
            )
            if not reporting_status:
                raise
        return UploadResult("stored", invoice=reporting_status)
    now = documents.context.clock()
    try:
        id, discovered = receipts.build_uploaded_receipt(key, installation, upload, now)
    except MalformedRequestError as error:
        if not (existing_uow := await repeats.find_repeated_upload(documents, key, upload, error)):
            raise
        # The upload may carry new inputs, such as the signature, so it is processed with the stored request.
        id, discovered = existing_uow.id, replace(existing_uow.document.origin, at=now)
    if upload.provisional_id:
        records = documents.context.store.records
        await record_alias(records, key, upload.provisional_id, upload.receipt_id)
    if upload.signer == "cloud":
        return await _store_cloud_signed_upload(documents, id, discovered, upload)
    inputs = receipts.extract_inputs(upload)
    uow = await documents.enqueue_document(
        id, discovered, *([InputReceived(at=now, metadata=inputs)] if inputs else [])
    )
    if uow:
        await documents.append_input(
            uow,
            lambda document: receipts.decide_input_events(
                document, _omit_known_signature(document, inputs), now
            ),
        )
    return UploadResult("stored")


def _omit_known_signature(document: Document, inputs: Metadata) -> Metadata:
    """After a restore, an operator may enter a stored signature again, without its descriptive fields."""
    stored, uploaded = document.inputs.get("fiscal_doc"), inputs.get("fiscal_doc")
    if stored and uploaded and all(stored[name] == uploaded[name] for name in _SIGNATURE_FIELDS):
        return {name: value for name, value in inputs.items() if name != "fiscal_doc"}
    return inputs


async def _store_cloud_signed_upload(
    documents: DocumentService, id: str, discovered: RequestDiscovered, upload: Upload
) -> UploadResult:
    if upload.ofd_acknowledged or upload.drive_removed:
        raise MalformedRequestError(FieldError(("signer",), _SIGNER_CONFLICT_MESSAGE, "value_error"))
    initial_events = atol_uploads.build_initial_events(create_document(id, discovered), upload, discovered.at)
    uow = await documents.enqueue_document(id, discovered, *initial_events)
    if uow is None:
        return (
            atol_uploads.build_upload_result(fold_commits(id, [[discovered, *initial_events]]))
            if initial_events
            else UploadResult("stored")
        )
    await documents.append_input(
        uow, lambda document: atol_uploads.decide_upload_events(document, upload, discovered.at)
    )
    return atol_uploads.build_upload_result(uow.document)

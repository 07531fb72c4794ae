"""Registers edge units, and stores the signed invoices that they upload as workflow documents."""

import hashlib
from datetime import datetime

import msgspec
from msgspec.structs import replace

from domain.edge_protocol import ReportedSignature, Upload, UploadResult
from domain.errors import ServiceUnavailableError
from domain.parsing import validate_request
from domain.workflow.document import Document
from domain.workflow.events import Content
from domain.zatca.edge_invoice import (
    ReceivedInvoice,
    build_input_event,
    build_uploaded_content,
    compute_upload_hash,
    decide_upload_events,
    derive_duplicate_id,
    get_received_invoice,
    get_received_invoices,
    mark_as_duplicate,
)
from domain.zatca.invoice_document import (
    EDGE_UNIT_ROUTE,
    build_discovered_event,
    build_field_error,
    derive_invoice_id,
)
from domain.zatca.parties import Seller
from domain.zatca.request import parse_invoice_request
from domain.zatca.unit import EDGE_UNIT_PROFILE, Credentials, Unit
from domain.zatca.unit_protocol import (
    ChainHead,
    DeviceIdentity,
    EdgeInvoice,
    UnitRegistration,
)
from handlers.ports import KeyValueStore
from handlers.unit_of_work import UnitOfWork
from projections.kinds.invoice_view import build_invoice_view
from projections.kinds.reporting_status import build_reporting_status
from services.accounts import AccountRepository, ApiKey
from services.cpu_pool import run_by_size
from services.documents import DocumentService, IdempotencyConflictError
from services.invoice_series import find_cloud_original

MAX_UNITS_PER_DEVICE = 100


class UnitOwnershipError(Exception):
    """The unit, or its name, belongs to the cloud or to another device."""


async def check_device_identity(accounts: AccountRepository, key: ApiKey) -> DeviceIdentity:
    """Return the identity of the key's device, or raise UnitOwnershipError if a cloud unit has its name.

    Called before onboarding, so that no OTP is used for a unit that cannot be registered.
    """
    same_name_units = [
        candidate
        for candidate in await accounts.list_units(key.tenant, key.environment, bypass_cache=True)
        if candidate.name == key.device
    ]
    _reject_cloud_units(same_name_units)
    return DeviceIdentity(key.tenant, key.environment, key.device or "")


async def register_unit(
    accounts: AccountRepository,
    records: KeyValueStore,
    key: ApiKey,
    registration: UnitRegistration,
    now: datetime,
) -> Unit:
    """Register an edge unit, idempotently.

    The unit's ID is derived from its certificate, so each certificate has one chain and one owner.
    """
    name = (await check_device_identity(accounts, key)).name
    id = hashlib.sha256(f"{key.tenant}:{key.environment}:{registration.token}".encode()).hexdigest()[:32]
    seller = validate_request(Seller, registration.seller)
    credentials = Credentials("", registration.token, registration.secret)
    unit = Unit(
        id, key.tenant, key.environment, name, seller, now, credentials, EDGE_UNIT_PROFILE, device=name
    )
    try:
        _ = unit.expires_at
    except ValueError:
        raise build_field_error("Contains no certificate", "token") from None

    units = await accounts.list_units(key.tenant, key.environment)
    certificate_owner = next(
        (
            candidate
            for candidate in units
            if candidate.credentials and candidate.credentials.token == registration.token
        ),
        None,
    )
    if certificate_owner and certificate_owner.device == name:
        return certificate_owner

    async def prepare_replacement(predecessors: list[Unit]) -> None:
        _reject_cloud_units(predecessors)
        if len(predecessors) >= MAX_UNITS_PER_DEVICE:
            raise UnitOwnershipError(
                f"This device has had {MAX_UNITS_PER_DEVICE} certificates. "
                "Issue a key for another device name."
            )
        if certificate_owner or await records.claim_record("unit-owner", id, name.encode()) != name.encode():
            raise UnitOwnershipError(
                "This certificate is another unit's. Onboard this edge unit with an OTP of its own."
            )
        for predecessor in predecessors:
            await records.put_record(
                "replaced-chain", f"{key.tenant}:{key.environment}:{predecessor.id}", predecessor.id.encode()
            )

    return await accounts.append_unit(unit, prepare_replacement)


async def list_replaced_chains(records: KeyValueStore, *scope: str) -> list[str]:
    """Return the IDs of chains that were replaced by onboarding an edge unit again. Needs no master key.

    `scope` is a tenant and an environment, or empty for all.
    """
    prefix = "".join(f"{part}:" for part in scope)
    return [id.decode() for id in await records.scan_records("replaced-chain", prefix)]


async def store_edge_invoice(
    documents: DocumentService,
    accounts: AccountRepository,
    key: ApiKey,
    upload: Upload,
    edge_invoice: EdgeInvoice,
) -> UploadResult:
    """Store `edge_invoice` idempotently, in any upload order. A new invoice has no status yet."""
    await require_unit_owner(accounts, key, edge_invoice.unit)
    now, upload_hash = documents.context.clock(), compute_upload_hash(upload)
    id, content = await run_by_size(
        key.tenant, len(edge_invoice.request), _parse_upload, key, edge_invoice, upload_hash
    )
    received = ReceivedInvoice(edge_invoice, content.digest, upload.reported, upload.rejection_reason)

    async def enqueue_or_find(id: str, content: Content) -> UnitOfWork | None:
        """Return None if the document is new, and otherwise the stored one."""
        discovered = build_discovered_event(key.tenant, key.environment, EDGE_UNIT_ROUTE, content, now)
        try:
            return await documents.enqueue_document(
                id, discovered, build_input_event(upload_hash, received, now)
            )
        except IdempotencyConflictError:
            # The buyer already has this signed invoice, so it must be stored despite the conflict.
            if stored := await documents.find_document(key.tenant, id):
                return stored
            raise ServiceUnavailableError(
                f"The intake row of document {id} exists but could not be read."
            ) from None

    if cloud_id := await find_cloud_original(documents, key, id, content):
        content = mark_as_duplicate(content, cloud_id)
    uow = await enqueue_or_find(id, content)
    if uow and (duplicate_id := await _resolve_duplicate_number(documents, uow, received)):
        content = mark_as_duplicate(content, id)
        uow = await enqueue_or_find(duplicate_id, content)
    if uow is None:
        return UploadResult("stored")
    await documents.append_input(uow, lambda document: decide_upload_events(document, content, received, now))
    document, other_signature = uow.document, None
    status = build_reporting_status(document, edge_invoice)
    if get_received_invoice(document, document.current).invoice.first_hash != edge_invoice.first_hash:
        other_signature = msgspec.convert(
            build_invoice_view(document), ReportedSignature, from_attributes=True
        )
        # This signature is never reported, so the route does not check its ICV.
        if await _is_icv_taken(documents.context.store.records, edge_invoice):
            status = replace(status, forked=True)
    return UploadResult("stored", invoice=status, other_signature=other_signature)


async def _is_icv_taken(records: KeyValueStore, invoice: EdgeInvoice) -> bool:
    """Return whether a chain entry with another hash is recorded for `invoice.icv`."""
    recorded_hash = await records.get_record("icv", f"{invoice.unit}:{invoice.icv}")
    return recorded_hash not in (None, invoice.hash.encode())


def _parse_upload(key: ApiKey, edge_invoice: EdgeInvoice, upload_hash: str) -> tuple[str, Content]:
    """Return the document ID and the content of `edge_invoice`."""
    request, unit_name = parse_invoice_request(edge_invoice.request), key.device or ""
    id = derive_invoice_id(key.tenant, key.environment, request, unit_name)
    return id, build_uploaded_content(request, edge_invoice, unit_name, upload_hash)


async def is_chain_head_stale(records: KeyValueStore, head: ChainHead) -> bool:
    """Return whether a chain entry is already recorded for the edge unit's next ICV, `head.icv + 1`."""
    return await records.get_record("icv", f"{head.unit}:{head.icv + 1}") is not None


async def restore_chain_links(records: KeyValueStore, document: Document) -> None:
    """Store the chain entries of an edge unit's `document` again, as its route did when it verified them."""
    for revision in document.revisions:
        if document.origin.route == EDGE_UNIT_ROUTE and revision.submission:
            invoice = get_received_invoice(document, revision).invoice
            await records.claim_record("icv", f"{invoice.unit}:{invoice.icv}", invoice.hash.encode())


def _reject_cloud_units(units: list[Unit]) -> None:
    for unit in units:
        if unit.device is None:
            raise UnitOwnershipError(
                f"The cloud has a unit named {unit.name!r}. Issue a key for another device name."
            )


async def require_unit_owner(accounts: AccountRepository, key: ApiKey, id: str) -> None:
    try:
        unit = await accounts.get_unit(key.tenant, key.environment, id)
    except LookupError:
        advice = "Run `fiscalflow edge onboard` with no OTP, to register the unit again."
        raise UnitOwnershipError(
            f"The cloud does not know the unit that signed this invoice. {advice}"
        ) from None
    if unit.device != key.device:
        raise UnitOwnershipError("The unit that signed this invoice is not this device's.")


async def _resolve_duplicate_number(
    documents: DocumentService, uow: UnitOfWork, received: ReceivedInvoice
) -> str | None:
    """Return a separate document ID if a restored edge unit reused the number for another invoice."""
    stored_invoices = get_received_invoices(uow.document).values()
    if any(other.invoice.first_hash == received.invoice.first_hash for other in stored_invoices):
        return None
    duplicate_id = derive_duplicate_id(uow.id, received.invoice)
    is_same_sale = any(other.digest == received.digest for other in stored_invoices)
    return (
        None if is_same_sale and not await documents.find_document(uow.tenant, duplicate_id) else duplicate_id
    )

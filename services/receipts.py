"""Converts online and uploaded sales to workflow events."""

import hashlib
from collections.abc import Iterator
from datetime import datetime, time, timedelta, timezone
from itertools import count
from uuid import UUID

import msgspec

from domain.edge_protocol import SignerKind, Upload
from domain.parsing import decode_body, parse_request
from domain.russia import (
    ALL_FEATURES,
    ResolvedSale,
    Sale,
    ShopSettings,
    compute_sale_digest,
    resolve_sale,
    validate_correction_date,
)
from domain.russia.metadata import ReceiptInputs, ReceiptMetadata, read_receipt_inputs, read_receipt_metadata
from domain.workflow.decisions import MAX_CLOCK_SKEW
from domain.workflow.document import Document, Status, derive_document_id
from domain.workflow.events import Commit, Content, InputReceived, Metadata, RequestDiscovered, RequestRevised
from services.accounts import ApiKey
from services.documents import IdempotencyConflictError

ROUTES: dict[SignerKind, str] = {"register": "russia.register", "cloud": "russia.atol"}

MOSCOW = timezone(timedelta(hours=3))


def derive_receipt_document_id(key: ApiKey, receipt_id: str) -> str:
    """Derive the ID without the signer or device, so that another route cannot duplicate a sale."""
    return derive_document_id(key.tenant, key.environment, "receipt", receipt_id)


def generate_receipt_ids(idempotency_key: str) -> Iterator[str]:
    """Yield an infinite sequence of IDs. The key's receipt has the first one that no other key owns.

    Stored receipts depend on this sequence. Its first ID is not unique to the key: `UUID()` ignores hyphens,
    braces, letter case and more, and one key may equal the ID derived from another.
    """
    try:
        first_id = str(UUID(idempotency_key))
    except ValueError:
        first_id = derive_document_id("idempotency key", idempotency_key)
    yield first_id
    for collision_count in count(1):
        yield derive_document_id("idempotency key", idempotency_key, str(collision_count))


def belongs_to_other_key(document: Document, idempotency_key: str) -> bool:
    """Return whether the receipt was created with a different idempotency key.

    A receipt with no key hash (from an edge agent or an older release) may be this key's, so it gives False.
    """
    key_hash = read_receipt_metadata(document.origin.content).idempotency_key_sha256
    return key_hash not in (None, _hash_key(idempotency_key))


def format_content_digest(key: ApiKey, signer: SignerKind, sale_digest: str) -> str:
    """Include the signer and device, so that the same sale with different ones is a conflict."""
    return f"{sale_digest}:{signer}:{key.device or ''}"


def build_online_receipt(
    key: ApiKey, idempotency_key: str, text: str, defaults: ShopSettings, now: datetime
) -> tuple[str, RequestDiscovered, ResolvedSale]:
    receipt_id, sale = next(generate_receipt_ids(idempotency_key)), parse_request(Sale, text)
    resolved_sale = resolve_sale(sale, defaults, ALL_FEATURES)
    sold_at = now.astimezone(MOSCOW)
    validate_correction_date(resolved_sale, sold_at.date())
    id, request = _build_receipt(
        key,
        receipt_id,
        "cloud",
        resolved_sale,
        compute_sale_digest(sale),
        sold_at,
        now,
        idempotency_key_sha256=_hash_key(idempotency_key),
    )
    return id, request, resolved_sale


def build_uploaded_receipt(
    key: ApiKey, installation: UUID, upload: Upload, now: datetime
) -> tuple[str, RequestDiscovered]:
    sale = resolve_sale(parse_request(Sale, decode_body(bytes(upload.sale))), ShopSettings(), ALL_FEATURES)
    return _build_receipt(
        key,
        str(upload.receipt_id),
        upload.signer,
        sale,
        compute_sale_digest(sale),
        upload.sold_at,
        now,
        installation=str(installation),
        sequence=upload.sequence,
        hlc=upload.hlc,
    )


def correct_sale_time(sold_at: datetime, sent_at: datetime, now: datetime) -> datetime:
    """Return `sold_at` on the cloud's clock. It and the upload's `sent_at` are on the shop's clock.

    The shop's clock may have been right at the sale, so `sold_at` is kept unless it shares the error.
    """
    offset = now - sent_at
    is_slow = offset > MAX_CLOCK_SKEW and sold_at <= sent_at
    is_fast = sold_at > now + MAX_CLOCK_SKEW
    if not (is_slow or is_fast):
        return sold_at
    return (now - max(sent_at - sold_at, timedelta())).astimezone(sold_at.tzinfo)


def extract_inputs(upload: Upload) -> Metadata:
    inputs: Metadata = msgspec.to_builtins(
        ReceiptInputs(
            upload.fiscal_doc, upload.ofd_acknowledged, upload.drive_removed, upload.rejection_reason or None
        )
    )
    return inputs


def decide_input_events(document: Document, inputs: Metadata, now: datetime) -> Commit:
    """Return the events for the `inputs` that `document` lacks.

    Raises IdempotencyConflictError if `fiscal_doc` differs from the stored one, as a signature is immutable.
    """
    stored_doc = read_receipt_inputs(document).fiscal_doc
    if stored_doc and msgspec.convert(inputs, ReceiptInputs).fiscal_doc not in (None, stored_doc):
        raise IdempotencyConflictError
    new_inputs = {name: value for name, value in inputs.items() if name not in document.inputs}
    if not new_inputs or document.status is Status.CLEARED:
        return []
    received = InputReceived(at=now, metadata=new_inputs)
    added = msgspec.convert(new_inputs, ReceiptInputs)
    is_confirmed = added.ofd_acknowledged and document.current.dismissed
    if is_confirmed or (added.fiscal_doc and document.current.terminal_event):
        # The receipt is signed although the register had rejected it or an operator had dismissed it.
        return [received, RequestRevised(at=now, by="the shop", content=document.current.content)]
    return [received]


def _hash_key(idempotency_key: str) -> str:
    # Header values are decoded as Latin-1, so this hashes the bytes that the client sent.
    return hashlib.sha256(idempotency_key.encode("latin-1")).hexdigest()


def _build_receipt(
    key: ApiKey,
    receipt_id: str,
    signer: SignerKind,
    sale: ResolvedSale,
    sale_digest: str,
    sold_at: datetime,
    now: datetime,
    *,
    idempotency_key_sha256: str | None = None,
    installation: str | None = None,
    sequence: int | None = None,
    hlc: str | None = None,
) -> tuple[str, RequestDiscovered]:
    metadata = ReceiptMetadata(
        signer,
        key.device,
        sale.pos_id,
        sale.type,
        f"{sale.total:.2f}",
        idempotency_key_sha256,
        installation,
        sequence,
        hlc,
        f"{sale.change:.2f}",
        sale.buyer_name,
        sale.buyer_inn,
    )
    if sale.correction and sale.correction.base_date != sold_at.date():
        # Listings, reports and exports must have a correction in the tax period that it corrects.
        sold_at = datetime.combine(sale.correction.base_date, time(), sold_at.tzinfo)
    content = Content(
        request=msgspec.json.encode(sale).decode(),
        digest=format_content_digest(key, signer, sale_digest),
        number=receipt_id,
        issued_at=sold_at,
        metadata=msgspec.to_builtins(metadata),
    )
    return derive_receipt_document_id(key, receipt_id), RequestDiscovered(
        at=now,
        tenant=key.tenant,
        environment=key.environment,
        kind="receipt",
        route=ROUTES[signer],
        content=content,
    )

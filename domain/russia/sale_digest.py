"""The digest of a sale's canonical form.

Digests are stored permanently to detect repeated requests. The fields are therefore listed explicitly,
and adding one must not change the digest of a sale that omits it.
"""

import hashlib
import json
import unicodedata
from collections import defaultdict

from domain.russia.resolved import ResolvedItem, ResolvedSale
from domain.russia.sale import Item, Sale

_encode_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def compute_sale_digest(sale: Sale | ResolvedSale) -> str:
    """Return a SHA-256 that ignores number formatting, explicit defaults, and payment order and splits.

    The digest of a `Sale` does not depend on the shop's settings, so it suits an idempotency key.
    """
    kopecks_by_type: dict[str, int] = defaultdict(int)
    for payment in sale.payments:
        if payment.amount:
            kopecks_by_type[payment.type] += int(payment.amount * 100)
    canonical_form: list[object] = [
        sale.pos_id,
        sale.type,
        sale.tax_system,
        [_canonicalize_item(item) for item in sale.items],
        sorted(kopecks_by_type.items()),
        _normalize_name(sale.cashier),
        sale.cashier_inn,
        sale.buyer_contact,
    ]
    # Each field that version 1 lacked is appended as a named pair, and only if it is set.
    if not isinstance(sale, ResolvedSale) and sale.discount:
        canonical_form.append(("discount", int(sale.discount * 100)))
    if correction := sale.correction:
        basis = (correction.type, str(correction.base_date), correction.base_number)
        canonical_form.append(("correction", *basis, correction.original_fiscal_sign))
    if sale.buyer_inn or sale.buyer_name:
        canonical_form.append(("buyer", sale.buyer_inn, _normalize_name(sale.buyer_name)))
    if not sale.print:
        canonical_form.append(("print", False))
    if sale.prepayment_receipts:
        canonical_form.append(("prepayment_receipts", sale.prepayment_receipts))
    return hashlib.sha256(_encode_json(canonical_form).encode()).hexdigest()


def _normalize_name(name: str | None) -> str | None:
    return name and unicodedata.normalize("NFC", name)


def _canonicalize_item(item: Item | ResolvedItem) -> list[object]:
    canonical_form: list[object] = [
        unicodedata.normalize("NFC", item.name),
        int(item.price * 100),
        int(item.quantity * 1_000_000),
        int(item.total * 100),
        item.vat_rate,
        item.measure if isinstance(item, ResolvedItem) else item.unit,
        item.payment_method,
        item.payment_object,
    ]
    if not isinstance(item, ResolvedItem):
        if item.discount:
            canonical_form.append(("discount", int(item.discount * 100)))
        if item.discountable is not None:
            canonical_form.append(("discountable", item.discountable))
    if marking := item.marking:
        canonical_form.append(("marking", marking.code, marking.fraction))
        if permission := marking.permission:
            module = (permission.instance, permission.version)
            canonical_form.append(("permission", permission.request_id, permission.timestamp, *module))
    if item.agent_type:
        canonical_form.append(("agent_type", item.agent_type))
    if supplier := item.supplier:
        canonical_form.append(("supplier", supplier.inn, _normalize_name(supplier.name), supplier.phone))
    return canonical_form

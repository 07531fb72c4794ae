"""Identifies an invoice without validating it, to recognise a duplicate that the current rules reject."""

import json
from typing import Any

from msgspec import Struct

from domain.parsing import MalformedRequestError, read_json
from domain.refused_json import read_rejected_json
from domain.zatca.fields import normalize_invoice_number

_DEFAULT_INVOICE_TYPE = "388"

_encode_canonical = json.JSONEncoder(sort_keys=True, default=str).encode


class UncheckedInvoice(Struct, frozen=True):
    invoice_type: str
    invoice_number: str
    body: dict[str, Any]

    def matches_request(self, stored_text: str) -> bool:
        """Compare the JSON values with `stored_text`, ignoring whitespace, escaping and key order."""
        try:
            return _encode_canonical(self.body) == _encode_canonical(read_json(stored_text))
        except MalformedRequestError, RecursionError:
            return False


def read_unchecked_invoice(text: str, error: MalformedRequestError) -> UncheckedInvoice | None:
    """Return the invoice in `text`, or None unless it is a JSON object with an invoice_number."""
    body = read_rejected_json(text, error)
    if not isinstance(body, dict) or not isinstance(
        number := normalize_invoice_number(body.get("invoice_number")), str
    ):
        return None
    invoice_type = body.get("invoice_type")
    if not isinstance(invoice_type, str | int | None):
        return None
    return UncheckedInvoice(str(invoice_type or "").strip() or _DEFAULT_INVOICE_TYPE, number, body)

"""Builds an invoice's file name, as section 14 of ZATCA's XML Implementation Standard defines it."""

import re
from datetime import datetime

from domain.zatca.fields import RIYADH

MAX_STEM_BYTES = 200
"""File systems allow 255 bytes, and a number of 127 Arabic letters takes 254."""

_NON_ALPHANUMERIC = re.compile(r"[\W_]")
# The seller precedes the buyer, and "<" is escaped in text. Parsing the XML would slow an export.
_SELLER_VAT_NUMBER = re.compile(r"<(?:\w+:)?CompanyID\b[^>]*>\s*([0-9]{15})")


def build_file_stem(xml: str, issued_at: datetime, invoice_number: str) -> str:
    """Return the name without a suffix, such as `399999999900003_20261231T100000_S-31-4`."""
    vat_number = match[1] if (match := _SELLER_VAT_NUMBER.search(xml)) else ""
    timestamp = f"{issued_at.astimezone(RIYADH):%Y%m%dT%H%M%S}"
    stem = f"{vat_number}_{timestamp}_{_NON_ALPHANUMERIC.sub('-', invoice_number)}"
    return stem.encode()[:MAX_STEM_BYTES].decode(errors="ignore")

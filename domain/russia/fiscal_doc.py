"""The fiscal document of a signed receipt, and its QR code text."""

from datetime import datetime
from decimal import Decimal

from msgspec import UNSET, Struct, UnsetType

from domain.russia.codes import SaleType


class FiscalDoc(Struct, frozen=True, kw_only=True):
    """A signed receipt. The pair of `fn_number` and `fiscal_doc_number` is globally unique."""

    fiscal_doc_number: int
    """The document's number on the fiscal drive (ФД)."""
    fiscal_sign: str
    """The fiscal sign (ФП)."""
    # As printed on the receipt: the register's local time, without a time zone.
    fiscal_datetime: datetime
    """The register's time of signing."""
    fn_number: str
    """The fiscal drive's number (ФН)."""
    kkt_number: str | None = None
    """The register's serial number."""
    rn_kkt: str
    """The register's registration number (РН ККТ)."""
    inn: str
    """The seller's INN."""
    ofd_name: str | None = None
    """The fiscal data operator's name."""
    shift_number: int
    """The shift's number."""
    receipt_number: int
    """The receipt's number in the shift."""
    total: Decimal
    """The signed total."""
    qr_code_data: str
    """The text of the receipt's QR code."""
    # True for a correction receipt, including a late sale that was signed as one. Otherwise omitted.
    is_correction: bool | UnsetType = UNSET
    """True for a correction receipt, and otherwise absent."""


def build_qr_text(
    *, signed_at: datetime, total: Decimal, fn_number: str, number: int, sign: int, sale_type: SaleType
) -> str:
    """Return the QR code text that the tax service's app reads from a receipt."""
    return f"t={signed_at:%Y%m%dT%H%M}&s={total:.2f}&fn={fn_number}&i={number}&fp={sign}&n={sale_type.code}"

"""Parses and validates one submitted document."""

import base64
from datetime import datetime
from typing import Any

from simulators.wire import Request
from simulators.zatca.arithmetic import check_arithmetic
from simulators.zatca.certificates import IssuedCertificate
from simulators.zatca.invoice import InvoiceParseError, ParsedInvoice
from simulators.zatca.responses import ValidationMessage, build_error
from simulators.zatca.rules import ICV_PATTERN, check_rules
from simulators.zatca.signature import check_signature

_IDENTITY_FIELDS = (
    "invoice_number",
    "invoice_type",
    "uuid",
    "icv",
    "pih",
    "hash",
    "vat_number",
    "total",
    "tax",
)


class InvoiceSubmission:
    def __init__(self, request: Request) -> None:
        self._body = request.json_object() or {}
        self.invoice: ParsedInvoice | None = None
        self._parse_error = ""
        try:
            self.invoice = ParsedInvoice(self._decode_xml())
        except InvoiceParseError as error:
            self._parse_error = str(error)

    def _decode_xml(self) -> bytes:
        if not all(isinstance(self._body.get(name), str) for name in ("invoiceHash", "uuid", "invoice")):
            raise InvoiceParseError(
                "The body must be a JSON object with the texts invoiceHash, uuid and invoice"
            )
        try:
            return base64.b64decode(self._body["invoice"], validate=True)
        except ValueError as error:
            raise InvoiceParseError("invoice is not base64") from error

    def get_identity(self) -> dict[str, Any]:
        invoice = self.invoice
        if invoice is None:
            return dict.fromkeys(_IDENTITY_FIELDS)
        return {
            "invoice_number": invoice.get_text("ID"),
            "invoice_type": invoice.get_text("InvoiceTypeCode"),
            "uuid": invoice.get_text("UUID"),
            "icv": int(invoice.icv) if ICV_PATTERN.fullmatch(invoice.icv) else None,
            "pih": invoice.pih,
            "hash": invoice.hash,
            "vat_number": invoice.vat_number,
            "total": invoice.get_text("LegalMonetaryTotal/TaxInclusiveAmount"),
            "tax": invoice.tax,
        }

    def check_envelope(self, certificate: IssuedCertificate) -> list[ValidationMessage]:
        """Check that the body's hash and UUID match the XML, and that `certificate` covers the invoice."""
        invoice = self.invoice
        if invoice is None:
            return [build_error("XSD_ZATCA_INVALID", self._parse_error, "XSD validation")]
        diagnostics = []
        if self._body["invoiceHash"] != invoice.hash:
            message = "invoiceHash does not match the hash of the XML"
            diagnostics.append(build_error("invalid-invoice-hash", message, "INVOICE_HASHING_ERRORS"))
        if self._body["uuid"] != invoice.get_text("UUID"):
            diagnostics.append(
                build_error("invalid-uuid", "uuid does not match the UUID in the XML", "UUID_ERRORS")
            )
        if invoice.vat_number != certificate.vat_number:
            message = "The seller's VAT number is not the one in the authenticating certificate"
            diagnostics.append(build_error("certificate-permissions", message, "CERTIFICATE_ERRORS"))
        if get_subtype(invoice) not in certificate.subtypes:
            message = f"The certificate does not cover {get_subtype(invoice)} documents"
            diagnostics.append(build_error("certificate-permissions", message, "CERTIFICATE_ERRORS"))
        return diagnostics


def get_subtype(invoice: ParsedInvoice) -> str:
    return "simplified" if invoice.is_simplified else "standard"


def check_content(
    invoice: ParsedInvoice, certificate: IssuedCertificate, now: datetime
) -> list[ValidationMessage]:
    return [*check_signature(invoice, certificate), *check_rules(invoice, now), *check_arithmetic(invoice)]

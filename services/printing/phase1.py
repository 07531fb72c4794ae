"""Builds the XML from which a Phase 1 invoice is printed. It is unsigned, and never leaves the process."""

import msgspec

from domain.parsing import MalformedRequestError
from domain.workflow.events import Content, Metadata
from domain.zatca import ubl
from domain.zatca.amounts import calculate_totals
from domain.zatca.invoice_document import restore_original_fields
from domain.zatca.metadata import AmountMetadata
from domain.zatca.parties import Seller
from domain.zatca.request import parse_invoice_request
from services.printing.errors import NotPrintableError


def build_phase1_xml(content: Content, seller: Seller, qr: str, submission_metadata: Metadata) -> str:
    try:
        request, _ = restore_original_fields(parse_invoice_request(content.request), content)
    except MalformedRequestError:
        raise NotPrintableError("this release cannot read its stored request") from None
    totals, recorded = calculate_totals(request), msgspec.convert(submission_metadata, AmountMetadata)
    # The QR has the recorded amounts, which an earlier release may have calculated.
    if (str(totals.payable), str(totals.tax)) != (recorded.payable_amount, recorded.total_tax_amount):
        raise NotPrintableError("its stored request no longer gives the amounts in its QR")
    return (
        f"{ubl.ROOT_TAG}{ubl.render_prefix(request)}{ubl.render_header(request)}"
        f"{ubl.render_attachment('QR', qr)}{ubl.render_body(request, seller, totals)}"
    )

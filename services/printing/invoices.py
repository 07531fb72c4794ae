"""Decides whether a stored invoice may be handed to its buyer, and prints it."""

from typing import NamedTuple

from domain.workflow.document import Document, Status
from domain.workflow.events import SubmissionPrepared
from domain.zatca.file_names import build_file_stem
from domain.zatca.parties import Seller
from handlers.ports import KeyValueStore
from projections.kinds.invoice import select_legal_xml
from projections.kinds.invoice_view import InvoiceView, build_invoice_view
from services.accounts import AccountRepository
from services.cpu_pool import run_by_size, run_cpu_bound
from services.printing.branding import load_branding
from services.printing.errors import NotPrintableError
from services.printing.phase1 import build_phase1_xml
from services.printing.rendering import Layout, PrintJob, render_pdf


class PrintedInvoice(NamedTuple):
    file_name: str
    pdf: bytes


async def print_invoice(
    records: KeyValueStore, accounts: AccountRepository, document: Document, layout: Layout
) -> PrintedInvoice:
    """Raise NotPrintableError if the invoice may not be handed over, or is too large."""
    view, origin, content = build_invoice_view(document), document.origin, document.current.content
    legal_xml = select_legal_xml(document, view)
    xml = legal_xml or await _load_phase1_xml(accounts, document, view)
    file_stem = build_file_stem(xml, content.issued_at, content.number)
    job = PrintJob(
        xml=xml,
        attachment_name=legal_xml and f"{file_stem}.xml",
        layout=layout,
        branding=await load_branding(records, origin.tenant, origin.environment),
        is_test=origin.environment != "PRODUCTION",
    )
    return PrintedInvoice(f"{file_stem}.pdf", await run_cpu_bound(origin.tenant, render_pdf, job))


def is_printable(document: Document) -> bool:
    view = build_invoice_view(document)
    return bool(select_legal_xml(document, view) or _get_phase1_qr(view))


def format_print_error(document: Document, error: NotPrintableError) -> str:
    return f"Invoice {document.current.content.number} has no PDF: {error}."


def _get_phase1_qr(view: InvoiceView) -> str | None:
    return view.qr if view.mode == "PHASE_1" and view.status is not Status.REJECTED else None


async def _load_phase1_xml(accounts: AccountRepository, document: Document, view: InvoiceView) -> str:
    content, submission, qr = document.current.content, document.current.submission, _get_phase1_qr(view)
    if not (submission and qr):
        if document.status is Status.CLEARED:
            raise NotPrintableError("ZATCA's cleared copy was not received. Request it from ZATCA")
        if document.status is Status.REJECTED:
            raise NotPrintableError("its status is REJECTED. Correct it, and retry it")
        raise NotPrintableError(f"its status is {document.status}. Try again once it is CLEARED")
    seller = await _find_phase1_seller(accounts, document, view, submission)
    arguments = (content, seller, qr, submission.metadata)
    return await run_by_size(document.origin.tenant, len(content.request), build_phase1_xml, *arguments)


async def _find_phase1_seller(
    accounts: AccountRepository, document: Document, view: InvoiceView, submission: SubmissionPrepared
) -> Seller:
    if seller_fields := submission.metadata.get("seller"):
        return Seller.model_validate(seller_fields)
    # Release 0.1.0 recorded only the unit's name.
    all_units = await accounts.list_units(document.origin.tenant, document.origin.environment)
    units = [unit for unit in all_units if unit.name == view.unit]
    if not units:
        raise NotPrintableError(f"its unit {view.unit!r}, which has the seller's address, is not stored")
    return next((unit for unit in reversed(units) if unit.created_at <= submission.at), units[0]).seller

"""An invoice's PDF, and the notes that refer to it."""

from fastapi import HTTPException, Request, Response
from pydantic import BaseModel

from domain.workflow.document import Status
from handlers.stored_document import StoredDocument
from projections.document_kind import Detail
from services.printing.errors import NotPrintableError
from services.printing.invoices import format_print_error, is_printable, print_invoice
from services.printing.rendering import Layout
from services.references.balance import InvoiceBalanceView, load_balance_view
from web.common.downloads import build_download_headers
from web.console.document_access import DocumentPanel, Download, RelatedDocument, load_visible_document
from web.console.filters import format_money
from web.console.rendering import create_router, parse_query
from web.console.session import ConsoleSession, ReadSession

_PDF_DOWNLOADS = [Download("Download PDF", "pdf"), Download("80 mm PDF", "pdf?layout=receipt")]
_NOTE_LABELS = {
    "credit": "Credit note",
    "debit": "Debit note",
    "settlement": "Settling invoice",
    "reversal": "Reversed settlement",
}

router = create_router()


class _PdfQuery(BaseModel):
    layout: Layout = "a4"


async def load_invoice_panel(session: ConsoleSession, stored_document: StoredDocument) -> DocumentPanel:
    downloads = _PDF_DOWNLOADS if is_printable(stored_document.document) else []
    view = await load_balance_view(session.store, stored_document.document)
    if not (isinstance(view, InvoiceBalanceView) and view.notes and view.balance):
        return DocumentPanel(downloads)
    related_documents = [
        RelatedDocument(
            note.id,
            note.invoice_number,
            _NOTE_LABELS[note.kind] + ("" if note.status is Status.CLEARED else ", not yet accepted"),
            f"{format_money(note.amount)} {view.currency}",
        )
        for note in view.notes
    ]
    balance = Detail("Remaining balance", f"{format_money(view.balance)} {view.currency}")
    return DocumentPanel(downloads, related_documents, balance)


@router.get("/documents/{id}/pdf")
async def download_pdf(request: Request, session: ReadSession, id: str) -> Response:
    layout = parse_query(request, _PdfQuery).layout
    document = (await load_visible_document(session, id)).document
    if document.origin.kind != "invoice":
        raise HTTPException(404, "Only an invoice has a PDF.")
    try:
        printed = await print_invoice(session.store.records, session.accounts, document, layout)
    except NotPrintableError as error:
        raise HTTPException(409, format_print_error(document, error)) from None
    return Response(
        printed.pdf, headers=build_download_headers(printed.file_name), media_type="application/pdf"
    )

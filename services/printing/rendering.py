"""Renders an invoice's XML as a PDF. Values reach a template as JSON, so no text is read as markup."""

from datetime import datetime
from io import BytesIO
from typing import Literal

import msgspec
import segno
from msgspec import Struct

from domain.zatca.fields import RIYADH
from services.printing.branding import Branding
from services.printing.content import InvoiceContent, read_invoice_content
from services.printing.errors import NotPrintableError
from services.printing.labels import TEST_NOTICE
from services.printing.logo import wrap_in_svg
from services.printing.text import prepare_text
from services.printing.typesetter import compile_template

Layout = Literal["a4", "receipt"]

MAX_LINES = 2_500
"""typst takes up to 160 KB for each, and a worker must stay within 500 MB."""
CHARACTERS_PER_LINE = 200
"""This much text takes as much memory as a line, so it counts as one more."""

_CHARACTERS_PER_LINE_BREAK = 6
_MAX_CACHED_XML_LENGTH = 30_000


class PrintJob(Struct, frozen=True, kw_only=True):
    xml: str
    attachment_name: str | None
    """The file name under which `xml` is attached. None if `xml` is not a legal document."""
    layout: Layout = "a4"
    branding: Branding = Branding()
    is_test: bool = False


def render_pdf(job: PrintJob) -> bytes:
    """Return PDF/A-3b. Equal jobs give equal bytes."""
    line_count = job.xml.count("InvoiceLine>") // 2
    if line_count > MAX_LINES:
        raise NotPrintableError(f"it has {line_count:,} lines, and the limit for printing is {MAX_LINES:,}")
    content = read_invoice_content(job.xml.encode())
    if (size := line_count + _count_characters(content) // CHARACTERS_PER_LINE) > MAX_LINES:
        raise NotPrintableError(
            f"it counts as {size:,} lines, with one more for every {CHARACTERS_PER_LINE} characters of text, "
            f"and the limit for printing is {MAX_LINES:,}"
        )
    options = {
        "attachment_name": job.attachment_name,
        "footer": prepare_text(job.branding.footer),
        "test_notice": TEST_NOTICE if job.is_test else None,
    }
    inputs = {
        "invoice": msgspec.json.encode(content).decode(),
        "options": msgspec.json.encode(options).decode(),
        "qr": content.qr and _render_qr(content.qr),
        "logo": wrap_in_svg(job.branding.logo) if job.branding.logo else "",
        "xml": job.xml,
    }
    issued_at = datetime.fromisoformat(content.issued_at)
    return compile_template(
        job.layout,
        is_large=len(job.xml) > _MAX_CACHED_XML_LENGTH,
        sys_inputs=inputs,
        pdf_standards=["a-3b"],
        pdf_tags=False,
        timestamp=issued_at if issued_at.tzinfo else issued_at.replace(tzinfo=RIYADH),
    )


def _count_characters(content: InvoiceContent) -> int:
    texts = [
        *(line.name + line.description for line in content.lines),
        *(prepayment.number for prepayment in content.prepayments),
        *(total.note for total in content.totals),
    ]
    return sum(len(text) + _CHARACTERS_PER_LINE_BREAK * text.count("\n") for text in texts)


def _render_qr(text: str) -> str:
    svg = BytesIO()
    # A fixed mask is five times faster than scoring all eight. The page supplies the quiet zone.
    segno.make_qr(text, error="M", mask=2).save(svg, "svg", border=0)
    return svg.getvalue().decode()

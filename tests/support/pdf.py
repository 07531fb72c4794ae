"""Reads a PDF with PDFium and ZXing, which share no code with the product."""

import re

import pypdfium2
import zxingcpp

_INVISIBLE_CHARACTERS = re.compile("[\u200b\u2066-\u2069]")


def extract_text(pdf):
    pages = (page.get_textpage().get_text_bounded() for page in pypdfium2.PdfDocument(pdf))
    return " ".join(_INVISIBLE_CHARACTERS.sub("", " ".join(pages)).split())


def extract_attachments(pdf):
    document = pypdfium2.PdfDocument(pdf)
    attachments = map(document.get_attachment, range(document.count_attachments()))
    return {attachment.get_name(): bytes(attachment.get_data()) for attachment in attachments}


def scan_qr(pdf, page_index=0):
    """Decode the QR from the page at 203 dpi, the resolution of a thermal printer."""
    image = pypdfium2.PdfDocument(pdf)[page_index].render(scale=203 / 72, grayscale=True).to_pil()
    return zxingcpp.read_barcode(image, zxingcpp.BarcodeFormat.QRCode).text


def list_page_sizes_mm(pdf):
    return [
        tuple(round(points * 25.4 / 72) for points in page.get_size()) for page in pypdfium2.PdfDocument(pdf)
    ]


def count_images(pdf):
    page = pypdfium2.PdfDocument(pdf)[0]
    return len(list(page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE])))

"""The printed invoice, its branding and ZATCA's file names, through the API."""

from base64 import b64decode, b64encode
from datetime import datetime
from io import BytesIO
from random import Random

import pytest
from msgspec.structs import replace
from PIL import Image

from services.document_reader import load_document
from services.printing.errors import NotPrintableError
from services.printing.invoices import print_invoice
from tests.services.printing.samples import build_image
from tests.support.harness import OTHER_TENANT, TENANT
from tests.support.pdf import count_images, extract_attachments, extract_text, list_page_sizes_mm, scan_qr
from tests.support.samples import make_line_item, make_simplified_invoice, make_standard_invoice
from tests.web.console.browser import ConsoleClient

sqlite_only = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


async def patch_branding(harness, **changes):
    return await harness.send_request("PATCH", "/api/v1/branding", changes)


async def get_seller(harness):
    return (await harness.services.accounts.list_units(TENANT, "SANDBOX"))[0].seller


@sqlite_only
@pytest.mark.parametrize(
    ("make_invoice", "query", "width"),
    [(make_standard_invoice, "", 210), (make_simplified_invoice, "?layout=receipt", 80)],
)
async def test_the_pdf_has_the_legal_xml_the_qr_and_zatcas_name(harness, make_invoice, query, width):
    invoice = await harness.post_invoice(make_invoice("S/31 ف", note="a\r\nb & <c>"))
    pdf, xml = (
        await harness.get_invoice(invoice["id"], f"/pdf{query}"),
        await harness.get_invoice(invoice["id"], "/xml"),
    )
    issued_at = datetime.fromisoformat(invoice["invoice_date"])
    stem = f"{(await get_seller(harness)).vat_number}_{issued_at:%Y%m%dT%H%M%S}_S-31-"

    assert (pdf.headers["Content-Type"], list_page_sizes_mm(pdf.body)[0][0]) == ("application/pdf", width)
    assert (extract_attachments(pdf.body), scan_qr(pdf.body)) == ({f"{stem}ف.xml": xml.body}, invoice["qr"])
    for response, suffix in ((pdf, "pdf"), (xml, "xml")):
        assert response.headers["Content-Disposition"] == (
            f"attachment; filename=\"{stem}-.{suffix}\"; filename*=UTF-8''{stem}%D9%81.{suffix}"
        )
    assert "Test document with no legal effect" in extract_text(pdf.body)
    assert (await harness.get_invoice(invoice["id"], f"/pdf{query}")).body == pdf.body
    assert (await harness.get_invoice(invoice["id"], "/pdf?layout=a5")).status == 422


@sqlite_only
async def test_only_an_invoice_that_a_buyer_may_get_is_printed(harness):
    for fault, request, status in [
        ("reject", make_simplified_invoice("A"), 409),
        ("reject", make_simplified_invoice("B", mode="PHASE_1", total_amount=1), 409),
        ("down", make_standard_invoice("C"), 409),
        ("down", make_simplified_invoice("D"), 200),
    ]:
        if "mode" not in request:
            harness.zatca.inject(fault)
        invoice = await harness.post_invoice(request)
        response = await harness.get_invoice(invoice["id"], "/pdf")
        assert response.status == status
        assert status == 200 or f"has no PDF: its status is {invoice['status']}" in response["detail"]


@sqlite_only
async def test_an_invoice_over_the_limit_gets_a_message_with_the_limit(harness):
    request = make_simplified_invoice(mode="PHASE_1", line_items=[make_line_item()] * 2501)
    response = await harness.get_invoice((await harness.post_invoice(request))["id"], "/pdf")
    assert (response.status, response["detail"]) == (
        409,
        "Invoice INV-1 has no PDF: it has 2,501 lines, and the limit for printing is 2,500.",
    )


@sqlite_only
async def test_a_phase_1_invoice_has_its_qr_no_attachment_and_the_seller_that_issued_it(harness):
    invoice = await harness.post_invoice(make_standard_invoice(mode="PHASE_1"))
    pdf = (await harness.get_invoice(invoice["id"], "/pdf")).body
    assert (scan_qr(pdf), extract_attachments(pdf)) == (invoice["qr"], {})
    assert "805.00" in extract_text(pdf)

    (unit,) = await harness.services.accounts.list_units(TENANT, "SANDBOX")
    address = unit.seller.address.model_copy(update={"street": "New Street"})
    await harness.services.accounts.save_unit(
        replace(unit, seller=unit.seller.model_copy(update={"address": address}))
    )
    assert (await harness.get_invoice(invoice["id"], "/pdf")).body == pdf


@sqlite_only
async def test_a_phase_1_invoice_of_format_1_is_printed_with_its_units_seller(harness):
    id = (await harness.post_invoice(make_standard_invoice(mode="PHASE_1")))["id"]
    expected_pdf = (await harness.get_invoice(id, "/pdf")).body
    document = (await load_document(harness.store, TENANT, id)).document
    metadata, arguments = (
        document.current.submission.metadata,
        (harness.store.records, harness.services.accounts),
    )
    del metadata["seller"]
    assert (await print_invoice(*arguments, document, "a4")).pdf == expected_pdf
    metadata["payable_amount"] = "805.01"
    with pytest.raises(NotPrintableError, match="no longer gives the amounts in its QR"):
        await print_invoice(*arguments, document, "a4")


@sqlite_only
async def test_the_console_serves_the_same_files_as_the_api(harness):
    id = (await harness.post_invoice(make_simplified_invoice()))["id"]
    await (console := ConsoleClient(harness)).sign_in()
    for suffix in ("/xml", "/pdf", "/pdf?layout=receipt"):
        expected = await harness.get_invoice(id, suffix)
        url, headers = f"{harness.url}/console/documents/{id}{suffix}", {"Cookie": console.cookie}
        async with harness.session.get(url, headers=headers) as response:
            assert (await response.read(), response.headers["Content-Disposition"]) == (
                expected.body,
                expected.headers["Content-Disposition"],
            )


async def test_a_logo_and_a_footer_print_only_for_their_tenant_and_environment(harness):
    # Noise does not compress, so the record is too large for a row of Table Storage.
    Image.frombytes("RGB", (600, 200), Random(1).randbytes(360_000)).save(logo := BytesIO(), "JPEG")
    await patch_branding(harness, logo=b64encode(logo.getvalue()).decode())
    branding = await patch_branding(harness, footer="Thank you\r\nCall 920000000")
    assert (branding["footer"], Image.open(BytesIO(b64decode(branding["logo"]))).size) == (
        "Thank you\nCall 920000000",
        (638, 213),
    )
    id = (await harness.post_invoice(make_simplified_invoice()))["id"]
    for query in ("", "?layout=receipt"):
        pdf = (await harness.get_invoice(id, f"/pdf{query}")).body
        assert (count_images(pdf), "Thank you Call 920000000" in extract_text(pdf)) == (1, True)
    for key in (
        await harness.add_tenant(OTHER_TENANT),
        await harness.services.accounts.keys.issue_key(TENANT, "PRODUCTION"),
    ):
        assert (await harness.send_request("GET", "/api/v1/branding", key=key)).json == {
            "logo": None,
            "footer": "",
        }

    await patch_branding(harness, logo=None)
    pdf = (await harness.get_invoice(id, "/pdf")).body
    assert (count_images(pdf), "Thank you" in extract_text(pdf)) == (0, True)


@sqlite_only
async def test_bad_branding_names_its_field_and_changes_nothing(harness):
    images = [
        (b"<svg/>", "PNG or JPEG"),
        (build_image()[:20], "truncated"),
        (build_image("JPEG", "RGB")[:30], "truncated"),
        (build_image()[:-40], "cannot be decoded"),
        (build_image(mode="1", size=(5000, 4000)), "5,000 × 4,000 pixels"),
        (build_image() + bytes(5 << 20), "5,242,880 bytes"),
    ]
    for field, value, message in [
        *(("logo", b64encode(image).decode(), message) for image, message in images),
        ("logo", "data:image/png;base64,AAAA", "base64"),
        ("footer", "a" * 301, "300 characters"),
        ("footer", "a\nb\nc\nd", "3 lines"),
        ("footer", "شكراً 😀", "U+1F600"),
        ("footer", "a\x00", "control characters"),
    ]:
        response = await patch_branding(harness, **{"footer": "Valid", field: value})
        assert (response.status, response["detail"][0]["loc"]) == (422, ["body", field])
        assert message in response["detail"][0]["msg"]
    assert (await harness.send_request("GET", "/api/v1/branding")).json == {"logo": None, "footer": ""}

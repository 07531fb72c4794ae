"""`fiscalflow pdf` and `fiscalflow tenant branding`, beside a running server."""

import json
from pathlib import Path

from tests.services.printing.samples import build_image
from tests.support.pdf import count_images, extract_attachments, extract_text, list_page_sizes_mm, scan_qr
from tests.support.processes import read_sandbox_tenant, request_json, start_process
from tests.support.samples import make_simplified_invoice, make_standard_invoice


def test_pdf_writes_a_file_or_a_directory_with_the_tenants_branding(cli, simulator):
    with start_process("serve", "--sandbox", "--simulator", simulator, "--port", 0) as server:
        key = read_sandbox_tenant(Path("data"))["api_key"]

        def post_invoice(request):
            return request_json(f"{server.url}/api/v1/invoices", request, key)[1]

        invoice = post_invoice(make_standard_invoice("A/1"))
        post_invoice(make_simplified_invoice("a-1"))
        post_invoice(make_simplified_invoice("WRONG", total_amount=1))
        Path("logo.png").write_bytes(build_image())
        cli(
            "tenant", "branding", "sandbox-1", "--logo", "logo.png", "--footer", "First", "--footer", "Second"
        )

        cli("pdf", invoice["id"], "--output", "one.pdf")
        pdf = Path("one.pdf").read_bytes()
        assert (scan_qr(pdf), count_images(pdf), "First Second" in extract_text(pdf)) == (
            invoice["qr"],
            1,
            True,
        )
        cli("pdf", "a-1", "--layout", "receipt")
        (receipt,) = Path().glob("3*_a-1.pdf")
        assert list_page_sizes_mm(receipt.read_bytes())[0][0] == 80

        result = cli("pdf", "--output", "all/invoices")
        assert ("Wrote 2 PDFs" in result.stdout, "WRONG has no PDF" in result.stderr) == (True, True)
        paths = list(Path("all").rglob("*.pdf"))
        assert len({str(path).lower() for path in paths}) == 2
        assert all(list(extract_attachments(path.read_bytes())) == [f"{path.stem}.xml"] for path in paths)
        assert "Wrote 1 PDF " in cli("pdf", "--search", "sample stores", "--output", "buyer").stdout
        assert "Wrote 0 PDFs" in cli("pdf", "--to", "2020-01-01", "--output", "none").stdout

        request_json(f"{simulator}/control/zatca/faults", {"kind": "throttle", "retry_after": 3600})
        post_invoice(make_standard_invoice("LATER"))
        assert "LATER has no PDF" in cli("pdf", "--output", "all/invoices", exits=1).stderr

    for arguments, message in [
        (["WRONG"], "its status is REJECTED. Correct it"),
        (["MISSING"], "No document has"),
        (["a-1", "--output", "missing/one.pdf"], "does not exist"),
        (["--output", "new.pdf"], "Specify an invoice's ID"),
        ([], "Specify an invoice's ID"),
    ]:
        assert message in cli("pdf", *arguments, exits=1).output


def test_branding_changes_only_the_given_fields_and_environment(cli):
    def run_branding(*arguments):
        rows = json.loads(cli("tenant", "branding", "Acme", *arguments, "--json").stdout)
        return {row["environment"]: (row["has_logo"], row["footer"]) for row in rows}

    cli("tenant", "create", "Acme")
    Path("logo.jpg").write_bytes(build_image("JPEG", "RGB"))
    run_branding("--logo", "logo.jpg", "--footer", "شكراً")
    run_branding("--remove-logo", "--environment", "sandbox")
    run_branding("--footer", "", "--environment", "simulation")
    Path("logo.txt").write_text("text")
    for arguments, message in [
        (["--logo", "logo.txt", "--footer", "New"], "PNG or JPEG"),
        (["--logo", "missing.png"], "missing.png"),
        (["--logo", "logo.jpg", "--remove-logo"], "not both"),
        (["--footer", "a" * 301], "300 characters"),
    ]:
        assert message in cli("tenant", "branding", "Acme", *arguments, exits=1).output
    assert run_branding() == {
        "SANDBOX": (False, "شكراً"),
        "SIMULATION": (True, ""),
        "PRODUCTION": (True, "شكراً"),
    }

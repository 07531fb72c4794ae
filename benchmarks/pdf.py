"""Measures printing, from signed XML to a PDF/A-3 file, against zatca-tools-sdk's `save_pdf`.

It also measures the peak memory of the most demanding invoices that the limits allow.
"""

import json
import resource
import statistics
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

import pypdfium2

from benchmarks import work
from benchmarks.harness import PEERS_VENV, PROJECT_ROOT, print_report, require
from benchmarks.seal import SELLER, generate_credentials
from domain.parsing import validate_request
from domain.zatca.request import InvoiceRequest
from domain.zatca.signing import FIRST_PIH, InvoiceSigner, UnsignedInvoice
from services.printing.rendering import CHARACTERS_PER_LINE, MAX_LINES, Layout, PrintJob, render_pdf

INVOICE_COUNT_BY_LINE_COUNT = {5: 40, 500: 3}
TARGET_SPEEDUP_BY_LINE_COUNT = {5: 5, 500: 3}
MAX_MEGABYTES = 500


def sign_invoice(credentials: tuple[str, str], body: dict[str, Any]) -> str:
    unsigned = UnsignedInvoice(validate_request(InvoiceRequest, body), SELLER)
    signer, now = InvoiceSigner(*credentials), datetime.now(UTC)
    return unsigned.sign(signer, uuid=str(uuid4()), icv=1, previous_hash=FIRST_PIH, now=now).xml


def measure_fiscalflow_ms(credentials: tuple[str, str], bodies: list[dict[str, Any]], path: Path) -> float:
    durations = []
    for body in bodies:
        xml = sign_invoice(credentials, body)
        started_at = time.perf_counter()
        path.write_bytes(render_pdf(PrintJob(xml=xml, attachment_name="invoice.xml")))
        durations.append(time.perf_counter() - started_at)
    attachment = pypdfium2.PdfDocument(path.read_bytes()).get_attachment(0)
    require(bytes(attachment.get_data()) == xml.encode(), "the attachment differs from the XML")
    return statistics.median(durations) * 1000


def measure_peer_ms(credentials: tuple[str, str], bodies: list[dict[str, Any]], path: Path) -> float:
    job = dict(zip(("key", "certificate"), credentials, strict=True)) | {
        "seller": SELLER.model_dump(),
        "invoices": [json.dumps(body) for body in bodies],
        "pdf_path": str(path),
    }
    command = [PEERS_VENV / "bin/python", "-m", "benchmarks.peers.on_zatca_tools"]
    return float(subprocess.check_output(command, cwd=PROJECT_ROOT, input=json.dumps(job), text=True))


def build_largest_invoice(filler: str) -> dict[str, Any]:
    """Return an invoice near the limit, with every optional part on each line and `filler` in its name."""
    body = work.build_invoice(0, MAX_LINES * CHARACTERS_PER_LINE // (CHARACTERS_PER_LINE + len(filler) + 42))
    for index, line in enumerate(body["line_items"]):
        line |= {
            "name": f"{index} {filler}",
            "alternate_name": f"صنف {index}",
            "sku": f"S{index}",
            "unit_code": "KGM",
            "discount": f"0.{index % 99 + 1:02}",
            "charge": {"amount": index + 1, "reason": f"R{index}"},
        }
    return body


def measure_peak_megabytes(xml: str, layout: Layout) -> float:
    render_pdf(PrintJob(xml=xml, attachment_name="invoice.xml", layout=layout))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    credentials, fiscalflow_ms, peer_ms = generate_credentials(), {}, {}
    # Alternating scripts make the most text runs.
    invoices = {"most_lines": build_largest_invoice(""), "most_text": build_largest_invoice("a ب " * 240)}
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        peak_megabytes = {
            f"{name}_{layout}": pool.submit(
                measure_peak_megabytes, sign_invoice(credentials, body), layout
            ).result()
            for name, body in invoices.items()
            for layout in ("a4", "receipt")
        }
    with TemporaryDirectory() as directory:
        for line_count, invoice_count in INVOICE_COUNT_BY_LINE_COUNT.items():
            bodies = [work.build_invoice(number, line_count) for number in range(invoice_count)]
            fiscalflow_ms[line_count] = measure_fiscalflow_ms(credentials, bodies, Path(directory, "own.pdf"))
            peer_ms[line_count] = measure_peer_ms(credentials, bodies, Path(directory, "peer.pdf"))
    ratios = {
        f"{speedup}_times_at_{line_count}_lines": peer_ms[line_count] / (speedup * fiscalflow_ms[line_count])
        for line_count, speedup in TARGET_SPEEDUP_BY_LINE_COUNT.items()
    }
    ratios["largest_within_500_megabytes"] = MAX_MEGABYTES / max(peak_megabytes.values())
    print_report(
        ratios, fiscalflow_ms=fiscalflow_ms, zatca_tools_sdk_ms=peer_ms, peak_megabytes=peak_megabytes
    )


if __name__ == "__main__":
    main()

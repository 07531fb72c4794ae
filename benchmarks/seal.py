"""Measures validation and signing, from request JSON to XML and QR code, against zatca-tools-sdk."""

import json
import statistics
import subprocess
import time
from datetime import UTC, datetime, timedelta
from uuid import uuid4

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from benchmarks import work
from benchmarks.harness import PEERS_VENV, PROJECT_ROOT, print_report, require
from domain.parsing import parse_request
from domain.zatca import rules
from domain.zatca.request import InvoiceRequest
from domain.zatca.signing import FIRST_PIH, InvoiceSigner, UnsignedInvoice
from domain.zatca.verification import verify_invoice
from fiscalflow.sandbox.tenants import SELLERS

INVOICE_COUNT_BY_LINE_COUNT = {5: 2000, 500: 60}
SELLER = SELLERS["sandbox-1"]


def generate_credentials() -> tuple[str, str]:
    key, now = ec.generate_private_key(ec.SECP256K1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=benchmark")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + timedelta(days=1))
    pem = builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()
    private_pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return private_pem.decode(), "".join(pem.splitlines()[1:-1])


def measure_fiscalflow_ms(signer: InvoiceSigner, texts: list[str]) -> float:
    durations, previous_hash = [], FIRST_PIH
    for icv, text in enumerate(texts, 1):
        started_at, now = time.perf_counter(), datetime.now(UTC)
        request = parse_request(InvoiceRequest, text)
        validation_result = rules.validate_invoice(request, SELLER, now)
        require(not validation_result.errors, "an invoice failed validation")
        signed_invoice = UnsignedInvoice(request, SELLER, validation_result.totals).sign(
            signer, uuid=str(uuid4()), icv=icv, previous_hash=previous_hash, now=now
        )
        durations.append(time.perf_counter() - started_at)
        previous_hash = signed_invoice.hash
    require(verify_invoice(signed_invoice.xml.encode()) == [], "the signature does not verify")
    return statistics.median(durations) * 1000


def measure_peer_ms(key: str, certificate: str, texts: list[str]) -> float:
    job = {"key": key, "certificate": certificate, "seller": SELLER.model_dump(), "invoices": texts}
    command = [PEERS_VENV / "bin/python", "-m", "benchmarks.peers.on_zatca_tools"]
    return float(subprocess.check_output(command, cwd=PROJECT_ROOT, input=json.dumps(job), text=True))


if __name__ == "__main__":
    key, certificate = generate_credentials()
    fiscalflow_ms, peer_ms = {}, {}
    for line_count, invoice_count in INVOICE_COUNT_BY_LINE_COUNT.items():
        texts = [
            json.dumps(work.build_invoice(number, line_count), ensure_ascii=False)
            for number in range(invoice_count)
        ]
        fiscalflow_ms[line_count] = measure_fiscalflow_ms(InvoiceSigner(key, certificate), texts)
        peer_ms[line_count] = measure_peer_ms(key, certificate, texts)
    ratios = {
        f"five_times_at_{line_count}_lines": peer_ms[line_count] / (5 * fiscalflow_ms[line_count])
        for line_count in fiscalflow_ms
    }
    print_report(ratios, fiscalflow_ms=fiscalflow_ms, zatca_tools_sdk_ms=peer_ms)

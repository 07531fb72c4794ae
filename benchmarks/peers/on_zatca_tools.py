"""Signs the invoices on standard input with zatca-tools-sdk, and prints the median in milliseconds.

If the job has a `pdf_path`, it times `save_pdf` of each signed invoice instead.
"""

import json
import statistics
import sys
import time

from zatca_tools import Credentials, Zatca

job = json.load(sys.stdin)
fiscalflow_seller = job["seller"]
seller = {name: fiscalflow_seller[name] for name in ("name", "vat_number", "address")} | {
    "cr_number": fiscalflow_seller["identifier"]["value"]
}
zatca = Zatca("sandbox", seller=seller, credentials=Credentials(job["certificate"], "unused", job["key"]))

durations = []
for request in map(json.loads, job["invoices"]):
    items = [
        {name: line[name] for name in ("name", "quantity", "unit_price")} for line in request["line_items"]
    ]
    text = json.dumps({"number": request["invoice_number"], "type": "simplified", "items": items})
    started_at = time.perf_counter()
    invoice = zatca.create_invoice(json.loads(text))
    if pdf_path := job.get("pdf_path"):
        started_at = time.perf_counter()
        invoice.save_pdf(pdf_path)
    durations.append(time.perf_counter() - started_at)
    if not invoice.qr or invoice.xml.count("<cac:InvoiceLine>") != len(items):
        sys.exit("the peer did not sign the invoice")
print(statistics.median(durations) * 1000)

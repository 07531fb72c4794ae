"""Measures the stored bytes of a five-line document, indexes and search included, on both stores.

The documents go through the API to the simulators, which return a cleared copy with their own signature. A
host's figure is the growth of its file. See azure_size.py for the other.
"""

import asyncio
import json
import sqlite3
import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

from benchmarks.azure_size import count_stored_bytes
from benchmarks.harness import (
    FISCALFLOW_COMMAND,
    encode_request,
    fetch_json,
    find_free_port,
    print_report,
    require,
    run_load,
    run_server,
)
from benchmarks.varied_documents import BENCHMARK_VOCABULARY, DocumentGenerator
from domain.edge_protocol import UPLOAD_PATH
from fiscalflow.sandbox.demo.azure import run_emulated_app
from fiscalflow.sandbox.tenants import ATOL_ACCOUNT
from simulators.azure_emulators import Emulators, run_emulators

TARGET_BYTES = {"invoice": 10_000, "receipt": 5_000, "shop_receipt": 5_000}
"""A `receipt` is signed by ATOL Online, and a `shop_receipt` by a register whose agent uploads it."""

HOST_DOCUMENT_COUNT, HOST_CONCURRENCY = 1000, 16
AZURE_DOCUMENT_COUNT = 60
"""They are sent one at a time, which is the worst case: concurrent invoices share a chain segment."""
UPLOAD_BATCH_SIZE = 20
COMPLETION_TIMEOUT_SECONDS = 120


@dataclass
class Deployment:
    port: int
    api_key: str
    edge_key: str
    concurrency: int


def store_documents(deployment: Deployment, kind: str, count: int) -> None:
    """Send `count` documents, and wait until all are accepted and can be searched."""
    generator, headers = DocumentGenerator(BENCHMARK_VOCABULARY, seed=2), {"X-API-Key": deployment.api_key}
    listing = "invoices" if kind == "invoice" else "receipts"
    if kind == "shop_receipt":
        uploads = [generator.build_upload(number + 1, ATOL_ACCOUNT.inn) for number in range(count)]
        batch = {"installation": generator.generate_uuid()}
        requests = [
            encode_request(
                "POST", UPLOAD_PATH, batch | {"receipts": receipts}, {"X-API-Key": deployment.edge_key}
            )
            for receipts in batched(uploads, UPLOAD_BATCH_SIZE, strict=False)
        ]
    else:
        requests = [
            encode_request(
                "POST",
                f"/api/v1/{listing}",
                generator.build_standard_invoice(number) if kind == "invoice" else generator.build_sale(),
                headers | {"Idempotency-Key": generator.generate_uuid()},
            )
            for number in range(count)
        ]
    run_load(deployment.port, requests, deployment.concurrency)

    def count_matches(query: str) -> int:
        return len(fetch_json(deployment.port, "GET", f"/api/v1/{listing}?{query}", None, headers)[listing])

    deadline = time.monotonic() + COMPLETION_TIMEOUT_SECONDS
    while (accepted_count := count_matches(f"status=CLEARED&limit={count}")) < count:
        require(time.monotonic() < deadline, f"{accepted_count} of {count} of kind {kind} were accepted")
        time.sleep(0.5)
    count_matches("q=1")  # A search indexes the queued projections first.


def measure_host(kind: str) -> dict[str, float]:
    with TemporaryDirectory() as directory:
        data_directory, port = Path(directory, "data"), find_free_port()
        command = [*FISCALFLOW_COMMAND, "serve", "--sandbox", "--data", data_directory, "--port", port]
        with run_server(command, port, XDG_STATE_HOME=directory):
            tenant = json.loads((data_directory / "sandbox.json").read_bytes())["tenants"][0]
            empty_sizes = count_file_bytes(data_directory / "fiscalflow.db")
            deployment = Deployment(port, tenant["api_key"], tenant["edge_key"], HOST_CONCURRENCY)
            store_documents(deployment, kind, HOST_DOCUMENT_COUNT)
        sizes = count_file_bytes(data_directory / "fiscalflow.db") - empty_sizes
    return compute_averages(sizes, HOST_DOCUMENT_COUNT)


def count_file_bytes(path: Path) -> Counter[str]:
    """Return the bytes of the file's pages by table. `other` has the indexes, the search and free pages."""
    with closing(sqlite3.connect(path)) as connection:
        sql = "SELECT name, sum(pgsize) FROM dbstat WHERE name IN (?, ?, ?, ?) GROUP BY name"
        sizes = Counter(dict(connection.execute(sql, ("intake", "commits", "links", "projections"))))
        sql = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        sizes["other"] = connection.execute(sql).fetchone()[0] - sizes.total()
    return sizes


async def measure_azure(emulators: Emulators, kind: str) -> dict[str, float]:
    async with run_emulated_app(emulators, {}) as app:
        await app.services.documents.context.store.maintenance.export_records()  # It does not grow.
        client, empty_sizes = app.client, count_stored_bytes(emulators)
        deployment = Deployment(urlsplit(client.api_url).port or 0, client.api_key, client.edge_key, 1)
        await asyncio.to_thread(store_documents, deployment, kind, AZURE_DOCUMENT_COUNT)
        await app.topic.wait_until_idle()
    return compute_averages(count_stored_bytes(emulators) - empty_sizes, AZURE_DOCUMENT_COUNT)


def compute_averages(sizes: Counter[str], document_count: int) -> dict[str, float]:
    return {name: round(size / document_count) for name, size in {"total": sizes.total(), **sizes}.items()}


if __name__ == "__main__":
    results = {"host": {kind: measure_host(kind) for kind in TARGET_BYTES}}
    with run_emulators() as emulators:
        results["azure"] = {kind: asyncio.run(measure_azure(emulators, kind)) for kind in TARGET_BYTES}
    ratios = {
        f"{store}_{kind}_{target // 1000}_kb": target / sizes[kind]["total"]
        for store, sizes in results.items()
        for kind, target in TARGET_BYTES.items()
    }
    print_report(ratios, **results)

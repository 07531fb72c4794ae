"""A sandbox filled by `benchmarks.history`, and its server process."""

import json
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

import uvloop

from benchmarks import history
from benchmarks.harness import FISCALFLOW_COMMAND, find_free_port, get_cpu_seconds, run_server
from domain.workflow.document import derive_document_id


class BenchmarkSandbox:
    tenant, other_tenant = "sandbox-1", "sandbox-2"

    def __init__(self, directory: Path, document_count: int) -> None:
        self.directory, self.document_count = directory, document_count
        self._unused_numbers: dict[int, Iterator[int]] = {}
        self.next_number = count(document_count).__next__
        """Returns a number that no document has."""
        with self.serve():
            pass
        uvloop.run(history.fill_store(directory, self.key, document_count, datetime.now(UTC)))

    @contextmanager
    def serve(self) -> Iterator[None]:
        self.port, started_at = find_free_port(), time.perf_counter()
        serve_command = [
            *FISCALFLOW_COMMAND,
            "serve",
            "--sandbox",
            "--data",
            self.directory,
            "--port",
            self.port,
        ]
        with run_server(serve_command, self.port) as self.pid:
            self.start_seconds = time.perf_counter() - started_at
            sandbox = json.loads((self.directory / "sandbox.json").read_text())
            self.simulator_url, keys = sandbox["simulator"], sandbox["tenants"][0]
            self.key, self.edge_key = keys["api_key"], keys["edge_key"]
            self._wait_until_idle()
            yield

    def _wait_until_idle(self) -> None:
        """The port opens before every worker has started, and their CPU time belongs to no request."""
        cpu_seconds = -1.0
        while cpu_seconds + 0.02 < (cpu_seconds := get_cpu_seconds(self.pid)):
            time.sleep(0.3)

    def next_unused_number(self, remainder: int) -> int:
        """Return the next document number in category `remainder` that no action has used."""
        return next(
            self._unused_numbers.setdefault(
                remainder, iter(history.sample_document_numbers(self.document_count, remainder))
            )
        )

    def get_invoice_id(self, number: int) -> str:
        return derive_document_id(self.tenant, "SANDBOX", "invoice", "388", f"INV-{number}")

    @contextmanager
    def disable_sandbox_flag(self) -> Iterator[None]:
        """Temporarily remove the sandbox flag, because a sandbox rejects new tenants."""
        rename_statement = "UPDATE records SET key = ? WHERE kind = 'store' AND key = ?"
        with closing(sqlite3.connect(self.directory / "fiscalflow.db", isolation_level=None)) as database:
            database.execute(rename_statement, ("was-sandbox", "sandbox"))
            yield
            database.execute(rename_statement, ("sandbox", "was-sandbox"))

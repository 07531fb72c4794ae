"""Durable storage of a shop's sales. The cost of each read is independent of the buffer's size."""

import shutil
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self
from uuid import UUID

import msgspec

from adapters.sqlite.database import Database
from domain.edge_protocol import BufferOwner, SignerKind
from edge_agent.storage.clock_steps import ClockStepMonitor
from edge_agent.storage.migration import BUFFER_FORMAT_VERSION as BUFFER_FORMAT_VERSION
from edge_agent.storage.migration import migrate_buffer
from edge_agent.storage.migration import read_schema as read_schema
from edge_agent.storage.receipt import (
    RECEIPT_COLUMNS,
    SIGNED_AFTER_DISMISSAL_CONDITION,
    BufferedReceipt,
    ReceiptEvent,
)
from edge_agent.storage.receipt_ids import derive_receipt_id
from edge_agent.storage.recovered_sales import apply_recovered_sale
from edge_agent.storage.recovery_state import read_recovery_state
from edge_agent.timing import HybridClock, Timing

BUFFER_FILE = "edge.db"
PAGE_SIZE = 500
MAX_POS_LABELS = 50
OVERFLOW_POS_LABEL = "other"

# Applied to each connection. A shop's computer has little memory, and the OS caches the file.
_CACHE_SIZE_PRAGMA = "PRAGMA cache_size = -1000"

# The detail of a `receipt_added` event. Older releases stripped the key, and wrote no detail.
_EXACT_KEY_DETAIL = "The Idempotency-Key is stored exactly as sent."
_EXACT_KEY_CONDITION = (
    "EXISTS (SELECT 1 FROM events WHERE events.sequence = receipts.sequence "
    "AND type = 'receipt_added' AND detail IS NOT NULL)"
)

encode = msgspec.json.encode


class NewSale(NamedTuple):
    key: str
    digest: bytes
    body: bytes
    pos_id: str
    change: str | None = None


class Buffer:
    def __init__(self, database: Database, directory: Path, timing: Timing) -> None:
        self.database = database
        self.timing = timing
        self._directory = directory
        ((installation, sandbox),) = database.read("SELECT id, sandbox FROM installation")
        self.installation, self.sandbox = UUID(installation), bool(sandbox)
        self.id_key = UUID(read_recovery_state(database).id_key or installation)
        self.clock_monitor = ClockStepMonitor(database, timing, self.get_last_sequence())
        self.has_recovered_sales = bool(database.read("SELECT 1 FROM recovered_sales LIMIT 1"))
        self._pos_labels = set(self.get_counts_by_pos())
        last_receipt = self.find_receipt("1 ORDER BY sequence DESC")
        self._clock = HybridClock(last_receipt.hlc) if last_receipt else HybridClock()

    @classmethod
    async def open(cls, database: Database, directory: Path, timing: Timing, *, sandbox: bool) -> Self:
        """Open the buffer. `sandbox` is stored in a new buffer only; an existing one keeps its value."""
        await migrate_buffer(database)
        await database.execute(_CACHE_SIZE_PRAGMA)
        database.read(_CACHE_SIZE_PRAGMA)
        if not database.read("SELECT 1 FROM installation"):
            await database.execute(
                "INSERT INTO installation (id, sandbox) SELECT ?, ? "
                "WHERE NOT EXISTS (SELECT 1 FROM installation)",
                (str(UUID(int=timing.rng.getrandbits(128), version=4)), sandbox),
            )
        return cls(database, directory, timing)

    @property
    def owner(self) -> BufferOwner | None:
        ((owner,),) = self.database.read("SELECT owner FROM installation")
        return msgspec.json.decode(owner, type=BufferOwner) if owner else None

    async def bind_owner(self, owner: BufferOwner) -> None:
        """Store `owner`, unless an owner is already stored."""
        await self.database.execute("UPDATE installation SET owner = ? WHERE owner IS NULL", (encode(owner),))

    async def add_sales(self, sales: list[NewSale], signer: SignerKind) -> list[BufferedReceipt]:
        """Store each receipt, its key and an event in one commit. If a key exists, return its receipt."""
        await self.clock_monitor.apply_step()
        return await self.database.write(partial(self._insert_receipts, sales, signer, self.timing.now()))

    def insert_invoice(
        self, connection: sqlite3.Connection, id: str, revision: int, body: bytes, unit_name: str
    ) -> BufferedReceipt:
        sale = NewSale(f"invoice {id} {revision}", b"", body, unit_name)
        return self._insert_receipts([sale], "till", self.timing.now(), connection)[0]

    def _insert_receipts(
        self, sales: list[NewSale], signer: SignerKind, now: datetime, connection: sqlite3.Connection
    ) -> list[BufferedReceipt]:
        sold_at, detail = now.isoformat(), None if signer == "till" else _EXACT_KEY_DETAIL
        receipts, bodies = [], {}
        self.clock_monitor.record_boot(connection)
        for key, digest, body, pos_id, change in sales:
            id, hlc = derive_receipt_id(self.id_key, key, digest), self._clock.generate_timestamp(now)
            row = id, digest, self._assign_pos_label(pos_id), sold_at, hlc, signer
            cursor = connection.execute(
                "INSERT INTO receipts (id, digest, till, sold_at, hlc, signer, change, key) "
                "VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (key) DO NOTHING",
                (*row, change, key),
            )
            if cursor.rowcount and (sequence := cursor.lastrowid):
                bodies[sequence] = body
                receipts.append(BufferedReceipt(sequence, *row, change=change, key=key))
            else:
                receipts.append(_select_by_key(connection, key))
        connection.executemany("INSERT INTO sales VALUES (?, ?)", bodies.items())
        events = [(sequence, sold_at, detail) for sequence in bodies]
        connection.executemany("INSERT INTO events VALUES (?, 'receipt_added', ?, ?)", events)
        if self.has_recovered_sales:
            for index, receipt in enumerate(receipts):
                if receipt.sequence in bodies and apply_recovered_sale(
                    connection, receipt.sequence, receipt.key, receipt.digest, sold_at
                ):
                    receipts[index] = _select_by_key(connection, receipt.key)
        return receipts

    async def update_receipt(
        self,
        receipt: BufferedReceipt,
        condition: str,
        assignments: str,
        event: str | None = None,
        **values: object,
    ) -> bool:
        """Update `receipt` if `condition` holds, and return whether it did.

        `event`, with `values["detail"]`, is recorded in the same commit.
        """
        return await self.database.write(
            self.build_update(receipt.sequence, condition, assignments, event, **values)
        )

    def build_update(
        self, sequence: int, condition: str, assignments: str, event: str | None = None, **values: object
    ) -> Callable[[sqlite3.Connection], bool]:
        sql = f"UPDATE receipts SET {assignments} WHERE sequence = :sequence AND {condition}"
        timestamp, detail = self.timing.now().isoformat(), values.get("detail")

        def apply_update(connection: sqlite3.Connection) -> bool:
            row_count = connection.execute(sql, {"sequence": sequence, **values}).rowcount
            if row_count and event:
                connection.execute(
                    "INSERT INTO events VALUES (?, ?, ?, ?)", (sequence, event, timestamp, detail)
                )
            return bool(row_count)

        return apply_update

    def select_receipts(
        self, where: str, *parameters: object, limit: int = PAGE_SIZE
    ) -> list[BufferedReceipt]:
        rows = self.database.read(
            f"SELECT {RECEIPT_COLUMNS} FROM receipts WHERE {where} LIMIT {limit}", parameters
        )
        return [BufferedReceipt(*row) for row in rows]

    def iter_receipts(self, where: str) -> Iterator[BufferedReceipt]:
        """Yield the receipts that match `where` in sequence order, reading one page at a time."""
        after_sequence = 0
        while page := self.select_receipts(f"{where} AND sequence > ? ORDER BY sequence", after_sequence):
            yield from page
            after_sequence = page[-1].sequence

    def get_last_sequence(self) -> int:
        return int(self.database.read("SELECT coalesce(max(sequence), 0) FROM receipts")[0][0])

    def find_receipt(self, where: str, *parameters: object) -> BufferedReceipt | None:
        return next(iter(self.select_receipts(where, *parameters, limit=1)), None)

    def find_by_keys(self, keys: list[str]) -> dict[str, BufferedReceipt]:
        """Return the receipts of those `keys` that are stored. One query serves a whole batch of requests."""
        condition = "key IN (SELECT value FROM json_each(?))"
        receipts = self.select_receipts(condition, encode(keys).decode(), limit=len(keys))
        receipts_by_key = {receipt.key: receipt for receipt in receipts}
        for key in keys:
            # Older releases also stripped the bytes 0x85 and 0xA0, which end many UTF-8 letters.
            if (
                key != key.strip()
                and key not in receipts_by_key
                and (receipt := self.find_receipt(f"key = ? AND NOT {_EXACT_KEY_CONDITION}", key.strip()))
            ):
                receipts_by_key[key] = receipt
        return receipts_by_key

    def find_by_id(self, id: str) -> BufferedReceipt | None:
        id = id.strip().lower()
        return self.find_receipt("id = ?", id) or self.find_receipt("provisional_id = ?", id)

    def find_by_sequence(self, sequence: int) -> BufferedReceipt | None:
        return self.find_receipt("sequence = ?", sequence)

    def has_russian_sales(self) -> bool:
        return self.find_receipt("signer != 'till'") is not None

    def has_invoices(self) -> bool:
        return bool(self.database.read("SELECT 1 FROM invoices LIMIT 1"))

    def reload_receipt(self, receipt: BufferedReceipt) -> BufferedReceipt:
        return self.select_receipts("sequence = ?", receipt.sequence)[0]

    def load_sale(self, receipt: BufferedReceipt) -> bytes:
        """Return the encoded sale of `receipt`, or b"" if it has been pruned."""
        rows = self.database.read("SELECT sale FROM sales WHERE sequence = ?", (receipt.sequence,))
        return bytes(rows[0][0]) if rows else b""

    def list_events(self, receipt: BufferedReceipt) -> list[ReceiptEvent]:
        sql = "SELECT type, at, detail FROM events WHERE sequence = ? ORDER BY rowid"
        return [ReceiptEvent(*row) for row in self.database.read(sql, (receipt.sequence,))]

    def get_counts_by_pos(self) -> dict[str, Counter[str]]:
        """Return receipt counts for each POS label: by fiscal state, by upload state and as `total`."""
        counts_by_pos: dict[str, Counter[str]] = defaultdict(Counter)
        for pos_label, fiscal, upload, count in self.database.read("SELECT * FROM counts"):
            counts_by_pos[pos_label].update({fiscal: count, upload: count, "total": count})
        return dict(counts_by_pos)

    def get_total_counts(self) -> Counter[str]:
        return sum(self.get_counts_by_pos().values(), Counter())

    def get_free_bytes(self) -> int:
        return shutil.disk_usage(self._directory).free

    async def prune(self, retention: timedelta, cloud_time: datetime | None = None) -> None:
        """Delete the sales and events of finished receipts that were uploaded over `retention` ago.

        With `cloud_time`, the cloud's clock must agree, as a restored cloud asks for recent sales again.
        """
        cutoff, after_sequence = self.timing.now() - retention, 0
        prune_page = partial(_prune_page, cutoff, cloud_time - retention if cloud_time else None)
        while after_sequence := await self.database.write(partial(prune_page, after_sequence)):
            pass

    def _assign_pos_label(self, pos_id: str) -> str:
        # Bounds label cardinality, because a POS may put a session ID in `pos_id`.
        if len(self._pos_labels) < MAX_POS_LABELS:
            self._pos_labels.add(pos_id)
        return pos_id if pos_id in self._pos_labels else OVERFLOW_POS_LABEL


def _select_by_key(connection: sqlite3.Connection, key: str) -> BufferedReceipt:
    sql = f"SELECT {RECEIPT_COLUMNS} FROM receipts WHERE key = ?"
    return BufferedReceipt(*connection.execute(sql, (key,)).fetchone())


def _prune_page(
    cutoff: datetime, cloud_cutoff: datetime | None, after_sequence: int, connection: sqlite3.Connection
) -> int:
    """Prune one page. Return its last sequence number, or 0 if no later receipt precedes `cutoff`."""
    page = connection.execute(
        "SELECT sequence, sold_at, upload = 'synced' AND due IS NULL AND synced_at < ? "
        "AND coalesce(unixepoch(server_time) < ?, 1) "
        "AND fiscal IN ('signed', 'dismissed') AND ofd IS NOT 'waiting' AND NOT "
        f"({SIGNED_AFTER_DISMISSAL_CONDITION}) "
        "FROM sales CROSS JOIN receipts USING (sequence) WHERE sales.sequence > ? "
        "ORDER BY sales.sequence LIMIT ?",
        (cutoff.timestamp(), cloud_cutoff and cloud_cutoff.timestamp(), after_sequence, PAGE_SIZE),
    ).fetchall()
    prunable_rows = [(sequence,) for sequence, _, is_prunable in page if is_prunable]
    connection.executemany("DELETE FROM sales WHERE sequence = ?", prunable_rows)
    connection.executemany("DELETE FROM events WHERE sequence = ?", prunable_rows)
    return int(page[-1][0]) if page and datetime.fromisoformat(page[-1][1]) < cutoff else 0

"""Stores an edge unit's invoices and their hash chain.

One commit allocates the ICV, stores the signed XML and queues its upload.
"""

import sqlite3
from collections.abc import Callable
from datetime import datetime

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from domain.device_history import ChainLink
from domain.edge_protocol import ReportedSignature
from domain.workflow.document import Document, fold_commits
from domain.workflow.events import Commit, decode_commit, encode_commit
from domain.zatca.invoice_document import REPORTING_LIMIT
from domain.zatca.signing import FIRST_PIH
from domain.zatca.unit_protocol import EdgeInvoice, ReportingView
from edge_agent.storage.buffer import Buffer, encode
from edge_agent.storage.receipt import BufferedReceipt, FiscalState
from edge_agent.storage.recovery_state import read_recovery_state, record_loss
from projections.kinds.invoice_view import InvoiceView, build_invoice_view

SignCallback = Callable[[int, str], tuple[EdgeInvoice, Commit]]
"""Takes an ICV and the previous hash; returns the signed invoice and the events that describe it."""

# An invoice that is stored here takes precedence over another copy's with the same ICV.
_HEAD_SQL = """
    SELECT icv, hash FROM (
        SELECT * FROM (
            SELECT icv, hash, 1 AS is_local FROM invoices WHERE unit = ?1 AND icv > 0
            ORDER BY icv DESC LIMIT 1
        )
        UNION ALL SELECT icv, hash, 0 FROM chain_heads WHERE unit = ?1
    ) ORDER BY icv DESC, is_local DESC LIMIT 1
"""

_decode_edge_invoice = msgspec.json.Decoder(EdgeInvoice).decode


class LocalInvoice(Struct, frozen=True):
    document: Document
    """The local state: signed, or rejected by the edge unit's validation."""
    sequence: int | None
    """The buffer sequence number of the current revision, or None if it was not signed."""
    cloud_view: ReportingView | None
    is_dismissed: bool
    other_signature: ReportedSignature | None = None

    @property
    def view(self) -> InvoiceView:
        view = build_invoice_view(self.document)
        if self.other_signature:
            view = replace(view, **asdict(self.other_signature))
        return replace(view, **asdict(self.cloud_view)) if self.cloud_view else view

    def has_revision(self, digest: str) -> bool:
        return any(revision.content.digest == digest for revision in self.document.revisions)


class InvoiceChain:
    def __init__(self, buffer: Buffer) -> None:
        self._buffer, self._database = buffer, buffer.database

    def find_invoice(self, id: str) -> LocalInvoice | None:
        sql = (
            "SELECT events, sequence, heard, fiscal, other_signature "
            "FROM invoices LEFT JOIN receipts USING (sequence) "
            "WHERE invoices.id = ? ORDER BY invoices.revision"
        )
        if not (rows := self._database.read(sql, (id,))):
            return None
        _, sequence, cloud_view, fiscal, other_signature = rows[-1]
        document = fold_commits(id, [decode_commit(events) for events, *_ in rows])
        return LocalInvoice(
            document,
            sequence,
            msgspec.json.decode(cloud_view, type=ReportingView) if cloud_view else None,
            fiscal == FiscalState.DISMISSED,
            msgspec.json.decode(other_signature, type=ReportedSignature) if other_signature else None,
        )

    def load_edge_invoice(self, sequence: int) -> EdgeInvoice | None:
        """Return the invoice stored under `sequence`, or None if it has been pruned."""
        body = b"".join(map(self._buffer.load_sale, self._buffer.select_receipts("sequence = ?", sequence)))
        return _decode_edge_invoice(body) if body else None

    def list_requests(self, invoice: LocalInvoice) -> list[str]:
        """Return the request text of each revision, with "" for one that has been pruned."""
        sql = "SELECT sequence FROM invoices WHERE id = ? ORDER BY revision"
        rows = self._database.read(sql, (invoice.document.id,))
        return [
            edge_invoice.request
            if sequence and (edge_invoice := self.load_edge_invoice(sequence))
            else revision.content.request
            for (sequence,), revision in zip(rows, invoice.document.revisions, strict=False)
        ]

    async def store_rejection(self, id: str, revision: int, events: Commit) -> bool:
        """Store `revision` of invoice `id`. Return False if another request has already stored it."""
        sql = "INSERT INTO invoices (id, revision, events) VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
        return bool(await self._database.execute(sql, (id, revision, encode_commit(events))))

    async def append_entry(
        self, id: str, revision: int, unit_id: str, unit_name: str, sign_invoice: SignCallback
    ) -> bool:
        """Store `revision` of invoice `id`. Return False if another request has already stored it."""
        buffer = self._buffer

        def write_entry(connection: sqlite3.Connection) -> bool:
            revision_sql = "SELECT 1 FROM invoices WHERE id = ? AND revision = ?"
            if connection.execute(revision_sql, (id, revision)).fetchone():
                return False
            icv, previous_hash = connection.execute(_HEAD_SQL, (unit_id,)).fetchone() or (0, FIRST_PIH)
            edge_invoice, events = sign_invoice(icv + 1, previous_hash)
            encoded_events = encode_commit(events)
            report_by = min(edge_invoice.issued_at, buffer.timing.now()) + REPORTING_LIMIT

            sequence = buffer.insert_invoice(
                connection, id, revision, encode(edge_invoice), unit_name
            ).sequence
            connection.execute(
                "UPDATE receipts SET fiscal = 'sealed', report_by = ? WHERE sequence = ?",
                (report_by.timestamp(), sequence),
            )
            connection.execute(
                "UPDATE receipts SET fiscal = 'dismissed' "
                "WHERE sequence IN (SELECT sequence FROM invoices WHERE id = ?)",
                (id,),
            )
            connection.execute(
                "INSERT INTO invoices (id, revision, events, sequence, unit, icv, hash) "
                "VALUES (?, ?, ?, ?, ?, ?, ?)",
                (id, revision, encoded_events, sequence, unit_id, edge_invoice.icv, edge_invoice.hash),
            )
            return True

        return await self._database.write(write_entry)

    def get_last_icv(self, unit_id: str) -> int:
        return self.get_head(unit_id).icv

    def get_head(self, unit_id: str) -> ChainLink:
        return ChainLink(unit_id, *next(iter(self._database.read(_HEAD_SQL, (unit_id,))), (0, FIRST_PIH)))

    async def adopt_chain(self, unit_id: str) -> None:
        """Record, once, that the chain of `unit_id` began in another buffer and must be downloaded."""

        def write_adoption(connection: sqlite3.Connection) -> None:
            sql = "INSERT OR IGNORE INTO chain_heads VALUES (?, 0, ?)"
            if connection.execute(sql, (unit_id, FIRST_PIH)).rowcount:
                record_loss(connection, self._buffer.timing.get_unix_time())

        await self._database.write(write_adoption)

    def needs_download(self) -> bool:
        return bool(read_recovery_state(self._database).needs_download)

    def is_forked(self, unit_id: str) -> bool:
        sql = "SELECT 1 FROM invoices INDEXED BY forks WHERE unit = ? AND forked LIMIT 1"
        return bool(self._database.read(sql, (unit_id,)))

    def find_most_urgent(self, now: datetime) -> tuple[BufferedReceipt, float] | None:
        """Return the unreported or refused receipt with the earliest deadline, and the seconds left."""
        sql = (
            "SELECT sequence, report_by FROM receipts INDEXED BY unreported "
            "WHERE signer = 'till' AND fiscal IN ('sealed', 'refused') ORDER BY report_by LIMIT 1"
        )
        for sequence, report_by in self._database.read(sql):
            return self._buffer.select_receipts("sequence = ?", sequence)[0], report_by - now.timestamp()
        return None

    def describe_invoice(self, receipt: BufferedReceipt) -> str:
        sql = "SELECT id, icv FROM invoices WHERE sequence = ?"
        ((id, icv),) = self._database.read(sql, (receipt.sequence,))
        number = (invoice := self.find_invoice(id)) and invoice.document.current.content.number
        return f"Invoice {number} (ICV {icv}, id {id})"

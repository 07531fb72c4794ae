"""Gives a resent sale the ID and the result that it had in a lost buffer."""

import sqlite3

import msgspec

from domain.device_history import SaleEntry
from edge_agent.storage.receipt import build_document_condition
from edge_agent.storage.recovery_state import compute_request_hash

# A sale with an intent is resolved by the register, unless only an operator could.
UNRESOLVED_CONDITION = (
    "fiscal != 'signed' AND fiscal IN ('queued', 'in_doubt') AND (intent IS NULL OR for_person)"
)

_decode_entry = msgspec.json.Decoder(SaleEntry).decode


def apply_recovered_sale(
    connection: sqlite3.Connection, sequence: int, key: str, digest: bytes, timestamp: str
) -> bool:
    """Update receipt `sequence` from its history entry. Return whether it has one."""
    rows = connection.execute(
        "SELECT entry FROM recovered_sales "
        "WHERE request_hash IN (?, (SELECT id FROM receipts WHERE sequence = ?))",
        (compute_request_hash(key, digest), sequence),
    )
    if not (entries := [_decode_entry(encoded) for (encoded,) in rows]):
        return False
    entry = max(entries, key=lambda entry: (entry.fiscal_doc is not None, not entry.is_rebuilt))
    values = {"sequence": sequence, "id": str(entry.receipt_id), "signer": entry.signer}
    # A sale that is already signed takes the ID too, or the cloud would count its receipt twice.
    row_count = connection.execute(
        "UPDATE OR IGNORE receipts SET provisional_id = coalesce(provisional_id, id), id = :id, "
        f"signer = CASE WHEN {UNRESOLVED_CONDITION} THEN :signer ELSE signer END "
        "WHERE sequence = :sequence AND id != :id AND synced_at IS NULL",
        values,
    ).rowcount
    detail = None
    # The result of a sale for the cloud register comes with its next upload.
    if entry.signer == "register" and (entry.fiscal_doc or entry.rejection_reason):
        doc = entry.fiscal_doc
        detail = f"document {doc.fiscal_doc_number}" if doc else entry.rejection_reason
        row_count += connection.execute(
            "UPDATE receipts SET fiscal = ?, fiscal_doc = ?, paper = ?, ofd = ?, reason = ?, intent = NULL, "
            "likely_doc = NULL, revision = revision + 1, due = 0, upload = 'pending' "
            f"WHERE sequence = ? AND {UNRESOLVED_CONDITION}",
            ("signed", msgspec.json.encode(doc), entry.paper, "waiting", None, sequence)
            if doc
            else ("refused", None, None, None, entry.rejection_reason, sequence),
        ).rowcount
    if doc := entry.fiscal_doc:
        sql = "DELETE FROM unexplained_documents WHERE (drive_serial, number) = (?, ?)"
        connection.execute(sql, (doc.fn_number, doc.fiscal_doc_number))
        # An operator's entry of the same document lacks fields, and the cloud would refuse it as another.
        connection.execute(
            "UPDATE receipts SET fiscal_doc = ? WHERE sequence = ? "
            f"AND {build_document_condition('fiscal_doc')}",
            (msgspec.json.encode(doc), sequence, doc.fn_number, doc.fiscal_doc_number),
        )
    if row_count:
        event = sequence, timestamp, detail
        connection.execute("INSERT INTO events VALUES (?, 'receipt_recovered', ?, ?)", event)
    return True

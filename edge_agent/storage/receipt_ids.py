"""Derives a receipt's ID from its device, its idempotency key and its sale.

The device is represented by its ID key: the installation ID of its first buffer, which the cloud and the
checkpoint pass on to each later one. So the cloud recognises a resend even if the history lacks it.
"""

import sqlite3
from hashlib import blake2b
from uuid import UUID


def derive_receipt_id(id_key: UUID, key: str, digest: bytes) -> str:
    id_hash = blake2b(digest + key.encode(), key=id_key.bytes, digest_size=16)
    return str(UUID(bytes=id_hash.digest(), version=4))


def store_id_key(connection: sqlite3.Connection, id_key: UUID) -> None:
    """Store `id_key` and derive every ID from it. The buffer must not have uploaded a receipt yet."""
    connection.execute("UPDATE recovery SET id_key = ?", (str(id_key),))
    # A receipt with a provisional ID already has its ID from the history.
    rows = connection.execute("SELECT sequence, key, digest FROM receipts WHERE provisional_id IS NULL")
    connection.executemany(
        "UPDATE receipts SET provisional_id = id, id = ?1 WHERE sequence = ?2 AND id != ?1",
        [(derive_receipt_id(id_key, key, digest), sequence) for sequence, key, digest in rows],
    )

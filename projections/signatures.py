"""A document's position in a hash chain, as its kind reports it for verification."""

from hashlib import sha256
from typing import NamedTuple


class SignatureRecord(NamedTuple):
    chain: str
    counter: int
    document: str
    revision: int
    hash: str
    previous_hash: str
    has_initial_hash: bool
    """True if `previous_hash` is the value that the first entry of a chain must have."""
    fingerprint: bytes
    is_cloud_signed: bool
    """True if the store has a chain entry for it. An edge unit's invoices have none."""
    received_timestamp: float


CheckedSignature = tuple[SignatureRecord, list[str]]
"""A signature, and the errors from verifying it."""


def compute_fingerprint(payload: str) -> bytes:
    return sha256(payload.encode()).digest()

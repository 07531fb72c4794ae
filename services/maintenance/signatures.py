"""Finds the forks and gaps in the hash chains of signed documents.

Documents arrive in any order, so their chain positions are sorted in a temporary file, not in memory.
"""

import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

from projections.signatures import SignatureRecord


class ChainGap(NamedTuple):
    first: int
    last: int
    next_signature: SignatureRecord


class SignatureIndex:
    def __init__(self) -> None:
        self._connection = sqlite3.connect("")
        columns = ", ".join(SignatureRecord._fields)
        self._connection.execute(
            f"CREATE TABLE seals ({columns}, PRIMARY KEY (chain, counter, document, revision)) WITHOUT ROWID"
        )

    def close(self) -> None:
        self._connection.close()

    def __len__(self) -> int:
        return int(self._connection.execute("SELECT count(*) FROM seals").fetchone()[0])

    def add(self, signature: SignatureRecord) -> None:
        self._connection.execute(
            f"INSERT OR IGNORE INTO seals VALUES ({', '.join('?' * len(signature))})", signature
        )

    def find_by_counter(self, chain: str, counter: int) -> list[SignatureRecord]:
        sql = "SELECT * FROM seals WHERE chain = ? AND counter = ?"
        return [SignatureRecord(*row) for row in self._connection.execute(sql, (chain, counter))]

    def get_cloud_chain_heads(self) -> dict[str, int]:
        """Return the highest counter of each cloud-signed chain, by chain ID."""
        return dict(
            self._connection.execute(
                "SELECT chain, max(counter) FROM seals WHERE is_cloud_signed GROUP BY chain"
            )
        )

    def iter_chain_breaks(self) -> Iterator[tuple[SignatureRecord, str] | ChainGap]:
        """Yield each fork, previous-hash mismatch and gap. An edge unit's chain may start at any counter."""
        previous = None
        for signature in map(
            SignatureRecord._make, self._connection.execute("SELECT * FROM seals ORDER BY chain, counter")
        ):
            if previous is None or previous.chain != signature.chain:
                if signature.is_cloud_signed and signature.counter == 1 and not signature.has_initial_hash:
                    yield signature, "ICV 1 does not name the first hash as its previous one."
            elif signature.counter == previous.counter:
                if signature.hash != previous.hash and signature.document == previous.document:
                    yield signature, f"One invoice was signed twice as ICV {signature.counter}."
                elif signature.hash != previous.hash:
                    yield (
                        signature,
                        f"ICV {signature.counter} is also taken by the document {previous.document}.",
                    )
            elif signature.counter > previous.counter + 1:
                yield ChainGap(previous.counter + 1, signature.counter - 1, signature)
            elif signature.previous_hash != previous.hash:
                yield (
                    signature,
                    f"ICV {signature.counter} does not name the hash of ICV {previous.counter} as its "
                    "previous one.",
                )
            previous = signature


def describe_gap(gap: ChainGap) -> str:
    return f"ICV {gap.first}" if gap.first == gap.last else f"ICVs {gap.first} to {gap.last}"

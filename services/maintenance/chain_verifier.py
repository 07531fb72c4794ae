"""Compares the stored chains with the signatures in the documents' streams."""

from collections.abc import Container
from datetime import datetime, timedelta

from handlers.ports import ChainEntry, Store
from projections.signatures import compute_fingerprint
from services.document_reader import DECODE_ERRORS, load_document_by_stream
from services.maintenance.signatures import ChainGap, SignatureIndex, describe_gap
from services.maintenance.verification_result import VerificationResult
from services.scan import PAGE_SIZE, ProgressCallback

EDGE_UPLOAD_TIMEOUT = timedelta(hours=24)


class ChainVerifier:
    def __init__(self, store: Store, signatures: SignatureIndex, result: VerificationResult) -> None:
        self._store, self._signatures, self._result = store, signatures, result

    async def check_chain(self, chain: str, max_counter: int, progress: ProgressCallback) -> None:
        after, max_counter = 0, max(max_counter, await self._store.chains.get_floor(chain))
        while after < max_counter:
            entries = await self._read_entries(chain, after)
            if not entries or entries[0].counter != after + 1:
                after += 1
                owners = "".join(
                    f" The document {signature.document} has it."
                    for signature in self._signatures.find_by_counter(chain, after)
                )
                self._result.add_error(
                    f"chain {chain}", f"Chain entry {after} is missing or cannot be read.{owners}"
                )
            for entry in entries:
                if entry.counter != after + 1:
                    break
                after += 1
                self._result.chain_entry_count += 1
                progress("Links", 1)
                for message in await self._check_entry(chain, entry):
                    self._result.add_error(f"chain {chain}", f"Chain entry {entry.counter}: {message}")

    async def _read_entries(self, chain: str, after: int) -> list[ChainEntry]:
        for limit in (PAGE_SIZE, 1):
            try:
                return await self._store.chains.list_entries(chain, after, limit)
            except DECODE_ERRORS:
                continue
        return []

    async def _check_entry(self, chain: str, entry: ChainEntry) -> list[str]:
        entry_identity = (entry.document, entry.revision, entry.hash, compute_fingerprint(entry.payload))
        if signatures := self._signatures.find_by_counter(chain, entry.counter):
            if entry_identity in [
                (signature.document, signature.revision, signature.hash, signature.fingerprint)
                for signature in signatures
            ]:
                return []
            return [f"It differs from the signed invoice in the stream of document {signatures[0].document}."]
        # The entry was appended after the stream was read, or its worker has not committed the event yet.
        try:
            stored_document = await load_document_by_stream(self._store, entry.document)
            revision = stored_document.document.revisions[entry.revision - 1] if stored_document else None
        except DECODE_ERRORS:
            stored_document = revision = None
        if not (stored_document and revision and revision.pin and revision.pin.chain == chain):
            return [
                f"The stream of its document {entry.document} is missing, or is not pinned to this chain."
            ]
        checked = stored_document.kind.check_chain_entry(
            stored_document.document, revision, entry.payload, entry.counter, entry.hash
        )
        signature, signature_errors = checked or (None, [])
        if signature:
            self._signatures.add(signature)
        if revision.submission and revision.submission.payload != entry.payload:
            signature_errors.append(f"The document {entry.document} has another entry for the same revision.")
        return signature_errors

    def check_chain_continuity(self, now: datetime, replaced_chain_ids: Container[str]) -> None:
        for chain_break in self._signatures.iter_chain_breaks():
            if not isinstance(chain_break, ChainGap):
                self._result.add_fork(*chain_break, replaced_chain_ids)
            elif not chain_break.next_signature.is_cloud_signed:
                is_overdue = (
                    chain_break.next_signature.received_timestamp < (now - EDGE_UPLOAD_TIMEOUT).timestamp()
                )
                add_message = self._result.add_error if is_overdue else self._result.add_note
                add_message(
                    f"chain {chain_break.next_signature.chain}",
                    f"The edge unit has not sent {describe_gap(chain_break)}.",
                )

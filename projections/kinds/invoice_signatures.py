"""Verifies the signatures of an invoice that the cloud or an edge unit signed."""

from collections.abc import Iterator

from domain.workflow.document import Document, Revision
from domain.zatca.edge_invoice import get_received_invoices
from domain.zatca.metadata import read_invoice_metadata, read_signature_metadata
from domain.zatca.signing import FIRST_PIH
from domain.zatca.verification import inspect_invoice
from projections.signatures import CheckedSignature, SignatureRecord, compute_fingerprint


def check_signature(
    document: Document, revision: Revision, chain: str, payload: str, counter: int, hash: str
) -> CheckedSignature:
    errors, position = inspect_invoice(payload.encode())
    if not errors and (position.icv.lstrip("0"), position.hash) != (str(counter).lstrip("0"), hash):
        errors.append("The ICV or hash in the XML differs from the recorded value.")
    signature = SignatureRecord(
        chain=chain,
        counter=counter,
        document=document.id,
        revision=revision.number,
        hash=hash,
        previous_hash=position.previous_hash,
        has_initial_hash=position.previous_hash == FIRST_PIH,
        fingerprint=compute_fingerprint(payload),
        is_cloud_signed=revision.pin is not None,
        received_timestamp=document.origin.at.timestamp(),
    )
    return signature, [f"Revision {revision.number}, ICV {counter}: {error}" for error in errors]


def iter_invoice_signatures(document: Document) -> Iterator[CheckedSignature]:
    for revision in document.revisions:
        # A Phase 1 submission has no account and no signature.
        if (submission := revision.submission) and submission.account:
            chain = revision.pin.chain if revision.pin else submission.account
            metadata = read_signature_metadata(submission)
            yield check_signature(document, revision, chain, submission.payload, metadata.icv, metadata.hash)
    # Every upload has a position in the edge unit's chain, even if it is in doubt or is not a revision.
    prepared_upload_hashes = {
        read_invoice_metadata(revision.content).upload_hash
        for revision in document.revisions
        if revision.submission
    }
    for upload_hash, received in get_received_invoices(document).items():
        if upload_hash not in prepared_upload_hashes:
            uploaded = received.invoice
            signature, errors = check_signature(
                document, document.current, uploaded.unit, uploaded.xml, uploaded.icv, uploaded.hash
            )
            yield signature._replace(revision=0), errors

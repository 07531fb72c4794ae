"""The result of verifying a store or an archive."""

from collections.abc import Container

from msgspec import Struct, field

from projections.signatures import SignatureRecord

MAX_REPORTED_MESSAGES = 1000


class VerificationMessage(Struct, frozen=True):
    subject: str = field(name="about")
    message: str


class VerificationResult(Struct):
    documents: int = 0
    signatures: int = 0
    chain_entry_count: int = field(default=0, name="links")
    error_count: int = field(default=0, name="problems")
    errors: list[VerificationMessage] = field(default_factory=list, name="faults")
    """The first `MAX_REPORTED_MESSAGES` of the `error_count` errors."""
    notes: list[VerificationMessage] = []
    """Informational messages, which do not fail the verification."""

    def add_error(self, subject: str, message: str) -> None:
        self.error_count += 1
        if len(self.errors) < MAX_REPORTED_MESSAGES:
            self.errors.append(VerificationMessage(subject, message))

    def add_note(self, subject: str, message: str) -> None:
        if len(self.notes) < MAX_REPORTED_MESSAGES:
            self.notes.append(VerificationMessage(subject, message))

    def add_fork(self, signature: SignatureRecord, message: str, replaced_chain_ids: Container[str]) -> None:
        """Record a fork as an error, or as a note if its chain is in `replaced_chain_ids`.

        A fork cannot be repaired, so as a permanent error it would mask new corruption.
        """
        subject, message = f"chain {signature.chain}", f"{message} (document {signature.document})"
        if signature.chain in replaced_chain_ids:
            self.add_note(subject, f"{message} A new chain has replaced this one.")
        else:
            self.add_error(subject, message)

    def add_messages(self, other: VerificationResult) -> None:
        self.error_count += other.error_count
        self.errors += other.errors[: MAX_REPORTED_MESSAGES - len(self.errors)]
        self.notes += other.notes[: MAX_REPORTED_MESSAGES - len(self.notes)]

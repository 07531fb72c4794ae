"""Converts uploads of ATOL-signed sales to events, and documents to upload results.

A cloud restored from a backup has lost the revisions that it sent, and each has its own ID at ATOL. The
outcome that the shop reports is therefore recorded unchanged, and the sale is not registered again.

Receipt errors:
- `REFUSED_EARLIER`: The shop knows that the sale was refused, and a restored cloud had lost that.

Receipt warnings:
- `SIGNED_EARLIER`: The shop knows that the sale was signed, so a restored cloud did not resend it.
"""

from datetime import datetime
from decimal import Decimal

from domain.diagnostics import Diagnostic
from domain.edge_protocol import Upload, UploadResult
from domain.parsing import FieldError, MalformedRequestError
from domain.russia.metadata import build_confirmation_metadata, read_receipt_metadata
from domain.workflow import decisions
from domain.workflow.document import Document
from domain.workflow.events import Commit, RejectionDismissed, RequestRetried
from domain.workflow.results import FinalResult
from projections.kinds.receipt import build_receipt_view

_SHOP_ACTOR = "the shop"
_SIGNED_EARLIER = Diagnostic(
    "SIGNED_EARLIER", "The shop was told that it is signed, so it was not sent again."
)
_RETRIED_EARLIER = Diagnostic(
    "RETRIED_EARLIER",
    "It was refused and retried before the cloud lost it, and may have been booked. "
    "Look for it at ATOL, then record the decision.",
)


def build_initial_events(document: Document, upload: Upload, now: datetime) -> Commit:
    """Return the events for an uploaded sale that the cloud has not stored."""
    if upload.rejection_reason:
        error_message = upload.rejection_reason.removeprefix("REFUSED_EARLIER: ")
        rejection = decisions.build_terminal_event(
            1, FinalResult("rejected", (Diagnostic("REFUSED_EARLIER", error_message),)), now
        )
        return [rejection, _build_dismissal(upload, now)] if upload.dismissed else [rejection]
    if upload.retried:
        return [decisions.build_terminal_event(1, FinalResult("in_doubt", (_RETRIED_EARLIER,)), now)]
    return decide_upload_events(document, upload, now)


def decide_upload_events(document: Document, upload: Upload, now: datetime) -> Commit:
    current, fiscal_doc = document.current, upload.fiscal_doc
    outcome = current.terminal_event and current.terminal_event.outcome
    if fiscal_doc and fiscal_doc.total != Decimal(read_receipt_metadata(current.content).total):
        raise MalformedRequestError(
            FieldError(("fiscal_doc", "total"), "It is not the sale's total.", "value_error")
        )
    if (fiscal_doc or upload.reported) and outcome != "accepted":
        metadata = build_confirmation_metadata("atol", fiscal_doc) if fiscal_doc else {}
        final_result = FinalResult("accepted", warnings=(_SIGNED_EARLIER,), metadata=metadata)
        return [decisions.build_terminal_event(current.number, final_result, now)]
    if not (upload.dismissed and current.terminal_event) or current.dismissed:
        return []
    if outcome == "failed":
        # No send arrived, so this equals a rejection. The first terminal event wins unless a retry clears it.
        rejection = decisions.build_terminal_event(
            current.number, FinalResult("rejected", current.terminal_event.errors), now
        )
        return [
            RequestRetried(at=now, by=_SHOP_ACTOR, reason="To dismiss it"),
            rejection,
            _build_dismissal(upload, now),
        ]
    return [_build_dismissal(upload, now)] if outcome == "rejected" else []


def build_upload_result(document: Document) -> UploadResult:
    view, terminal_event = build_receipt_view(document), document.current.terminal_event
    fiscal_doc, outcome = view.read_fiscal_doc(), terminal_event and terminal_event.outcome
    # A POS repeats a sale that is reported as unsigned, so "in_doubt" must never map to a rejection.
    is_rejected = outcome in ("rejected", "failed")
    is_signed_by_decision = outcome == "accepted" and not fiscal_doc
    is_dismissed = is_rejected and document.current.dismissed
    return UploadResult(
        "stored",
        view.error_message,
        fiscal_doc,
        is_rejected,
        signed_by_decision=is_signed_by_decision,
        dismissed=is_dismissed,
    )


def _build_dismissal(upload: Upload, now: datetime) -> RejectionDismissed:
    return RejectionDismissed(at=now, by=_SHOP_ACTOR, reason=upload.rejection_reason or "")

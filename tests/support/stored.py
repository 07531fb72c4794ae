"""Factories for the objects that the stores hold."""

from datetime import UTC, datetime
from hashlib import sha256

from msgspec.structs import replace

from domain.workflow.events import SubmissionPrepared
from handlers.ports import ChainEntry, IntakeRow, RowStatus
from projections.processing_state import ProcessingState
from projections.summary import PROJECTION_FORMAT, Listing, Summary

NOW = datetime(2027, 1, 2, 9, 30, 15, 123456, UTC)


def make_intake_row(id="a", **changes):
    return replace(IntakeRow("shop", id, "digest", RowStatus.UNPROCESSED, None, 0, b"[]"), **changes)


def make_commit(payload="xml"):
    return [SubmissionPrepared(at=NOW, payload=payload, account=None)]


def make_sign_callback(document, revision=1, payload="xml"):
    def sign_entry(counter, previous_hash):
        hash = sha256(f"{counter} {previous_hash} {document} {revision}".encode()).hexdigest()
        return ChainEntry(counter, document, revision, hash, payload, {"previous": previous_hash})

    return sign_entry


def make_summary(id="a", day="2027-01-02", **changes):
    position = f"{day}T12:00:00 1798882215.123456 {id}"
    default_summary = Summary(
        id, "shop", "SANDBOX", "invoice", 1, "CLEARED", id, position, (), {}, make_processing_state(), None
    )
    return replace(default_summary, **{"format": PROJECTION_FORMAT} | changes)


def make_processing_state(state="accepted", **changes):
    return replace(ProcessingState(state, NOW, NOW), **changes)


def make_listing(**changes):
    return replace(Listing("shop", "SANDBOX", "invoice", 50), **changes)

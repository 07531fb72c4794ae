"""Finds the accounts that a confirmation service refuses, while a document still waits for it."""

from contextlib import suppress

from msgspec import Struct

from domain.environment import Environment
from handlers.ports import Store
from projections.processing_state import OPEN_STATES
from projections.summary import Summary
from services.document_reader import DECODE_ERRORS, TruncatedStreamError, load_document
from services.poll_refusals import list_poll_refusals


class RefusedPoll(Struct, frozen=True):
    service_name: str
    message: str
    summary: Summary
    """One of the waiting documents."""


async def list_refused_polls(store: Store, tenant: str, environment: Environment) -> list[RefusedPoll]:
    refused_polls = []
    for refusal in await list_poll_refusals(store.records, tenant, environment):
        # A corrupt document must not fail the overview.
        with suppress(TruncatedStreamError, *DECODE_ERRORS):
            stored = await load_document(store, tenant, refusal.document_id)
            if stored and stored.summary.processing_state.state in OPEN_STATES:
                service_name = stored.kind.confirmation_service_name
                refused_polls.append(RefusedPoll(service_name, refusal.message, stored.summary))
    return refused_polls

"""Counts how often each recovery branch was taken, as observed in streams, ledgers and stores."""

from itertools import pairwise

from domain.workflow.events import (
    AttemptFailed,
    DeliveryStarted,
    DoubtResolved,
    InputReceived,
    JobSubmitted,
    JobTerminal,
    RequestCompleted,
    RequestRetried,
    RequestRevised,
)
from simulators.register import DriveDocumentType

BRANCHES = (
    "a write loses a race: add_row",
    "a write loses a race: append_commit",
    "a write loses a race: compare_and_swap",
    "a write loses a race: replace_row",
    "a write loses a race: update_document",
    "Azure: an append meets its own first try",
    "a link is found again, not taken twice",
    "a notification is delivered again after its step failed",
    "discovery takes over an expired lease",
    "a closed row is reopened",
    "a finished row is reset, and only closes again",
    "a deleted projection is rebuilt by a read",
    "a send with no recorded answer is repeated",
    "a stalled worker does not send",
    "the breaker holds a send back",
    "an overtaken send's answer is recorded",
    "an answer is recorded after completion",
    "attempts run out",
    "a failed document is retried",
    "a rejected document is revised",
    "a doubt is decided: booked",
    "a doubt is decided: not booked",
    "ZATCA: 208 is taken as cleared",
    "ZATCA: 409 is taken as reported",
    "ZATCA: reported while clearance is off",
    "ZATCA: parked in doubt as the window ends",
    "ATOL: a known external_id gives its job",
    "ATOL: registered afresh after a queue timeout",
    "ATOL: parked in doubt after a register's fault",
    "a signature reaches the cloud after its sale",
    "register: a sale in doubt is found signed",
    "register: an open receipt is cancelled",
    "register: an expired shift is closed",
    "register: a person finds a sale signed",
    "register: a person finds a sale unsigned",
    "register: parked as its drive left unacknowledged",
    "a till's correction becomes a revision",
    "a dead letter is uploaded again",
    "a shop learns of a decision in the cloud",
    "a shop uploads again what the cloud lacks",
    "a webhook is delivered again under its ID",
)


async def count_branches(harness):
    branch_counts = harness.scheduler.branch_counts
    for _, id in harness.storage.list_row_keys():
        commits = await harness.storage.fault_free_store.streams.load_commits(id)
        branch_counts.update(_iter_stream_branches([event for commit in commits for event in commit]))
    for shop in harness.shops:
        branch_counts.update(_iter_shop_branches(shop))
    for call in harness.authorities.atol.calls():
        is_repeated = call["call"] == "register" and call["status"] == 400 and call["uuid"]
        branch_counts["ATOL: a known external_id gives its job"] += bool(is_repeated)
    ids = [id for _, id, _ in harness.network.webhooks]
    branch_counts["a webhook is delivered again under its ID"] += len(ids) - len(set(ids))


def _iter_stream_branches(events):
    pending_delivery, is_completed, is_standard = (
        None,
        False,
        events[0].content.metadata.get("subtype") == "standard",
    )
    for previous_event, event in pairwise(events):
        if isinstance(event, AttemptFailed | JobSubmitted) and event.delivery:
            if is_completed:
                yield "an answer is recorded after completion"
            elif event.delivery != pending_delivery:
                yield "an overtaken send's answer is recorded"
            pending_delivery = None if event.delivery == pending_delivery else pending_delivery
        match event:
            case DeliveryStarted():
                if pending_delivery:
                    yield "a send with no recorded answer is repeated"
                pending_delivery = event.delivery
            case AttemptFailed(message=message) if message.startswith("Not sent"):
                yield (
                    "a stalled worker does not send"
                    if "lease" in message
                    else "the breaker holds a send back"
                )
            case JobTerminal():
                yield from _list_terminal_branches(event, is_standard)
            case RequestRetried():
                yield "a failed document is retried"
            case RequestRevised(by="the workflow"):
                yield "ATOL: registered afresh after a queue timeout"
            case RequestRevised(by=by) if by.startswith("the till"):
                yield "a till's correction becomes a revision"
            case RequestRevised() if isinstance(previous_event, RequestCompleted):
                yield "a rejected document is revised"
            case DoubtResolved(booked=booked):
                yield f"a doubt is decided: {'booked' if booked else 'not booked'}"
            case InputReceived(metadata={"fiscal_doc": _}) if event.at != events[0].at:
                yield "a signature reaches the cloud after its sale"
        if isinstance(event, RequestCompleted | RequestRetried | RequestRevised | DoubtResolved):
            is_completed = isinstance(event, RequestCompleted)


def _list_terminal_branches(terminal_event, is_standard):
    status = terminal_event.response.status if terminal_event.response else None
    code = terminal_event.errors[0].code if terminal_event.errors else ""
    conditions = {
        "attempts run out": terminal_event.outcome == "failed",
        "ZATCA: 208 is taken as cleared": status == 208,
        "ZATCA: 409 is taken as reported": status == 409,
        "ZATCA: reported while clearance is off": is_standard
        and "REPORTED" in terminal_event.metadata.values(),
        "ZATCA: parked in doubt as the window ends": code == "IN_DOUBT",
        "ATOL: parked in doubt after a register's fault": code.startswith("ATOL-driver"),
        "register: parked as its drive left unacknowledged": code == "DRIVE_REMOVED",
    }
    return [branch for branch, is_reached in conditions.items() if is_reached]


def _iter_shop_branches(shop):
    for register in shop.registers:
        yield from ["register: an open receipt is cancelled"] * register.machine.cancelled_receipt_count
        shift_closes = [
            document for document in register.documents if document.kind is DriveDocumentType.SHIFT_CLOSE
        ]
        yield from ["register: an expired shift is closed"] * len(shift_closes)
    for receipt in shop.list_receipts():
        events = shop.buffer.list_events(receipt)
        types = [event.type for event in events if event.type != "receipt_synced"]
        if ("receipt_in_doubt", "receipt_signed") in pairwise(types):
            yield "register: a sale in doubt is found signed"
        if "decided_signed" in types:
            yield "register: a person finds a sale signed"
        if "decided_unsigned" in types:
            yield "register: a person finds a sale unsigned"
        if "receipt_retried" in types:
            yield "a dead letter is uploaded again"
        if receipt.signer == "cloud" and not receipt.document:
            yield "a shop learns of a decision in the cloud"
        if receipt.signer == "cloud" and receipt.revision:
            yield "a shop uploads again what the cloud lacks"

"""Checks the invariants against the ledgers of the simulated authorities and registers."""

from collections import Counter
from datetime import timedelta

from msgspec.json import encode
from msgspec.structs import replace

from domain.workflow.document import Status, fold_commits
from domain.workflow.events import AttemptFailed, DeliveryStarted, JobTerminal
from domain.zatca.edge_invoice import get_received_invoices
from domain.zatca.signing import FIRST_PIH
from edge_agent.storage.receipt import UploadState
from fiscalflow.runtime.wiring import KINDS
from projections.kinds.invoice_view import build_invoice_view
from projections.summary import build_summary
from services.agent_checkpoint import is_behind_agents
from services.maintenance.restored_rejections import is_marked_rejection
from tests.simulation.clients import call_api
from tests.simulation.network import CONNECTION_REFUSED_MESSAGE
from tests.simulation.onboarded import TENANTS, get_onboarding_snapshot, get_unit_id

RESEND_WINDOW = timedelta(hours=23)


class InvariantViolation(Exception):
    def __init__(self, kind, detail):
        super().__init__(kind, str(detail))
        self.kind = kind

    def __str__(self):
        return ": ".join(self.args)


def check_invariant(condition, kind, detail):
    if not condition:
        raise InvariantViolation(kind, detail)


async def find_unfinished_work(harness, tenants):
    """Describe the first item that is neither finished nor awaiting an operator, or return None."""
    awaiting_operator_ids = set()
    for shop in harness.shops:
        is_blocked = bool(shop.list_awaiting_operator())
        for receipt in shop.list_receipts() if shop.tenant in tenants else ():
            if receipt.upload == UploadState.DEAD_LETTER and receipt.last_error:
                awaiting_operator_ids.add(receipt.id)
                continue
            if is_blocked and receipt.awaits_signature:
                awaiting_operator_ids.add(receipt.id)
            elif receipt.awaits_signature and not (receipt.signer == "cloud" and receipt.reason):
                return f"{shop.device} has not signed {receipt}"
            if receipt.upload != UploadState.SYNCED:
                return f"{shop.device} has not uploaded {receipt}"
    for tenant, id in harness.storage.list_row_keys():
        if tenant not in tenants:
            continue
        row, document = (
            await harness.storage.fault_free_store.intake.get_row(tenant, id),
            await harness.load_document(id),
        )
        if not document or row.command:
            return f"the command on {row} is not in its stream"
        current = document.current
        is_exhausted = current.failure and not current.failure.next_attempt_at
        awaits_operator = is_exhausted or current.content.number in awaiting_operator_ids
        if not (awaits_operator if row.is_open else current.completed):
            return f"{id} is {document.status} after {document.last_event}, and its row is {row}"
    return None


def is_final(document):
    return document.status is Status.CLEARED or document.current.dismissed


async def check_safety(harness):
    for workload_item in harness.workload:
        bookings = harness.list_bookings(workload_item)
        check_invariant(len(bookings) <= 1, "doubled", f"{workload_item} was booked as {bookings}")
    stored_ids = {id for _, id in harness.storage.list_row_keys()}
    for workload_item in harness.workload:
        for acknowledgement in workload_item.acknowledgements:
            is_stored = (
                workload_item.shop.find_acknowledged(acknowledgement)
                if workload_item.shop
                else acknowledgement["id"] in stored_ids
            )
            check_invariant(is_stored, "lost", f"{workload_item} was acknowledged as {acknowledgement}")
    documents = await harness.load_documents()
    for tenant in TENANTS if not harness.store_loss.has_lost_streams else ():
        await _check_chain(
            harness, tenant, [document for document in documents if document.origin.tenant == tenant]
        )
    _check_booked_links(harness)
    store_loss = harness.store_loss
    if not store_loss.loss_count or (harness.storage.is_single_worker and not store_loss.is_host_behind):
        is_behind = await is_behind_agents(harness.storage.fault_free_store.records)
        check_invariant(not is_behind, "needless doubt", "an agent's cursor marks a current store as behind")
    check_invariant(not harness.leaks, "leaked", harness.leaks)
    check_invariant(
        not harness.unexpected_errors, "unexpected error", "\n".join(harness.unexpected_errors[:1])
    )


async def check_quiescent_state(harness):
    """Check the invariants that hold after the faults have stopped, without any operator action."""
    await check_safety(harness)
    for tenant, id in harness.storage.list_row_keys():
        commits = await harness.storage.fault_free_store.streams.load_commits(id)
        document, row = (
            fold_commits(id, commits),
            await harness.storage.fault_free_store.intake.get_row(tenant, id),
        )
        summary = build_summary(KINDS, document, len(commits))
        is_cleared = document.status is Status.CLEARED
        check_invariant(
            row.is_open or (row.status == "Pass") == is_cleared, "wrong row", f"{row} for {summary}"
        )
        if document.status in (Status.FAILED, Status.REJECTED):
            check_invariant(summary.view["error_message"], "missing error message", summary)
        await _check_projection(harness, document, summary)
        if document.origin.kind != "webhook":
            _check_result(harness, document)
            _check_doubts(harness, document, [event for commit in commits for event in commit])
    for shop in harness.shops:
        check_invariant(
            len(shop.registers) > 1 or shop.has_lost_buffer or not shop.list_awaiting_operator(),
            "needless doubt",
            shop.list_awaiting_operator(),
        )
        for receipt in shop.list_receipts():
            rejections = [
                event.detail for event in shop.buffer.list_events(receipt) if event.type == "receipt_refused"
            ]
            false_rejections = [rejection for rejection in rejections if "ATOL-driver" in rejection]
            check_invariant(
                not false_rejections, "wrong verdict", f"{receipt.id} may be signed, and was shown as refused"
            )


async def check_final_state(harness):
    await check_quiescent_state(harness)
    all_documents = await harness.load_documents()
    for document in all_documents:
        check_invariant(is_final(document), "stuck", f"{document.id} after {document.last_event}")
    documents = [document for document in all_documents if document.origin.kind != "webhook"]
    for workload_item in harness.workload:
        own_documents = [
            document for document in documents if harness.find_workload_item(document) is workload_item
        ]
        check_invariant(
            len(own_documents) <= 1, "doubled", f"{workload_item} became {len(own_documents)} documents"
        )
        check_invariant(
            own_documents or not (workload_item.acknowledgements or harness.list_bookings(workload_item)),
            "lost",
            f"the cloud lacks {workload_item}",
        )
        for acknowledgement in workload_item.acknowledgements:
            _check_acknowledgement(harness, workload_item, own_documents[0], acknowledgement)
    for shop in harness.shops:
        check_invariant(not shop.has_unfinished_work(), "stuck", shop.list_receipts())
        for receipt in shop.list_receipts() if shop is not harness.edge_unit else ():
            check_invariant(
                receipt.id in {document.current.content.number for document in documents}, "lost", receipt
            )
    if harness.edge_unit:
        _check_edge_unit(harness.edge_unit, documents)
    await _check_listings(harness, documents)
    if not harness.store_loss.has_lost_streams:
        _check_webhooks(harness, documents)


def _check_booked_links(harness):
    """Check that no chain has forked at ZATCA, whichever store was lost."""
    counts = Counter(booking["pih"] for booking in harness.authorities.zatca.ledger())
    del counts[FIRST_PIH]
    check_invariant(max(counts.values(), default=1) == 1, "broken chain", f"a PIH was booked twice: {counts}")


async def _check_chain(harness, tenant, documents):
    entries = await harness.storage.fault_free_store.chains.list_entries(get_unit_id(tenant), 0, 10_000)
    owners = Counter((entry.document, entry.revision) for entry in entries)
    check_invariant(
        len(owners) == len(entries), "broken chain", f"a revision has two chain entries: {owners}"
    )
    previous_hash = FIRST_PIH
    for counter, entry in enumerate(entries, 1):
        is_linked = entry.counter == counter and f">{previous_hash}<" in entry.payload
        check_invariant(is_linked, "broken chain", f"entry {counter} of {tenant} has a wrong counter or PIH")
        previous_hash = entry.hash
    payloads = {(entry.document, entry.revision): entry.payload for entry in entries}
    for document in documents:
        for revision in document.revisions:
            payload = payloads.pop((document.id, revision.number), None)
            if revision.pin and revision.submission:
                check_invariant(
                    payload == revision.submission.payload, "broken chain", f"{document.id} has no entry"
                )
            elif payload and (revision.terminal_event or revision is not document.current):
                raise InvariantViolation(
                    "broken chain", f"{document.id} abandoned the entry of revision {revision.number}"
                )
    check_invariant(not payloads, "broken chain", f"entries without a revision: {list(payloads)}")


def _check_edge_unit(edge_unit, documents):
    xml = {
        received.invoice.hash: received.invoice.xml
        for document in documents
        for received in get_received_invoices(document).values()
    }
    hash_by_icv = {0: FIRST_PIH} | dict(edge_unit.list_chain_entries())
    for icv, hash in edge_unit.list_chain_entries():
        check_invariant(hash in xml, "lost", f"the cloud lacks the edge unit's entry {icv}")
        # An entry that was lost before its upload leaves a gap.
        is_linked = (
            f">{hash_by_icv[icv - 1]}<" in xml[hash] if icv - 1 in hash_by_icv else edge_unit.has_lost_buffer
        )
        check_invariant(is_linked, "broken chain", f"the edge unit's entry {icv}")
    check_invariant(
        not edge_unit.chain.is_forked(get_onboarding_snapshot().edge_identity.id),
        "broken chain",
        "the edge unit's chain is marked as forked",
    )


async def _check_projection(harness, document, summary):
    async def is_projection_correct():
        stored = await harness.storage.fault_free_store.projections.get_summary(summary)
        # A commit that does not change the projection need not write it.
        return stored and encode(replace(stored, version=summary.version)) == encode(summary)

    if document.id in harness.operator.deleted_projection_ids and not await is_projection_correct():
        await harness.operator.read_document(document)
        harness.scheduler.branch_counts["a deleted projection is rebuilt by a read"] += 1
    check_invariant(
        await is_projection_correct(), "wrong projection", f"the stored projection differs from {summary}"
    )


def _check_result(harness, document):
    workload_item, current = harness.find_workload_item(document), document.current
    bookings = harness.list_bookings(workload_item)
    if document.status is not Status.CLEARED:
        may_be_booked = document.in_doubt or not current.terminal_event or workload_item.is_register_sale
        check_invariant(
            may_be_booked or not bookings or is_marked_rejection(document),
            "wrong verdict",
            f"{workload_item} is booked, but {current.terminal_event}",
        )
        return
    check_invariant(bookings, "lost", f"{workload_item} is CLEARED, and no ledger has it")
    if workload_item.kind == "invoice":
        if harness.store_loss.has_lost_streams and document.decisions:
            return  # The booked bytes were lost with the store.
        is_match = bookings[0]["hash"] == current.submission.metadata["hash"]
        check_invariant(is_match, "wrong verdict", f"{workload_item} was booked with other bytes")
    elif fiscal_doc := document.inputs.get("fiscal_doc") or current.terminal_event.metadata.get("fiscal_doc"):
        _check_signature(workload_item, bookings[0], fiscal_doc)


def _check_signature(workload_item, booking, fiscal_doc):
    expected = (
        (booking.number, str(booking.sign))
        if workload_item.is_register_sale
        else (booking["fiscal_doc_number"], booking["fiscal_sign"])
    )
    is_match = (fiscal_doc["fiscal_doc_number"], fiscal_doc["fiscal_sign"]) == expected
    check_invariant(
        is_match, "wrong verdict", f"{workload_item} shows {fiscal_doc}, and the ledger {booking}"
    )


def _check_doubts(harness, document, events):
    """Check that each "in_doubt" outcome in `events` had a result that could not be determined."""
    workload_item, unconfirmed_deliveries = harness.find_workload_item(document), {}
    for event in events:
        if isinstance(event, DeliveryStarted):
            unconfirmed_deliveries[event.delivery] = event.at
        elif isinstance(event, AttemptFailed) and _is_known_undelivered(event):
            unconfirmed_deliveries.pop(event.delivery, None)
        elif isinstance(event, JobTerminal) and event.outcome == "in_doubt":
            if workload_item.is_register_sale:
                is_undecidable = len(workload_item.shop.registers) > 1
            elif workload_item.kind == "invoice":
                is_undecidable = any(
                    event.at - started_at >= RESEND_WINDOW for started_at in unconfirmed_deliveries.values()
                )
            else:
                is_undecidable = f"{document.id}-{event.revision}" in harness.network.undecidable_external_ids
            is_undecidable |= harness.store_loss.has_lost_streams or harness.has_wide_skew
            check_invariant(is_undecidable, "needless doubt", f"{workload_item}: {event}")


def _is_known_undelivered(failure):
    response = failure.response
    # A proxy's HTML page is stored as text, and does not prove that the request was not delivered.
    is_refused = response and response.status in (401, 413, 429) and isinstance(response.body, dict)
    return (
        is_refused
        or CONNECTION_REFUSED_MESSAGE in failure.message
        or "too little of the lease" in failure.message
    )


def _resolve_receipt_id(workload_item, acknowledgement):
    """Return the acknowledged ID or, if a new buffer gave a provisional one, the ID that replaced it."""
    shop = workload_item.shop
    return (
        shop.find_acknowledged(acknowledgement).id
        if shop and shop.has_lost_buffer
        else acknowledgement["receipt_id"]
    )


def _is_second_signature(workload_item, document, hash):
    """Return whether `hash` is stored and flagged as the signature of a resend after a buffer loss.

    The lost buffer's last upload can arrive after the restored edge unit has downloaded its chain.
    """
    if not (workload_item.shop and workload_item.shop.has_lost_buffer):
        return False
    is_stored = any(received.invoice.hash == hash for received in get_received_invoices(document).values())
    return is_stored and any(
        warning.code == "SEALED_TWICE" and hash in warning.message
        for warning in build_invoice_view(document).warnings
    )


def _check_acknowledgement(harness, workload_item, document, acknowledgement):
    (booking,) = harness.list_bookings(workload_item) or [{}]
    is_match = (
        acknowledgement["id"] == document.id
        if "id" in acknowledgement
        else _resolve_receipt_id(workload_item, acknowledgement) == document.current.content.number
    )
    check_invariant(is_match, "leaked", f"{workload_item} was answered with {acknowledgement}")
    if harness.store_loss.has_lost_streams and document.decisions and not document.current.submission:
        return  # It was recorded as booked, without the bytes.
    if workload_item.kind == "invoice" and acknowledgement["hash"]:
        is_stored = any(
            revision.submission and revision.submission.metadata["hash"] == acknowledgement["hash"]
            for revision in document.revisions
        ) or _is_second_signature(workload_item, document, acknowledgement["hash"])
        booked = acknowledgement["status"] != "CLEARED" or acknowledgement["hash"] == booking.get("hash")
        check_invariant(
            is_stored and booked,
            "lost",
            f"{workload_item} was answered with a hash that is not stored: {acknowledgement}",
        )
    elif acknowledgement.get("fiscal_doc"):
        _check_signature(workload_item, booking, acknowledgement["fiscal_doc"])


async def _check_listings(harness, documents):
    for tenant, kind in sorted({(item.origin.tenant, item.origin.kind) for item in documents}):
        _, page = await call_api(harness, harness.cloud, tenant, "GET", f"/api/v1/{kind}s?limit=200")
        listed_ids = sorted(item["id"] for item in page[f"{kind}s"])
        expected_ids = [
            item.id for item in documents if (item.origin.tenant, item.origin.kind) == (tenant, kind)
        ]
        check_invariant(
            listed_ids == sorted(expected_ids),
            "leaked",
            f"{tenant} is shown {listed_ids}, and has {expected_ids}",
        )


def _check_webhooks(harness, documents):
    tenants, bodies = {document.id: document.origin.tenant for document in documents}, {}
    unnotified_ids = [
        document.id
        for document in documents
        if document.origin.tenant in harness.subscribed_tenants and not document.current.dismissed
    ]
    for tenant, id, body in harness.network.webhooks:
        check_invariant(tenants[body["data"]["id"]] == tenant, "leaked", f"{tenant}'s endpoint got {body}")
        check_invariant(bodies.setdefault(id, body) == body, "wrong webhook", f"{id} had two bodies")
        if body["type"].endswith(".cleared"):
            unnotified_ids = [other for other in unnotified_ids if other != body["data"]["id"]]
    check_invariant(not unnotified_ids, "lost", f"no cleared webhook was delivered for {unnotified_ids}")

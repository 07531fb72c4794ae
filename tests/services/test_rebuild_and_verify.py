"""Tests of rebuilding projections and of detecting corruption in the store."""

import asyncio
from datetime import timedelta

import pytest
from msgspec.structs import replace

from domain.errors import ServiceUnavailableError
from domain.workflow.events import ChainPinned, SubmissionPrepared
from services import scan
from services.document_reader import load_document
from services.documents import build_intake_row
from services.maintenance.rebuild import RebuildState, rebuild_all_projections, rebuild_projection
from services.maintenance.verify import verify_store
from services.references.backfill import backfill_claims
from tests.services.scenario import post_invoice, run_all_queries, run_day_scenario, sqlite_only
from tests.support.harness import TENANT, match_commit_with
from tests.support.samples import make_simplified_invoice, make_standard_invoice
from tests.support.stored import make_summary


@pytest.fixture(autouse=True)
def _shorten_recheck_delays(request, monkeypatch):
    if "running" not in request.node.name:
        monkeypatch.setattr("services.maintenance.verify.RECHECK_DELAYS_SECONDS", (0,))


async def get_verification_errors(harness, **clock_offset):
    result = await verify_store(harness.store, harness.clock() + timedelta(**clock_offset))
    return [f"{error.subject}: {error.message}" for error in result.errors]


async def post_three_invoices(harness):
    return [await post_invoice(harness, make_simplified_invoice(f"INV-{number}")) for number in range(3)]


async def delete_projections(store):
    while page := await store.projections.scan_projections("", 100):
        for stored in page:
            await store.projections.delete_by_key(stored.key)


async def test_deleting_all_projections_and_rebuilding_gives_the_same_query_results(harness):
    ids = await run_day_scenario(harness)
    before, call_count, published_count = (
        await run_all_queries(harness),
        len(harness.zatca.calls()),
        len(harness.fake_publisher.published),
    )
    row = await harness.get_intake_row(ids["plain"])
    result = await verify_store(harness.store, harness.clock())
    assert (result.errors, result.documents, result.signatures, result.chain_entry_count) == ([], 9, 7, 7)

    await delete_projections(harness.store)
    assert len(await get_verification_errors(harness)) == 7
    assert (await rebuild_all_projections(harness.store)).written == 9
    assert await run_all_queries(harness) == before
    assert await get_verification_errors(harness) == []
    assert (
        len(harness.zatca.calls()),
        len(harness.fake_publisher.published),
        await harness.get_intake_row(row.id),
    ) == (
        call_count,
        published_count,
        row,
    )


async def test_wrong_misplaced_and_orphaned_projections_are_reported_and_removed(harness):
    ids = await post_three_invoices(harness)
    correct_summaries = [(await load_document(harness.store, TENANT, id)).summary for id in ids]
    await harness.store.projections.put_summary(
        replace(correct_summaries[0], view=correct_summaries[0].view | {"total_amount": "1.00"})
    )
    await harness.store.projections.put_summary(replace(correct_summaries[1], version=99))
    await harness.store.projections.put_summary(
        replace(correct_summaries[2], position="2020" + correct_summaries[2].position[4:])
    )
    await harness.store.projections.put_summary(make_summary("ghost"))

    assert sorted(await get_verification_errors(harness)) == sorted(
        [
            f"document {ids[0]}: Its projection differs from its stream in: view.",
            f"document {ids[1]}: Its projection claims version 99, "
            f"but its stream has {correct_summaries[1].version}.",
            f"document {ids[2]}: Its projection differs from its stream in: position.",
            "document ghost: A projection is stored for it, but there is no such document.",
        ]
    )
    await rebuild_projection(harness.store, TENANT, ids[1], RebuildState())
    assert (await rebuild_all_projections(harness.store)).removed == 3
    assert await get_verification_errors(harness) == []
    assert (await harness.list_invoices())["invoices"] == [
        correct_summary.view for correct_summary in reversed(correct_summaries)
    ]


@sqlite_only
async def test_a_rebuild_resumes_where_it_stopped(harness, monkeypatch):
    monkeypatch.setattr(scan, "PAGE_SIZE", 1)
    monkeypatch.setattr("services.maintenance.rebuild.PAGES_PER_CHECKPOINT", 1)
    ids, progress_calls = await post_three_invoices(harness), []
    await delete_projections(harness.store)
    harness.store.projections.inject_fault("put_summary", lambda summary, *_: summary.id == ids[2])
    with pytest.raises(ServiceUnavailableError):
        await rebuild_all_projections(harness.store)

    state = await rebuild_all_projections(
        harness.store, resume=True, progress=lambda *step: progress_calls.append(step)
    )
    assert (progress_calls, state.documents, await get_verification_errors(harness)) == (
        [("Intake rows", 1), *[("Streams", 1)] * 3],
        3,
        [],
    )


@sqlite_only
async def test_a_rebuild_restarts_the_backfill_of_notes(harness):
    assert await backfill_claims(harness.store, TENANT, "SANDBOX")
    await rebuild_all_projections(harness.store)
    assert not await backfill_claims(harness.store, TENANT, "SANDBOX", max_pages=0)


def format_sql_replacement(column, old, new):
    return f"{column} = replace_text({column}, '{old}', '{new}')"


def format_commit_forgery(old, new):
    """Return a statement that changes a commit and its checksum."""
    assignment = format_sql_replacement("events", old, new)
    events = assignment.partition(" = ")[2]
    return f"UPDATE commits SET {assignment}, checksum = crc32({events}) WHERE document = ?"


CORRUPTION_CASES = [
    (
        format_commit_forgery(">700.00<", ">700.01<"),
        "hash does not match",
    ),
    (
        f"UPDATE commits SET {format_sql_replacement('events', 'REPORTED', 'REPORTEd')} WHERE document = ?",
        "is changed or missing",
    ),
    (
        format_commit_forgery("[{", "[["),
        "cannot be read",
    ),
    ("DELETE FROM commits WHERE document = ? AND version = 2", "Commit 2 of its stream"),
    ("DELETE FROM commits WHERE document = ? AND version > 1", "its intake row has version"),
    ("DELETE FROM commits WHERE document = ?", "its stream is missing"),
    ("DELETE FROM links WHERE document = ?", "Chain entry 2 is missing"),
    (
        f"UPDATE links SET {format_sql_replacement('link', '>700.00<', '>700.01<')} WHERE document = ?",
        "Chain entry 2: It differs",
    ),
    (
        f"UPDATE links SET {format_sql_replacement('link', 'payload', 'paylode')} WHERE document = ?",
        "Chain entry 2 is missing or cannot",
    ),
    ("DELETE FROM intake WHERE Id = ?", "no intake row"),
    ("UPDATE intake SET Status = 'Fail' WHERE Id = ?", "Its intake row is Fail"),
    ("UPDATE intake SET Digest = 'x' WHERE Id = ?", "a different digest"),
    ("UPDATE projections SET status = 'FAILED' WHERE id = ?", "projection is damaged"),
    ("UPDATE projections SET summary = x'ff' WHERE id = ?", "projection is damaged"),
]


@sqlite_only
async def test_each_kind_of_corruption_is_reported_for_its_document_only(harness, execute_sql):
    first_id, corrupt_id, last_id = await post_three_invoices(harness)
    for table in ("commits", "links", "intake", "projections"):
        execute_sql(f"CREATE TABLE kept_{table} AS SELECT * FROM {table}")
    for statement, expected in CORRUPTION_CASES:
        execute_sql(statement, corrupt_id)
        errors = await get_verification_errors(harness)
        assert any(expected in error and corrupt_id in error for error in errors), (statement, errors)
        assert first_id not in str(errors)
        assert last_id not in str(errors)
        table = next(word for word in statement.split() if word.islower())
        execute_sql(f"DELETE FROM {table}")
        execute_sql(f"INSERT INTO {table} SELECT * FROM kept_{table}")
    assert await get_verification_errors(harness) == []

    execute_sql("DELETE FROM links WHERE counter = 3")
    assert "Chain entry 3 is missing" in str(await get_verification_errors(harness))


@sqlite_only
async def test_rebuild_repairs_the_counts_and_skips_a_corrupt_stream(harness, execute_sql):
    ids = await post_three_invoices(harness)
    execute_sql("UPDATE tallies SET documents = 70")
    execute_sql("DELETE FROM hours")
    assert "running totals differ" in str(await get_verification_errors(harness))
    assert (
        (await rebuild_all_projections(harness.store)).written,
        await get_verification_errors(harness),
    ) == (0, [])

    execute_sql("DELETE FROM projections")
    execute_sql("UPDATE commits SET events = x'00' WHERE document = ?", ids[0])
    state = await rebuild_all_projections(harness.store)
    assert (state.written, state.unreadable) == (2, ids[:1])


@sqlite_only
async def test_edge_unit_chain_is_verified_from_the_streams_alone(harness, execute_sql):
    streams = [await load_document(harness.store, TENANT, id) for id in await post_three_invoices(harness)]
    for table in ("commits", "links", "intake", "projections"):
        execute_sql(f"DELETE FROM {table}")

    async def store_as_edge_upload(stored_document):
        await harness.store.intake.add_row(
            build_intake_row(stored_document.id, stored_document.document.origin)
        )
        events = [
            event
            for commit in stored_document.commits
            for event in commit
            if not isinstance(event, ChainPinned)
        ]
        await harness.store.streams.append_commit(stored_document.id, 1, events)

    await store_as_edge_upload(streams[0])
    await store_as_edge_upload(streams[2])
    result = await verify_store(harness.store, harness.clock())
    assert (result.errors, [note.message for note in result.notes]) == (
        [],
        ["The edge unit has not sent ICV 2."],
    )
    assert "The edge unit has not sent ICV 2." in str(await get_verification_errors(harness, hours=25))
    await store_as_edge_upload(streams[1])
    assert await get_verification_errors(harness, hours=25) == []

    # An edge unit that was restored from a backup reuses its counters.
    reissued = [
        await load_document(
            harness.store, TENANT, await post_invoice(harness, make_simplified_invoice(f"AGAIN-{index}"))
        )
        for index in range(2)
    ]
    for table, column in (
        ("commits", "document"),
        ("links", "document"),
        ("intake", "Id"),
        ("projections", "id"),
    ):
        execute_sql(f"DELETE FROM {table} WHERE {column} IN (?, ?)", reissued[0].id, reissued[1].id)
    await store_as_edge_upload(reissued[1])
    assert "ICV 2 is also taken by" in str(await get_verification_errors(harness))


async def test_running_or_interrupted_work_causes_no_verification_error(harness):
    harness.store.streams.inject_fault("append_commit", match_commit_with(SubmissionPrepared))
    assert (await harness.post_invoice(make_standard_invoice("LINKED"))).status == 503
    await harness.enqueue_invoice(make_standard_invoice("ROW"))
    assert await get_verification_errors(harness) == []

    for kind in ("down", "lose_answer", "reject"):
        harness.zatca.inject(kind, **({"code": "BR-KSA-37"} if kind == "reject" else {}))

    async def run_workload():
        for number in range(4):
            await harness.post_invoice(make_standard_invoice(f"INV-{number}"))
            await harness.run_due_work(seconds=91)

    workload_task = asyncio.create_task(run_workload())
    while not workload_task.done():
        await rebuild_all_projections(harness.store)
        assert await get_verification_errors(harness) == []
    await workload_task
    assert await get_verification_errors(harness) == []

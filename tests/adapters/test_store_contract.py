"""The storage protocols' contract, run against every store implementation."""

import asyncio
from datetime import date, timedelta, timezone

import pytest
from msgspec.structs import replace

from domain.errors import ConcurrencyError, ServiceUnavailableError
from domain.workflow.events import JobTerminal
from handlers.ports import RowStatus
from projections.summary import KeyRange, Scope
from services.records import retry_record_update, update_record
from tests.support.stored import (
    NOW,
    make_commit,
    make_intake_row,
    make_listing,
    make_processing_state,
    make_sign_callback,
    make_summary,
)
from tests.support.stored_values import make_random_text

LARGE_TEXT = '"ق\\' * 600_000 + make_random_text(600_000)


async def gather_result_types(calls):
    return sorted(type(outcome).__name__ for outcome in await asyncio.gather(*calls, return_exceptions=True))


def build_closed_row(open_row, status=RowStatus.PASS):
    return replace(open_row, status=status, lease_until=None, version=3, command=None)


class TestIntakeStore:
    @pytest.mark.parametrize(
        "command", [None, "فاتورة".encode(), LARGE_TEXT.encode()], ids=["none", "small", "large"]
    )
    async def test_a_row_round_trips(self, store, command):
        in_riyadh = NOW.astimezone(timezone(timedelta(hours=3)))
        added = await store.intake.add_row(make_intake_row(command=command, lease_until=in_riyadh))
        assert replace(added, etag="") == make_intake_row(command=command, lease_until=NOW)
        assert await store.intake.get_row("shop", "a") == added
        assert await store.intake.list_due("shop", NOW, 10) == [added]

    async def test_a_row_is_visible_only_to_its_tenant(self, store):
        await store.intake.add_row(make_intake_row())
        assert await store.intake.get_row("other", "a") is None
        assert await store.intake.get_row("shop", "b") is None
        assert await store.intake.list_due("other", NOW, 10) == []

    async def test_an_id_cannot_be_added_twice_and_keeps_its_digest(self, store):
        added = await store.intake.add_row(make_intake_row())
        with pytest.raises(ConcurrencyError):
            await store.intake.add_row(make_intake_row(digest="other"))
        closed_row = await store.intake.replace_row(added, build_closed_row(added))
        with pytest.raises(ConcurrencyError):
            await store.intake.add_row(make_intake_row(digest="other"))
        assert await store.intake.get_row("shop", "a") == closed_row
        assert (closed_row.digest, closed_row.status, closed_row.command) == ("digest", "Pass", None)
        assert await store.intake.list_due("shop", NOW, 10) == []

    async def test_each_update_invalidates_every_earlier_etag(self, store):
        copies = [await store.intake.add_row(make_intake_row())]
        for change in (
            {"status": RowStatus.IN_PROGRESS, "lease_until": NOW},
            {"status": RowStatus.UNPROCESSED, "lease_until": None, "command": None, "version": 2},
            {"status": RowStatus.FAIL},
            {"status": RowStatus.PASS},
            {"status": RowStatus.IN_PROGRESS, "command": b"[]"},
            {"status": RowStatus.PASS, "command": None},
        ):
            latest = await store.intake.replace_row(copies[-1], replace(copies[-1], **change))
            for copy in copies:
                for status in (RowStatus.UNPROCESSED, RowStatus.FAIL):
                    with pytest.raises(ConcurrencyError):
                        await store.intake.replace_row(copy, replace(copy, status=status))
            assert await store.intake.get_row("shop", "a") == latest
            assert await store.intake.list_due("shop", NOW, 10) == ([latest] if latest.is_open else [])
            copies.append(latest)

    async def test_a_race_for_a_row_has_one_winner(self, store):
        expected_types = ["ConcurrencyError"] * 4 + ["IntakeRow"]
        assert (
            await gather_result_types(store.intake.add_row(make_intake_row()) for _ in range(5))
            == expected_types
        )
        for status in (RowStatus.IN_PROGRESS, RowStatus.PASS, RowStatus.UNPROCESSED):
            old = await store.intake.get_row("shop", "a")
            new = replace(old, status=status)
            assert (
                await gather_result_types(store.intake.replace_row(old, new) for _ in range(5))
                == expected_types
            )
            assert (await store.intake.get_row("shop", "a")).status is status

    async def test_a_row_is_due_once_its_lease_is_empty_or_over(self, store):
        tick = timedelta(microseconds=1)
        for id, lease in {"empty": None, "over": NOW - tick, "now": NOW, "ahead": NOW + tick}.items():
            await store.intake.add_row(make_intake_row(id, lease_until=lease))
        assert {due.id for due in await store.intake.list_due("shop", NOW, 10)} == {"empty", "over", "now"}

    async def test_successive_batches_return_every_due_row(self, store):
        for number in range(11):
            await store.intake.add_row(make_intake_row(f"d{number}"))
        batch_sizes = []
        while due := await store.intake.list_due("shop", NOW, 4):
            batch_sizes.append(len(due))
            for due_row in due:
                await store.intake.replace_row(
                    due_row, replace(due_row, lease_until=NOW + timedelta(hours=1))
                )
        assert batch_sizes == [4, 4, 3]

    async def test_every_tenant_with_an_open_row_is_listed(self, store):
        assert await store.intake.list_tenants() == []
        await store.intake.add_row(make_intake_row("a", tenant="shop"))
        await store.intake.add_row(make_intake_row("b", tenant="shop-2"))
        assert sorted(await store.intake.list_tenants()) == ["shop", "shop-2"]

    async def test_a_scan_returns_each_row_once_whether_open_or_closed(self, store):
        keys = [("shop", "a"), ("shop", "ab"), ("shop", "c"), ("shop-2", "b"), ("shop-2", "d")]
        for tenant, id in keys:
            added = await store.intake.add_row(make_intake_row(id, tenant=tenant))
        await store.intake.replace_row(added, build_closed_row(added))
        scanned = []
        while page := await store.intake.scan_keys(scanned[-1] if scanned else ("", ""), 2):
            scanned += page
        assert sorted(scanned) == keys


class TestEventStore:
    async def test_streams_are_listed_in_order_and_a_gap_is_reported_as_corruption(self, store):
        for id, version in (("c", 1), ("a", 1), ("a", 2), ("b", 1), ("b", 3)):
            await store.streams.append_commit(id, version, make_commit(LARGE_TEXT if id == "c" else "فاتورة"))
        scanned = []
        while page := await store.streams.list_ids(scanned[-1] if scanned else "", 2):
            scanned += page
        assert scanned == ["a", "b", "c"]
        assert [await store.streams.find_corrupt_versions(id) for id in "abcd"] == [[], [2], [], []]

    async def test_commits_are_loaded_in_order(self, store):
        commits = [make_commit(f"commit {number}") for number in range(1, 13)]
        for version, events in enumerate(commits, 1):
            await store.streams.append_commit("a", version, events)
        assert await store.streams.load_commits("a") == commits
        assert await store.streams.load_commits("b") == []

    async def test_a_version_has_one_writer_even_if_all_write_the_same(self, store):
        appends = (store.streams.append_commit("a", 1, make_commit()) for _ in range(5))
        assert await gather_result_types(appends) == ["ConcurrencyError"] * 4 + ["NoneType"]
        with pytest.raises(ConcurrencyError):
            await store.streams.append_commit("a", 1, make_commit("other"))
        assert await store.streams.load_commits("a") == [make_commit()]

    async def test_large_bodies_and_numbers_are_kept_exactly(self, store):
        metadata = {"sign": 2**63 - 1, "whole": 1.0}
        events = [
            *make_commit(LARGE_TEXT),
            JobTerminal(at=NOW, revision=1, outcome="accepted", metadata=metadata),
        ]
        await store.streams.append_commit("a", 1, events)
        await store.streams.append_commit("a", 2, events[1:])
        loaded = await store.streams.load_commits("a")
        assert loaded == [events, events[1:]]
        assert repr(loaded[1][0].metadata) == repr(metadata)


class TestChainStore:
    async def append_entry(self, store, document, revision=1, floor=None, chain="unit", payload="xml"):
        floor = await store.chains.get_floor(chain) if floor is None else floor
        return await store.chains.get_or_append(
            chain, floor, document, revision, make_sign_callback(document, revision, payload)
        )

    async def test_each_entry_receives_the_previous_hash(self, store):
        assert await store.chains.get_floor("unit") == 0
        first, second = (
            await self.append_entry(store, "a"),
            await self.append_entry(store, "a", 2, payload=LARGE_TEXT),
        )
        assert (first.counter, first.metadata["previous"]) == (1, None)
        assert (second.counter, second.metadata["previous"]) == (2, first.hash)
        assert await store.chains.get_floor("unit") == 2
        assert await store.chains.list_entries("unit", 0, 10) == [first, second]
        assert await store.chains.list_entries("unit", 0, 1) == [first]
        assert await store.chains.list_entries("unit", 1, 10) == [second]
        assert (await self.append_entry(store, "b", chain="another")).counter == 1

    async def test_a_repeated_append_returns_the_existing_entry(self, store):
        first = await self.append_entry(store, "a")
        await self.append_entry(store, "b")
        assert await self.append_entry(store, "a", floor=0, payload="made afresh") == first
        assert len(await store.chains.list_entries("unit", 0, 10)) == 2

    async def test_concurrent_appends_leave_no_gap_and_no_duplicate(self, store):
        appended_entries = await asyncio.gather(
            *(self.append_entry(store, f"d{n % 10}", floor=0) for n in range(30))
        )
        entries = await store.chains.list_entries("unit", 0, 100)
        assert [entry.counter for entry in entries] == list(range(1, 11))
        assert [entry.metadata["previous"] for entry in entries] == [None] + [
            entry.hash for entry in entries[:-1]
        ]
        assert sorted(appended_entries, key=lambda entry: entry.counter) == [
            entry for entry in entries for _ in range(3)
        ]

    async def test_a_failed_sign_callback_consumes_no_counter(self, store):
        with pytest.raises(ZeroDivisionError):
            await store.chains.get_or_append("unit", 0, "a", 1, lambda counter, previous: 1 / 0)
        assert (await self.append_entry(store, "b")).counter == 1


class TestProjectionStore:
    async def list_ids(self, store, **options):
        return "".join(
            projection.id for projection in await store.projections.list_page(make_listing(**options))
        )

    @pytest.mark.parametrize("likely_stored", [False, True])
    async def test_the_stored_version_never_decreases_regardless_of_likely_stored(self, store, likely_stored):
        assert await store.projections.get_summary(make_summary()) is None
        await asyncio.gather(
            *(store.projections.put_summary(make_summary(version=v), likely_stored) for v in (2, 5, 1, 4, 3))
        )
        await store.projections.put_summary(make_summary(version=4), likely_stored)
        assert await store.projections.get_summary(make_summary()) == make_summary(version=5)

    async def test_the_same_version_replaces_a_record_of_any_size(self, store):
        for view in ({"a": 1}, {"errors": LARGE_TEXT}, {"b": 2}):
            await store.projections.put_summary(make_summary(view=view))
            assert await store.projections.list_page(make_listing()) == [make_summary(view=view)]

    async def test_pages_run_newest_first_across_months(self, store):
        days = [
            "2025-11-30",
            "2026-12-01",
            "2026-12-31",
            "2026-12-31",
            "2027-01-01",
            "2027-03-15",
            "2027-03-16",
        ]
        for id, day in zip("abcdefg", days, strict=True):
            await store.projections.put_summary(make_summary(id, day))
        pages, before = [], None
        while page := await store.projections.list_page(make_listing(limit=3, before=before)):
            pages.append("".join(projection.id for projection in page))
            before = page[-1].position
        assert pages == ["gfe", "dcb", "a"]
        assert await self.list_ids(store, date_from=date(2026, 12, 31), date_to=date(2027, 3, 15)) == "fedc"
        assert await self.list_ids(store, date_to=date(2026, 12, 1)) == "ba"
        assert await self.list_ids(store, date_from=date(2027, 4, 1)) == ""

    async def test_filters_match_exactly(self, store):
        special_number = 'ف/1\\#?\' OR "1"=@pk'
        await store.projections.put_summary(make_summary("a", "2026-12-01", number=special_number))
        await store.projections.put_summary(make_summary("b", status="REJECTED"))
        await store.projections.put_summary(make_summary("c", tenant="shop-2"))
        await store.projections.put_summary(make_summary("d", environment="PRODUCTION"))
        await store.projections.put_summary(make_summary("e", kind="receipt"))
        assert await self.list_ids(store) == "ba"
        assert await self.list_ids(store, number=special_number) == "a"
        assert await self.list_ids(store, status="REJECTED") == "b"
        assert await self.list_ids(store, status="REJECTED", number=special_number) == ""

    async def test_a_record_that_moves_to_another_month_is_listed_once(self, store):
        history = [
            make_summary(day="2026-12-05", version=1),
            make_summary(day="2027-01-05", version=2, former_months=("2026-12",)),
            make_summary(day="2026-12-06", version=3, former_months=("2027-01",)),
            make_summary(day="2026-10-01", version=5, former_months=("2026-11", "2026-12", "2027-01")),
        ]
        never_stored = make_summary(day="2026-11-01", version=4, former_months=("2026-12", "2027-01"))
        for count, latest in enumerate(history):
            for delayed in (latest, *history[:count]):
                await store.projections.put_summary(delayed)
                assert await store.projections.list_page(make_listing()) == [latest]
        await store.projections.put_summary(never_stored)
        assert await store.projections.list_page(make_listing()) == [history[-1]]

    async def test_counts_and_keys_follow_a_record_through_its_changes(self, store):
        projections, scope = store.projections, Scope("shop", "SANDBOX", "invoice")
        earlier, hours = NOW - timedelta(hours=1), ["2027-01-02T08", "2027-01-02T09", "2027-01-02T10"]
        retrying_state = make_processing_state(
            "retrying", due_at=NOW, failing_account="unit", location="Тверь"
        )
        await projections.put_summary(make_summary("a", processing_state=retrying_state))
        await projections.put_summary(
            make_summary("b", "2026-12-31", processing_state=replace(retrying_state, received_at=earlier))
        )
        await projections.put_summary(make_summary("c", number="فاتورة-1"))
        await projections.put_summary(make_summary("d", kind="receipt", processing_state=retrying_state))

        async def query_ids(key_range):
            return "".join(projection.id for projection in await projections.query_range(scope, key_range))

        assert await projections.count_by_state(scope) == {"retrying unit": 2, "accepted": 1}
        assert await projections.count_arrivals(scope, hours) == [{"failed": 1}, {"failed": 1, "accepted": 1}]
        assert [await query_ids(KeyRange("open_since", limit)) for limit in (1, 5)] == ["b", "ba"]
        assert await query_ids(KeyRange.from_prefix("outage", "unit ", 5)) == "ba"
        assert await self.list_ids(store, state="retrying", location="Тверь") == "ab"
        assert await self.list_ids(store, state="accepted") == "c"

        await projections.put_summary(
            make_summary("a", version=2, processing_state=make_processing_state(had_failures=True))
        )
        await projections.put_summary(make_summary("a", processing_state=retrying_state))
        await projections.delete_summary(make_summary("b", "2026-12-31"))
        assert await projections.count_by_state(scope) == {"accepted": 2}
        assert await projections.count_arrivals(scope, hours) == [{}, {"recovered": 1, "accepted": 1}]
        assert (await query_ids(KeyRange("open_since", 5)), await projections.check_counters(False)) == (
            "",
            0,
        )

    async def test_a_scan_returns_each_record_once_and_can_delete_it(self, store):
        records = [
            make_summary("a", former_months=("2026-11",)),
            make_summary("b", "2026-12-01"),
            make_summary("c"),
            make_summary("d"),
        ]
        for record in records:
            await store.projections.put_summary(record)
        scanned = []
        while page := await store.projections.scan_projections(scanned[-1].key if scanned else "", 2):
            scanned += page
            await store.projections.delete_by_key(page[0].key)
        assert sorted((stored.summary for stored in scanned), key=lambda projection: projection.id) == records
        assert 0 < len(await store.projections.list_page(make_listing())) < len(records)


class TestKeyValueStore:
    @pytest.mark.parametrize("initial", [b"", b"small", LARGE_TEXT.encode()], ids=["empty", "small", "large"])
    async def test_compare_and_swap_requires_the_current_version(self, store, initial):
        records = store.records
        assert await records.get_versioned("unit", "a") == (None, None)
        await records.compare_and_swap("unit", "a", None, initial)
        value, version = await records.get_versioned("unit", "a")
        assert value == initial

        await records.compare_and_swap("unit", "a", version, b"second")
        for key, stale_version in (("a", None), ("a", version), ("absent", version)):
            with pytest.raises(ConcurrencyError):
                await records.compare_and_swap("unit", key, stale_version, b"third")
        assert await records.scan_records("unit") == [b"second"]

    async def test_concurrent_updates_all_take_effect(self, store):
        def add_byte(byte):
            return update_record(store.records, "set", "a", lambda old: bytes(sorted({*(old or b""), byte})))

        await asyncio.gather(*map(add_byte, range(8)))
        assert await store.records.get_record("set", "a") == bytes(range(8))

    async def test_an_update_that_returns_none_writes_nothing(self, store):
        await update_record(store.records, "set", "a", lambda _: None)
        assert await store.records.scan_records("set") == []

    async def test_persistent_conflicts_end_in_unavailable(self, store, monkeypatch):
        monkeypatch.setattr("services.records.MAX_ATTEMPTS", 2)
        await store.records.put_record("set", "a", b"")
        with pytest.raises(ServiceUnavailableError, match="2 attempts"):
            await retry_record_update(lambda: store.records.compare_and_swap("set", "a", None, b"new"))

    async def test_concurrent_claims_all_return_the_one_stored_value(self, store):
        claimed_values = await asyncio.gather(
            *(store.records.claim_record("icv", "unit:1", b"%d" % n) for n in range(8))
        )
        assert set(claimed_values) == {await store.records.get_record("icv", "unit:1")}
        assert await store.records.claim_record("icv", "unit:1", b"late") == claimed_values[0]
        assert await store.records.claim_record("icv", "unit:2", b"late") == b"late"

    async def test_a_value_is_any_bytes(self, store):
        assert await store.records.get_record("unit", "a") is None
        for value in (bytes(range(256)), LARGE_TEXT.encode(), b""):
            await store.records.put_record("unit", "a", value)
            assert await store.records.get_record("unit", "a") == value
            assert await store.records.scan_records("unit") == [value]

    async def test_a_scan_filters_by_kind_and_prefix_in_key_order(self, store):
        for key in ("shop:z", "shop:B", "shop-2:a", "shop:", "shoq"):
            await store.records.put_record("unit", key, key.encode())
        await store.records.put_record("key", "shop:a", b"another kind")
        assert await store.records.scan_records("unit", "shop:") == [b"shop:", b"shop:B", b"shop:z"]
        assert len(await store.records.scan_records("unit")) == 5
        assert await store.records.scan_records("tenant") == []

"""Stored values are small, come back exactly, and are never decompressed to other bytes."""

import sqlite3
from compression import zstd
from contextlib import closing
from random import Random

import msgspec
import pytest

from adapters.azure.streams import CosmosEventStore
from adapters.compression import codec
from adapters.compression.codec import compress_value, decompress_value
from adapters.compression.commits import BaseCommit, compress_commit, decompress_commit
from domain.errors import ConcurrencyError, CorruptStreamError
from domain.workflow.events import JobTerminal
from services.maintenance.verify import verify_store
from tests.services.scenario import post_invoice, sqlite_only
from tests.support.harness import TENANT
from tests.support.samples import make_standard_invoice
from tests.support.stored import NOW, make_commit
from tests.support.stored_values import make_random_text

TEXT = 'Чай «Горный», قهوة عربية \U0001f375 \x00\x1d  "<&>\\'
BASE = BaseCommit(1, msgspec.json.encode([Random(1).randbytes(2000).hex()]))


def invert_bit(stored, bit_index):
    return (int.from_bytes(stored) ^ (1 << bit_index)).to_bytes(len(stored))


def make_legal_copy_commit(text):
    return [JobTerminal(at=NOW, revision=1, outcome="accepted", legal_copy=text)]


@pytest.mark.parametrize("base", [None, BASE], ids=["alone", "delta"])
@pytest.mark.parametrize(
    "value",
    [b"", TEXT.encode(), compress_value(b"[]"), Random(2).randbytes(300_000), b"[" * 3_000_000],
    ids=["empty", "text", "frame", "random", "repeated"],
)
def test_any_value_comes_back_exactly(value, base):
    assert decompress_commit(compress_commit(value, base), [BASE.events]) == value


@pytest.mark.parametrize("base", [None, BASE], ids=["alone", "delta"])
def test_no_flipped_bit_or_truncation_gives_other_json(base):
    value = msgspec.json.encode([TEXT, BASE.events[:40].decode()])
    stored = compress_commit(value, base)
    flipped_values = [invert_bit(stored, index) for index in range(8 * len(stored))]
    decoded_values = []
    for damaged in (*flipped_values, *(stored[:length] for length in range(len(stored))), stored + b"\0"):
        try:
            decoded_values.append(msgspec.json.decode(decompress_commit(damaged, [BASE.events, b"[]"])))
        except ValueError:
            continue
    # A frame has a few bits that its decoder ignores.
    assert len(decoded_values) < 16
    assert decoded_values == [msgspec.json.decode(value)] * len(decoded_values)


def test_a_delta_from_a_large_base_is_small():
    base = BaseCommit(1, make_random_text(2_000_000).encode())
    stored = compress_commit(b"[" + base.events, base)
    assert (len(stored) < 2000, decompress_commit(stored, [base.events])) == (True, b"[" + base.events)


def test_a_delta_is_refused_with_another_base():
    stored = compress_commit(BASE.events, BASE)
    with pytest.raises(ValueError, match="damaged"):
        decompress_commit(stored, [invert_bit(BASE.events, 800)])
    with pytest.raises(ValueError, match="invalid base version 1"):
        decompress_commit(stored, [])


def test_decompression_is_bounded_and_a_larger_value_is_stored_as_it_is(monkeypatch):
    monkeypatch.setattr(codec, "MAX_DECOMPRESSED_BYTES", 1000)
    assert decompress_value(compress_value(b"[" * 1000)) == b"[" * 1000
    assert compress_value(b"[" * 1001) == decompress_value(b"[" * 1001) == b"[" * 1001
    with pytest.raises(ValueError, match="at most 1000 bytes"):
        decompress_value(zstd.compress(b"[" * 1_000_000))


def test_a_changed_dictionary_is_refused(monkeypatch):
    monkeypatch.setattr(codec, "_DICTIONARY_SHA256", "0" * 64)
    with pytest.raises(ImportError, match="Reinstall"):
        codec._load_dictionary()


async def test_a_legal_copy_is_read_after_the_commit_that_won_a_conflict(store):
    stored_text, lost_text = (make_random_text(2000, seed) for seed in (1, 2))
    stream = [make_commit(stored_text), [], make_legal_copy_commit(lost_text + stored_text)]
    await store.streams.append_commit("a", 1, stream[0])
    with pytest.raises(ConcurrencyError):
        await store.streams.append_commit("a", 1, make_commit(lost_text))
    for version in (2, 3):
        await store.streams.append_commit("a", version, stream[version - 1])
    assert await store.streams.load_commits("a") == stream


@sqlite_only
async def test_a_legal_copy_does_not_depend_on_a_damaged_submission(store, tmp_path):
    await store.streams.append_commit("a", 1, make_commit(TEXT))
    with closing(sqlite3.connect(tmp_path / "test.db", autocommit=True)) as connection:
        connection.execute("UPDATE commits SET checksum = checksum + 1")
        await store.streams.append_commit("a", 2, make_legal_copy_commit(TEXT))
        ((stored,),) = connection.execute("SELECT events FROM commits WHERE version = 2")
    assert msgspec.json.decode(decompress_value(stored))[0]["legal_copy"] == TEXT


@sqlite_only
async def test_a_flipped_bit_in_any_value_of_an_invoice_is_reported(harness, tmp_path, monkeypatch):
    monkeypatch.setattr("services.maintenance.verify.RECHECK_DELAYS_SECONDS", ())
    id, store = await post_invoice(harness, make_standard_invoice()), harness.store
    await harness.services.documents.background_tasks.drain()
    stored_sizes = []
    with closing(sqlite3.connect(tmp_path / "test.db", autocommit=True)) as connection:
        for table, column in (("commits", "events"), ("links", "link"), ("projections", "summary")):
            update_sql = f"UPDATE {table} SET {column} = ? WHERE rowid = ?"
            for rowid, stored in connection.execute(f"SELECT rowid, {column} FROM {table}").fetchall():
                connection.execute(update_sql, (invert_bit(stored, 4 * len(stored)), rowid))
                if table == "commits":
                    with pytest.raises(CorruptStreamError):
                        await store.streams.load_commits(id)
                    assert "damaged stream: 1" in await store.maintenance.get_known_damage()
                assert id in str((await verify_store(store, harness.clock())).errors)
                connection.execute(update_sql, (stored, rowid))
                stored_sizes.append(len(stored))
    assert (await verify_store(store, harness.clock())).errors == []
    assert 3000 < sum(stored_sizes) < 5500


@sqlite_only
async def test_a_flipped_bit_in_a_waiting_request_stops_only_its_invoice(harness, tmp_path, monkeypatch):
    monkeypatch.setattr("services.maintenance.verify.RECHECK_DELAYS_SECONDS", ())
    id, _ = [await harness.enqueue_invoice(make_standard_invoice(number)) for number in "AB"]
    with closing(sqlite3.connect(tmp_path / "test.db", autocommit=True)) as connection:
        ((stored,),) = connection.execute("SELECT Command FROM intake WHERE Id = ?", (id,))
        damaged = invert_bit(stored, 4 * len(stored))
        connection.execute("UPDATE intake SET Command = ? WHERE Id = ?", (damaged, id))
    await harness.run_due_work()
    assert harness.count_bookings() == {"B": 1}
    (error,) = (await verify_store(harness.store, harness.clock())).errors
    assert id in error.subject


@sqlite_only
async def test_a_value_with_the_text_type_is_still_read(harness, tmp_path):
    """One bit of a record's header distinguishes TEXT from BLOB, and an SQL editor saves JSON as TEXT."""
    await post_invoice(harness, make_standard_invoice("A"))
    edited_id, _ = [await harness.enqueue_invoice(make_standard_invoice(number)) for number in "BC"]
    command = (await harness.store.intake.get_row(TENANT, edited_id)).command
    with closing(sqlite3.connect(tmp_path / "test.db", autocommit=True)) as connection:
        connection.execute("UPDATE intake SET Command = ? WHERE Id = ?", (command, edited_id))
        connection.execute("UPDATE intake SET Command = CAST(Command AS TEXT)")
        connection.execute("UPDATE projections SET summary = CAST(summary AS TEXT)")
    await harness.run_due_work()
    assert harness.count_bookings() == {"A": 1, "B": 1, "C": 1}
    assert (await verify_store(harness.store, harness.clock())).errors == []
    for query in ("", "?q=A"):
        response = await harness.send_request("GET", f"/api/v1/invoices{query}")
        assert "A" in [invoice["invoice_number"] for invoice in response["invoices"]]


async def test_an_azure_instance_that_loads_a_submission_stores_a_delta(proxied_store, proxy):
    text = make_random_text(3000)
    await proxied_store.streams.append_commit("a", 1, make_commit(text))
    other_instance = CosmosEventStore(proxied_store.streams._container)
    await other_instance.load_commits("a")
    await other_instance.append_commit("a", 2, make_legal_copy_commit(text))
    assert len(proxy.calls[-1].body) < 500
    assert (await proxied_store.streams.load_commits("a"))[1] == make_legal_copy_commit(text)

"""Tests the upgrade of a format 1 buffer, from the frozen sample with a waiting sale."""

import sqlite3
from contextlib import closing
from datetime import datetime, timedelta

import pytest

from edge_agent.storage import migration
from edge_agent.storage.recovery_state import read_recovery_state
from simulators.register import Machine, Model, RegisterSimulator
from tests.edge_agent.shop.harness import ShopHarness
from tests.formats.frozen import load_sqlite_sample, read_sample


def read_structure(path):
    with closing(sqlite3.connect(path)) as connection:
        names = connection.execute("SELECT name FROM sqlite_schema ORDER BY name").fetchall()
        columns = {name: connection.execute(f"PRAGMA table_info({name})").fetchall() for (name,) in names}
        return connection.execute("PRAGMA user_version").fetchone()[0], columns


@pytest.fixture
async def old_shop(tmp_path):
    """Return the sample's shop, with the register as that buffer left it."""
    (tmp_path / "new").mkdir()
    shop = ShopHarness(tmp_path / "new")
    shop.time = datetime.fromisoformat(read_sample("about-shop.json")["made_at"])
    shop.simulator.machine = Machine(Model(), lambda: shop.time, None, None)
    await shop.restart()
    await shop.sign_sale()
    await shop.close()
    shop.directory, shop.database = tmp_path, None
    load_sqlite_sample("shop.sql", tmp_path / "edge.db")
    yield shop
    await shop.close()


@pytest.mark.parametrize(("delay_hours", "is_correction"), [(0, False), (24, True)])
async def test_a_waiting_sale_is_signed_once_after_the_upgrade(
    old_shop, tmp_path, delay_hours, is_correction
):
    old_shop.time += timedelta(hours=delay_hours)
    for _ in range(2):
        await old_shop.restart()
        signed, waiting = await old_shop.sign_sale("signed"), await old_shop.sign_sale("waiting")
    assert [view["fiscal_doc"].fiscal_doc_number for view in (signed, waiting)] == old_shop.document_numbers
    assert (bool(waiting["fiscal_doc"].is_correction), waiting["change"]) == (is_correction, "0.00")
    assert read_structure(tmp_path / "edge.db") == read_structure(tmp_path / "new/edge.db")


async def test_an_upgraded_buffer_keeps_the_ids_that_it_may_have_uploaded(old_shop, tmp_path):
    with closing(sqlite3.connect(tmp_path / "edge.db")) as connection, connection:
        connection.execute("UPDATE installation SET owner = '{}'")
        connection.execute("UPDATE receipts SET synced_at = CASE sequence WHEN 1 THEN 1 END")
    await old_shop.restart()
    state = read_recovery_state(old_shop.database)
    assert (state.id_key, state.backfill_through) == (str(old_shop.buffer.installation), 1)


async def test_an_upgraded_buffer_is_bound_to_the_inn_of_its_last_receipt(old_shop):
    old_shop.simulator.machine.memory = RegisterSimulator(Model(inn="7707083893")).machine.memory
    await old_shop.restart()
    assert "INN 7707083893" in (await old_shop.sign_sale("waiting"))["message"]


async def test_a_failed_upgrade_leaves_format_1(old_shop, tmp_path, monkeypatch):
    structure, script = read_structure(tmp_path / "edge.db"), migration._read_script("format_2.sql")
    with monkeypatch.context() as patch:
        patch.setattr(migration, "_read_script", lambda _: f"{script};\nINSERT INTO shop (one) VALUES (1)")
        with pytest.raises(sqlite3.IntegrityError):
            await old_shop.restart()
    assert read_structure(tmp_path / "edge.db") == structure
    await old_shop.restart()
    assert (await old_shop.sign_sale("waiting"))["status"] == "printed"

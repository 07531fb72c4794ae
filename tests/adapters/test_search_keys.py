"""A spreadsheet with dates alone gives all of a day's invoices the same second of issue."""

from adapters.sqlite.store import create_sqlite_store, open_database
from fiscalflow.runtime.wiring import KINDS
from tests.support.stored import make_listing, make_summary


async def test_storing_a_projection_costs_the_same_however_many_share_its_second(tmp_path):
    database = open_database(tmp_path / "test.db")
    projections, step_counts = create_sqlite_store(database, KINDS).projections, []

    def count_step():
        step_counts[-1] += 1

    database._writer.set_progress_handler(count_step, 1)
    for index in range(100):
        step_counts.append(0)
        await projections.put_summary(make_summary(f"d{index}", search_terms="chair"))

    assert step_counts[-1] == step_counts[2]
    assert len(await projections.list_page(make_listing(limit=200, search_terms=("chair",)))) == 100
    await database.close()

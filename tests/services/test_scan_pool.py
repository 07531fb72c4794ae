"""Whole-store jobs give the same result in worker processes as in one."""

import io
import os

import pytest

from domain.errors import CommandError
from fiscalflow.cli.common.store_factory import open_store
from services.maintenance.archive import export_archive
from services.maintenance.verify import verify_store
from services.scan_pool import StoreLocation, map_pages
from tests.services.scenario import ALL_DOCUMENTS, run_day_scenario, sqlite_only

pytestmark = [pytest.mark.slow, sqlite_only]


@pytest.fixture
def location(harness, tmp_path, monkeypatch):
    monkeypatch.setattr("os.process_cpu_count", lambda: 2)
    for name in ("scan_pool.INLINE_PAGE_COUNT", "scan.PAGE_SIZE", "queries.search.PAGE_SIZE"):
        monkeypatch.setattr(f"services.{name}", 1)
    (tmp_path / "fiscalflow.db").symlink_to(tmp_path / "test.db")
    return StoreLocation(open_store, tmp_path)


async def test_workers_write_the_same_archive_and_find_the_same_errors(harness, location, execute_sql):
    await run_day_scenario(harness)
    store, now, files = harness.store, harness.clock(), (io.BytesIO(), io.BytesIO())
    await export_archive(store, [ALL_DOCUMENTS], files[0], now)
    await export_archive(store, [ALL_DOCUMENTS], files[1], now, location=location)
    assert files[0].getvalue() == files[1].getvalue()

    ((id,),) = execute_sql("SELECT max(document) FROM links")
    execute_sql("UPDATE commits SET checksum = checksum + 1 WHERE document = ?", id)
    result = await verify_store(store, now, location=location)
    assert (result.documents, result.errors[0].subject) == (9, f"document {id}")
    assert result == await verify_store(store, now)


async def exit_at_page_two(store, page):
    if page == 2:
        os._exit(3)
    return page


async def test_a_worker_that_exits_fails_the_job(harness, location):
    async def iter_numbers():
        for number in range(20):
            yield number

    with pytest.raises(CommandError, match="exit code 3"):
        [page async for page in map_pages(harness.store, location, exit_at_page_two, iter_numbers())]

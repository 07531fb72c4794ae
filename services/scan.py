"""Paged scans of the whole store, in constant memory."""

import asyncio
import json
import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence

from handlers.ports import Store, StoredProjection
from projections.summary import Summary

PAGE_SIZE = 200


ProgressCallback = Callable[[str, int], None]
"""Receives the name of a stage and the number of items completed since the last call."""


def ignore_progress(stage: str, item_count: int) -> None:
    """Discard a progress update. This is the default `ProgressCallback`."""


def iter_stream_ids(store: Store, after: str = "") -> AsyncIterator[list[str]]:
    return _iter_pages(store.streams.list_ids, after, lambda id: id)


def iter_row_keys(store: Store) -> AsyncIterator[list[tuple[str, str]]]:
    return _iter_pages(store.intake.scan_keys, ("", ""), lambda key: key)


def iter_projections(store: Store, after: str = "") -> AsyncIterator[list[StoredProjection]]:
    return _iter_pages(store.projections.scan_projections, after, lambda stored: stored.key)


async def _iter_pages[K, T](
    read_page: Callable[[K, int], Awaitable[list[T]]], after: K, key: Callable[[T], K]
) -> AsyncIterator[list[T]]:
    while page := await read_page(after, PAGE_SIZE):
        yield page
        after = key(page[-1])
        await asyncio.sleep(0)  # SQLite reads never yield to the event loop.


class DiskIdSet:
    """A set of the IDs that one pass has processed, so that the next can skip them. Spills to disk.

    Added IDs are indexed by the next lookup, in one sort: inserting each would write a random page.
    """

    def __init__(self) -> None:
        self._connection = sqlite3.connect("")
        self._connection.executescript(
            "PRAGMA cache_size = -8000;"
            " CREATE TABLE ids (id TEXT PRIMARY KEY) WITHOUT ROWID; CREATE TABLE added_ids (id TEXT)"
        )

    def close(self) -> None:
        self._connection.close()

    def add(self, ids: Iterable[str]) -> None:
        self._connection.execute("INSERT INTO added_ids SELECT value FROM json_each(?)", (_encode_ids(ids),))

    def filter_absent(self, ids: Sequence[str]) -> list[str]:
        self._connection.execute("INSERT OR IGNORE INTO ids SELECT id FROM added_ids ORDER BY id")
        self._connection.execute("DELETE FROM added_ids")
        sql = "SELECT key FROM json_each(?) WHERE value NOT IN ids"
        return [ids[index] for (index,) in self._connection.execute(sql, (_encode_ids(ids),))]


class DuplicateFilter:
    """Passes each document of a listing once, although a revision may move it to a later page."""

    def __init__(self) -> None:
        self._seen_keys = DiskIdSet()

    def close(self) -> None:
        self._seen_keys.close()

    def filter_unseen(self, summaries: Iterable[Summary]) -> list[Summary]:
        # The arrival time and ID never change. Unlike the ID alone, they are nearly in listing order.
        by_key = {summary.position.partition(" ")[2]: summary for summary in summaries}
        unseen_keys = self._seen_keys.filter_absent(list(by_key))
        self._seen_keys.add(unseen_keys)
        return [by_key[key] for key in unseen_keys]


def _encode_ids(ids: Iterable[str]) -> str:
    return json.dumps(list(ids), default=repr)  # A corrupt SQLite row may hold a blob as its ID.

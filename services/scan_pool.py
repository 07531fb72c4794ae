"""Spreads the pages of a whole-store job over worker processes, each of which opens the store itself."""

import asyncio
import os
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AsyncExitStack, closing
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

from domain.errors import CommandError
from handlers.ports import Store
from services.cpu_worker import CpuWorker, WorkerExitedError

MAX_WORKERS = 8
INLINE_PAGE_COUNT = 5
"""A job of up to this many pages ends before a worker would have started."""

type PageFunction[P, R] = Callable[[Store, P], Coroutine[Any, Any, R]]


class StoreLocation(NamedTuple):
    """How a worker opens the store. `open_store` must be a module-level function."""

    open_store: Callable[[Path], AbstractAsyncContextManager[Store]]
    directory: Path


async def map_pages[P, R](
    store: Store, location: StoreLocation | None, function: PageFunction[P, R], pages: AsyncIterator[P]
) -> AsyncGenerator[R]:
    """Yield `function(store, page)` for each of `pages`, in order. Close the generator to stop its workers.

    `function` must be a module-level function, and its values picklable. Without `location`, or on one core,
    it runs in this process.
    """
    worker_count = min(os.process_cpu_count() or 1, MAX_WORKERS)
    first_pages = []
    async for page in pages:
        if location is None or worker_count == 1:
            yield await function(store, page)
            continue
        first_pages.append(page)
        if len(first_pages) > INLINE_PAGE_COUNT:
            break
    else:
        for page in first_pages:
            yield await function(store, page)
        return
    with closing(_WorkerPool(location, worker_count)) as pool:
        results = deque(pool.submit_page(function, page) for page in first_pages)
        try:
            async for page in pages:
                results.append(pool.submit_page(function, page))
                if len(results) > 2 * worker_count:
                    yield await results.popleft()
            while results:
                yield await results.popleft()
        except WorkerExitedError as error:
            raise CommandError(f"A worker process ended during the job ({error}).") from None
        finally:
            for result in results:
                result.cancel()


class _WorkerPool:
    def __init__(self, location: StoreLocation, worker_count: int) -> None:
        self._location = location
        self._workers = [CpuWorker() for _ in range(worker_count)]
        self._pipe_threads = ThreadPoolExecutor(worker_count, "scan-pool")
        self._idle_workers: SimpleQueue[CpuWorker] = SimpleQueue()
        for worker in self._workers:
            self._idle_workers.put(worker)

    def submit_page[P, R](self, function: PageFunction[P, R], page: P) -> asyncio.Future[R]:
        return asyncio.wrap_future(self._pipe_threads.submit(self._call_worker, function, page))

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
        self._pipe_threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.close()

    def _call_worker[P, R](self, function: PageFunction[P, R], page: P) -> R:
        worker = self._idle_workers.get()
        if not worker.is_alive:
            self._idle_workers.put(worker)
            raise WorkerExitedError(f"exit code {worker.close()}")
        try:
            result: R = worker.call_function(_run_page, (self._location, function, page))
            return result
        finally:
            self._idle_workers.put(worker)


def _run_page(location: StoreLocation, function: PageFunction[Any, Any], page: object) -> Any:
    runner, store, _ = _open_worker_store(location)
    return runner.run(function(store, page))


@cache
def _open_worker_store(location: StoreLocation) -> tuple[asyncio.Runner, Store, AsyncExitStack]:
    """Open the store for the life of the worker. The cached stack keeps its context from being finalised."""
    runner, stack = asyncio.Runner(), AsyncExitStack()
    return runner, runner.run(stack.enter_async_context(location.open_store(location.directory))), stack

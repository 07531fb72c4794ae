"""Runs long CPU work in worker processes, as a thread would hold the GIL that the event loop needs."""

import asyncio
import atexit
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

from domain.errors import QuotaExceededError, ServiceUnavailableError
from domain.parsing import LARGE_REQUEST_LENGTH
from handlers.fair_limiter import FairLimiter
from services.cpu_worker import CpuWorker, WorkerExitedError

MIN_WORKERS, MAX_WORKERS = 2, 8
MAX_QUEUED_JOBS = 64
"""For each tenant."""
JOB_TIMEOUT_SECONDS = 300
IDLE_TIMEOUT_SECONDS = 300
"""A worker keeps the memory of its largest job until it exits."""
MAX_INLINE_LENGTH = LARGE_REQUEST_LENGTH


class CpuPool:
    """Starts workers on demand. One tenant gets at most half of them, so another's job starts at once."""

    def __init__(self, worker_count: int, timeout_seconds: float = JOB_TIMEOUT_SECONDS) -> None:
        self._limiter = FairLimiter(worker_count)
        self._timeout_seconds = timeout_seconds
        self._idle_workers: dict[CpuWorker, asyncio.TimerHandle] = {}
        # Not the loop's default executor, which these long waits would fill.
        self._pipe_threads = ThreadPoolExecutor(worker_count, "cpu-pool")

    async def run_job[R](self, tenant: str, function: Callable[..., R], arguments: tuple[object, ...]) -> R:
        if self._limiter.count_waiters((tenant,)) >= MAX_QUEUED_JOBS:
            raise QuotaExceededError(
                f"The tenant is at its limit of {MAX_QUEUED_JOBS} queued large invoices, files and reports."
            )
        await self._limiter.acquire((tenant,))
        try:
            return await self._call_worker(function, arguments)
        finally:
            self._limiter.release((tenant,))

    def reduce_capacity(self, worker_count: int) -> None:
        """Call it before the first job."""
        self._limiter = FairLimiter(worker_count)

    def close(self) -> None:
        for worker in list(self._idle_workers):
            self._stop_idle_worker(worker)

    def _stop_idle_worker(self, worker: CpuWorker) -> None:
        self._idle_workers.pop(worker).cancel()
        worker.kill()
        worker.close()

    async def _call_worker[R](self, function: Callable[..., R], arguments: tuple[object, ...]) -> R:
        worker = self._take_worker()
        call = self._pipe_threads.submit(worker.call_function, function, arguments)
        try:
            async with asyncio.timeout(self._timeout_seconds) as timeout:
                return await asyncio.wrap_future(call)
        except WorkerExitedError as error:
            raise ServiceUnavailableError(f"The worker process ended during the job ({error}).") from None
        except TimeoutError:
            if not timeout.expired():
                raise
            message = f"The job exceeded the limit of {self._timeout_seconds:g} seconds."
            raise ServiceUnavailableError(message) from None
        finally:
            if call.done():
                loop = asyncio.get_running_loop()
                self._idle_workers[worker] = loop.call_later(
                    IDLE_TIMEOUT_SECONDS, self._stop_idle_worker, worker
                )
            else:
                worker.kill()
                call.add_done_callback(lambda _: worker.close())

    def _take_worker(self) -> CpuWorker:
        while self._idle_workers:
            worker, idle_timer = self._idle_workers.popitem()
            idle_timer.cancel()
            if worker.is_alive:
                return worker
            worker.close()
        try:
            return CpuWorker()
        except OSError as error:
            raise ServiceUnavailableError(f"A worker process could not start: {error}") from None


def _calculate_pool_size(server_count: int) -> int:
    return max(MIN_WORKERS, min(os.process_cpu_count() or 1, MAX_WORKERS) // server_count)


_process_pool = CpuPool(_calculate_pool_size(1))
atexit.register(_process_pool.close)

CURRENT_POOL = ContextVar("cpu_pool", default=_process_pool)
"""The simulation sets a pool that starts no process."""


def divide_process_pool(server_count: int) -> None:
    """Limit this process to its part of the cores, as one of `server_count` processes that have a pool."""
    _process_pool.reduce_capacity(_calculate_pool_size(server_count))


async def run_cpu_bound[*Ts, R](tenant: str, function: Callable[[*Ts], R], *arguments: *Ts) -> R:
    """Return `function(*arguments)`. It must be a module-level function, and its values picklable.

    Raise QuotaExceededError if the queue of `tenant` is full, and ServiceUnavailableError if the worker
    dies or times out.
    """
    return await CURRENT_POOL.get().run_job(tenant, function, arguments)


async def run_by_size[*Ts, R](tenant: str, length: int, function: Callable[[*Ts], R], *arguments: *Ts) -> R:
    """Like `run_cpu_bound`, but call `function` directly if its input's `length` in characters is small."""
    if length <= MAX_INLINE_LENGTH:
        return function(*arguments)
    return await run_cpu_bound(tenant, function, *arguments)

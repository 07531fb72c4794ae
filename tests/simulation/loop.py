"""An event loop on virtual time, whose tasks belong to processes that can be killed."""

import asyncio
from contextvars import ContextVar, copy_context
from datetime import UTC, datetime, timedelta
from typing import override

EPOCH = datetime(2027, 1, 4, 6, tzinfo=UTC)

CURRENT_PROCESS = ContextVar("process", default=None)


class VirtualLoop(asyncio.BaseEventLoop):
    """An event loop without sockets or threads, which advances its clock instead of blocking."""

    def __init__(self):
        super().__init__()
        self._seconds = 0.0
        self._selector = self
        self._clock_resolution = 1e-6
        self.set_task_factory(_create_process_task)

    @override
    def time(self):
        return self._seconds

    def now(self):
        return EPOCH + timedelta(seconds=self._seconds)

    def select(self, timeout):
        if timeout is None:
            raise RuntimeError("Deadlock: every task is blocked and no timer is scheduled.")
        self._seconds += timeout

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


def _create_process_task(loop, coroutine, *, context=None, **options):
    task = asyncio.Task(coroutine, loop=loop, context=context, **options)
    if process := context.get(CURRENT_PROCESS) if context else CURRENT_PROCESS.get():
        process.register_task(task)
    return task


class SimulatedProcess:
    """One run of a program. After `kill`, its tasks have no external effects."""

    def __init__(self, name):
        self.name = name
        self.is_alive = True
        self.exited = asyncio.Event()
        self.exit_callbacks = []
        self._tasks = {}  # Not a set, whose order would depend on addresses in memory.
        self._context = copy_context()
        self._context.run(CURRENT_PROCESS.set, self)

    def start_task(self, coroutine):
        return asyncio.get_running_loop().create_task(coroutine, context=self._context.copy())

    def register_task(self, task):
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)
        if not self.is_alive:
            task.cancel()

    def kill(self):
        if self.is_alive:
            self.is_alive = False
            for task in self._tasks:
                task.cancel()
            for callback in self.exit_callbacks:
                callback()
            self.exited.set()

    def raise_if_killed(self):
        """Raise CancelledError if killed. Called before every side effect, as `finally` blocks still run."""
        if not self.is_alive:
            raise asyncio.CancelledError


def start_detached_task(coroutine):
    """Start a task that belongs to no process, so that it outlives the caller's."""
    context = copy_context()
    context.run(CURRENT_PROCESS.set, None)
    return asyncio.get_running_loop().create_task(coroutine, context=context)

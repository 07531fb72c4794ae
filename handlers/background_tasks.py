"""Runs tasks that continue after their caller has stopped waiting."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from domain.errors import DocumentExistsError, ServiceUnavailableError
from domain.log_context import bind_document_id

log = logging.getLogger(__name__)


class BackgroundTasks:
    """A failed task is only logged: discovery retries its document, or the sender does if it is a draft."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[object]] = set()
        self._task_finished = asyncio.Event()

    def start[T](self, document_id: str, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        with bind_document_id(document_id):
            task = asyncio.create_task(coroutine, name=document_id)
            task.add_done_callback(self._handle_task_done)
        self._tasks.add(task)
        return task

    async def wait_for_capacity(self, max_tasks: int) -> None:
        while len(self._tasks) >= max_tasks:
            self._task_finished.clear()
            await self._task_finished.wait()

    async def wait_for_any_task(self, timeout_seconds: float) -> None:
        """Wait until a task finishes, or for `timeout_seconds`."""
        self._task_finished.clear()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._task_finished.wait(), timeout_seconds)

    async def drain(self, timeout_seconds: float | None = None) -> None:
        """Wait up to `timeout_seconds` for the tasks, then cancel those that are still running."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout_seconds)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _handle_task_done(self, task: asyncio.Task[object]) -> None:
        self._tasks.discard(task)
        self._task_finished.set()
        if (
            not task.cancelled()
            and (error := task.exception())
            and not isinstance(error, DocumentExistsError)
        ):
            exc_info = None if isinstance(error, ServiceUnavailableError) else error
            message = "Document %s failed; if it was stored, discovery will retry it: %s"
            log.error(message, task.get_name(), error, exc_info=exc_info)

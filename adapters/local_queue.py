"""An in-memory notification queue for a single host. A restart loses it, which only delays processing."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from domain.quota import Quota
from domain.workflow.events import RequestCompleted, get_event_type
from handlers.background_tasks import BackgroundTasks
from handlers.ports import Notification

MAX_CONCURRENT_HANDLERS = 2048
"""Twice the calls that a process may make, so that calls that hang cannot occupy every handler."""
MAX_TENANT_BACKLOG = 200

_COMPLETED_EVENT_TYPE = get_event_type(RequestCompleted)


class LocalQueue:
    """Dispatches round-robin by tenant and within a quota, so that no tenant's backlog delays another."""

    def __init__(self, max_handlers: int = MAX_CONCURRENT_HANDLERS) -> None:
        self._queues: dict[str, deque[Notification]] = {}
        self._handler_quota = Quota(max_handlers)
        self._changed = asyncio.Event()

    async def publish_notification(self, notification: Notification) -> None:
        if notification.type != _COMPLETED_EVENT_TYPE:
            self._queues.setdefault(notification.tenant, deque()).append(notification)
            self._changed.set()

    def has_capacity(self, tenant: str) -> bool:
        return len(self._queues.get(tenant, ())) < MAX_TENANT_BACKLOG

    async def dispatch_notifications(
        self, handler: Callable[[Notification], Coroutine[Any, Any, None]], tasks: BackgroundTasks
    ) -> None:
        """Call `handler` for each notification until cancelled. Started handlers keep running in `tasks`."""
        while True:
            self._changed.clear()
            while notification := self._take_notification():
                task = tasks.start(notification.document, handler(notification))
                task.add_done_callback(partial(self._release_handler, notification.tenant))
            await self._changed.wait()

    def _take_notification(self) -> Notification | None:
        tenant = next((tenant for tenant in self._queues if self._handler_quota.try_acquire((tenant,))), None)
        if tenant is None:
            return None
        notifications = self._queues.pop(tenant)
        if len(notifications) > 1:
            self._queues[tenant] = notifications
        return notifications.popleft()

    def _release_handler(self, tenant: str, task: asyncio.Task[None]) -> None:
        self._handler_quota.release((tenant,))
        if self._queues:
            self._changed.set()

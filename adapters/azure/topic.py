"""Notifications on Event Grid, as CloudEvents."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

import msgspec
from azure.core.messaging import CloudEvent
from azure.eventgrid.aio import EventGridPublisherClient

from adapters.azure.calls import EntityNotFoundError, call_azure
from domain.errors import ServiceUnavailableError
from handlers.ports import Notification

SOURCE = "/fiscalflow"


class EventGridPublisher:
    def __init__(self, client: EventGridPublisherClient) -> None:
        self._client = client

    async def publish_notification(self, notification: Notification) -> None:
        data = {
            "tenant": notification.tenant,
            "document": notification.document,
            "version": notification.version,
        }
        event = CloudEvent(
            SOURCE,
            notification.type,
            id=notification.id,
            time=notification.at,
            subject=notification.document,
            data=data,
        )
        try:
            await call_azure("The Event Grid topic", lambda: self._client.send(event))
        except EntityNotFoundError:
            raise ServiceUnavailableError(
                "The Event Grid topic does not exist. Check FISCALFLOW_TOPIC_URL."
            ) from None


def parse_notification(
    id: str, type: str, time: datetime | str | None, data: Mapping[str, Any]
) -> Notification:
    """Parse a CloudEvent's fields. Raise ValueError, naming the field, if it is not a notification."""
    try:
        fields = msgspec.convert(data, dict[str, Any])
        return msgspec.convert(fields | {"id": id, "type": type, "at": time}, Notification)
    except msgspec.ValidationError as error:
        raise ValueError(f"The event {id} is not a fiscalflow notification: {error}") from None

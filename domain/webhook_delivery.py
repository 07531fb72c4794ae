"""The metadata that is stored with a webhook delivery."""

import msgspec
from msgspec import Struct

from domain.workflow.events import Content


class DeliveryMetadata(Struct, frozen=True):
    type: str
    endpoint: str
    source_id: str = msgspec.field(name="about")
    """The ID of the document that the event describes."""


def read_delivery_metadata(content: Content) -> DeliveryMetadata:
    return msgspec.convert(content.metadata, DeliveryMetadata)

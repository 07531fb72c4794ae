"""Builds webhook deliveries. Each is a document, with an intake row, a stream, backoff and a breaker."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from domain.webhook_delivery import DeliveryMetadata
from domain.workflow.document import Document, derive_document_id
from domain.workflow.events import Commit, Content, RequestDiscovered
from handlers.ports import Clock, IntakeRow
from projections.document_kind import DocumentKinds
from projections.kinds.webhook import iter_webhook_events
from services.accounts import AccountRepository, WebhookConfig
from services.documents import build_intake_row

KIND = ROUTE = "webhook"


@dataclass(frozen=True)
class WebhookDeliveryBuilder:
    accounts: AccountRepository
    kinds: DocumentKinds
    clock: Clock

    async def build_delivery_rows(
        self, document: Document, commits: Sequence[Commit], after_version: int
    ) -> list[IntakeRow]:
        origin = document.origin
        webhooks = await self.accounts.get_account(WebhookConfig, origin.tenant, origin.environment)
        if webhooks is None or origin.kind == KIND:
            return []
        rows, build_view = [], self.kinds[origin.kind].build_view
        for webhook_event in iter_webhook_events(document.id, commits, after_version, build_view):
            body = msgspec.json.encode(
                {"type": webhook_event.type, "timestamp": webhook_event.at, "data": webhook_event.data}
            ).decode()
            for endpoint in webhooks.endpoints:
                id = derive_document_id(KIND, endpoint.id, webhook_event.event, webhook_event.type)
                metadata = msgspec.to_builtins(DeliveryMetadata(webhook_event.type, endpoint.id, document.id))
                content = Content(body, id, document.current.content.number, webhook_event.at, metadata)
                delivery = RequestDiscovered(
                    at=self.clock(),
                    tenant=origin.tenant,
                    environment=origin.environment,
                    kind=KIND,
                    route=ROUTE,
                    content=content,
                )
                rows.append(build_intake_row(id, delivery))
        return rows

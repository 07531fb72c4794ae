"""The webhook events derived from a document's stream, and their delivery as a document kind.

The body is `{"type": …, "timestamp": …, "data": …}`. `data` is the invoice or the receipt as the API returned
it at that time.

Webhook events:
- `invoice.cleared`, `receipt.cleared`: The document is fiscalised.
- `invoice.failed`, `receipt.failed`: Its first attempt fails, and again if it is given up or is in doubt.
- `invoice.rejected`, `receipt.rejected`: It is rejected.
- `invoice.retry_completed`, `receipt.retry_completed`: A retry has its result.
- `invoice.retry_started`, `receipt.retry_started`: A retry is accepted.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, override

from msgspec import field

from domain.workflow.document import Document, apply_event, create_document
from domain.workflow.events import Commit, RequestCompleted, RequestRetried, RequestRevised, format_event_id
from projections.document_kind import Detail, DocumentKind, Presentation
from projections.progress import DocumentView, assemble_view


class WebhookEvent(NamedTuple):
    event: str
    type: str
    at: datetime
    data: DocumentView


def iter_webhook_events(
    id: str, commits: Sequence[Commit], after_version: int, build_view: Callable[[Document], DocumentView]
) -> Iterator[WebhookEvent]:
    """Yield the events after `after_version`, each with its view at that time. An outage yields only one."""
    document, is_retrying = create_document(id, commits[0][0]), False
    for commit_version, commit in enumerate(commits, 1):
        for index, event in enumerate(commit):
            apply_event(document, event)
            current, names = document.current, []
            is_first_failure = event is current.failure and current.failure_count == 1 and event is commit[-1]
            if isinstance(event, RequestRetried | RequestRevised):
                names, is_retrying = ["retry_started"], True
            elif isinstance(event, RequestCompleted) or is_first_failure:
                names, is_retrying = (
                    [document.status.lower(), *(["retry_completed"] if is_retrying else [])],
                    False,
                )
            if commit_version > after_version:
                for name in names:
                    yield WebhookEvent(
                        format_event_id(id, commit_version, index),
                        f"{document.origin.kind}.{name}",
                        event.at,
                        build_view(document),
                    )


class DeliveryView(DocumentView, frozen=True, kw_only=True):
    type: str
    """The webhook event, such as `invoice.cleared`."""
    endpoint: str
    """The endpoint's ID."""
    source_id: str = field(name="about")
    """The ID of the document that the event is about."""


class WebhookKind(DocumentKind[DeliveryView]):
    view_type = DeliveryView
    authority_name = "Webhook"

    @override
    def build_view(self, document: Document) -> DeliveryView:
        return assemble_view(DeliveryView, document, {})

    @override
    def calculate_turnover(self, document: Document, view: DeliveryView) -> None:
        return None

    @override
    def describe_document(self, view: DeliveryView) -> Presentation:
        return Presentation(label="Webhook", max_number_length=13, source_id=view.source_id)

    @override
    def list_details(self, view: DeliveryView, request: Mapping[str, Any], location: str) -> Iterable[Detail]:
        return Detail("Event", view.type), Detail("Endpoint", view.endpoint)

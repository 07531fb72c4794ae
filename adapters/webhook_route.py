"""Delivers webhooks according to the Standard Webhooks specification.

Deliveries follow [Standard Webhooks](https://www.standardwebhooks.com), so its libraries verify them with the
secret that `fiscalflow webhook add` prints. Respond with a 2xx within 10 s. Any other response except 410 is
retried with backoff for three days. Deliveries may repeat and arrive out of order: deduplicate them by the
header `webhook-id`, and order them by `timestamp`.

Only public addresses are called, and only over HTTPS. The setting `webhook_networks` allows private ones,
with HTTP too.

Document codes:
- `ENDPOINT_REMOVED`: A webhook delivery's endpoint was removed.
- `NOT_DELIVERED`: A webhook delivery got a 410, or no 2xx in three days and at least 14 attempts.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta
from ipaddress import IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from standardwebhooks import Webhook

from adapters.transport import Transport, TransportError
from domain.diagnostics import Diagnostic
from domain.webhook_delivery import read_delivery_metadata
from domain.workflow.document import Document
from domain.workflow.events import AuthorityResponse, SubmissionPrepared
from domain.workflow.results import AttemptFailure, FailureKind, FinalResult, RouteResult
from handlers.ports import AppendEntry, Clock
from services.accounts import AccountRepository, WebhookConfig

TIMEOUT_SECONDS = 10
MAX_DELIVERY_AGE = timedelta(days=3)
_FIRST_AGE_LIMIT = timedelta(minutes=1)

# `is_global` is true for these, but they reach Azure's host services or can embed a private IPv4 address.
_NON_PUBLIC_NETWORKS = tuple(
    map(ip_network, ("168.63.129.16/32", "64:ff9b::/32", "2002::/16", "::/96", "fec0::/10"))
)


@dataclass(frozen=True)
class DestinationFilter:
    """Checks the resolved IP address just before connecting, so DNS cannot change it after the check."""

    private_networks: tuple[IPv4Network | IPv6Network, ...]
    allow_public: bool

    def __call__(self, host: str) -> bool:
        address = ip_address(host)
        if isinstance(address, IPv6Address) and address.ipv4_mapped:
            address = address.ipv4_mapped
        if any(address in network for network in self.private_networks):
            return True
        is_special = address.is_multicast or any(address in network for network in _NON_PUBLIC_NETWORKS)
        return self.allow_public and address.is_global and not is_special


@dataclass(frozen=True)
class WebhookRoute:
    accounts: AccountRepository
    transport: Transport
    clock: Clock
    private_networks: tuple[IPv4Network | IPv6Network, ...]
    # Receivers deduplicate by the webhook-id header.
    resend_window = None

    async def prepare_submission(
        self, document: Document, now: datetime, append_entry: AppendEntry
    ) -> SubmissionPrepared:
        return SubmissionPrepared(
            at=now, payload="", account=f"webhook:{read_delivery_metadata(document.current.content).endpoint}"
        )

    async def submit_document(self, document: Document) -> RouteResult:
        origin, revision, now = document.origin, document.current, self.clock()
        webhooks = (
            await self.accounts.get_account(WebhookConfig, origin.tenant, origin.environment)
            or WebhookConfig()
        )
        endpoint_id = read_delivery_metadata(revision.content).endpoint
        endpoint = next((e for e in webhooks.endpoints if e.id == endpoint_id), None)
        # The failure count limits the age, or a clock jump of days would end or delay the delivery.
        age = min(now - origin.at, _FIRST_AGE_LIMIT * 2 ** min(revision.failure_count, 20))
        if endpoint is None:
            if endpoint_id in webhooks.removed_ids or age > MAX_DELIVERY_AGE:
                return FinalResult("rejected", (Diagnostic("ENDPOINT_REMOVED", "The endpoint was removed."),))
            message = "The endpoint is missing from the store, which may need a restore."
            return AttemptFailure(FailureKind.OUTAGE, message, False, None, retry_after=age / 4)
        body = revision.content.request.encode()
        # Public addresses require HTTPS, because the body contains invoice data.
        address_filter = DestinationFilter(
            self.private_networks, allow_public=endpoint.url.startswith("https://")
        )
        try:
            headers = build_signed_headers(endpoint.secret, f"msg_{document.id}", now, body)
            status = await self.transport.post_webhook(
                endpoint.url, headers, body, TIMEOUT_SECONDS, address_filter
            )
        except TransportError as error:
            status, message = None, f"No response from the endpoint: {error}."
        else:
            message = f"The endpoint returned HTTP {status}."
        response = AuthorityResponse(status, None) if status else None
        if status and 200 <= status < 300:
            return FinalResult("accepted", response=response)
        if status == 410 or age > MAX_DELIVERY_AGE:
            return FinalResult("rejected", (Diagnostic("NOT_DELIVERED", message),), response=response)
        return AttemptFailure(FailureKind.OUTAGE, message, False, response, retry_after=age / 4)


def build_signed_headers(secret: str, message_id: str, now: datetime, body: bytes) -> dict[str, str]:
    return {
        "Content-Type": "application/json",
        "webhook-id": message_id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": Webhook(secret).sign(message_id, now, body),
    }

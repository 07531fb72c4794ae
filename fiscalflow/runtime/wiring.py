"""The composition root: builds the services on any store and publisher."""

from collections.abc import Mapping
from datetime import UTC, datetime
from random import Random
from types import MappingProxyType
from uuid import UUID

from adapters.authority_clock import AuthorityClock
from adapters.authority_urls import AuthorityUrls
from adapters.russia.atol import AtolClient
from adapters.russia.atol_route import AtolRoute
from adapters.russia.ofd import OfdClient
from adapters.russia.register_route import RegisterRoute
from adapters.spreadsheets.upload_reader import UploadReader
from adapters.transport import Transport
from adapters.webhook_route import WebhookRoute
from adapters.zatca.client import ZatcaClient
from adapters.zatca.edge_unit_route import EdgeUnitRoute, has_reported_result
from adapters.zatca.routes import Phase1Route, Phase2Route
from domain.rate_limiter import RateLimiter
from domain.zatca import invoice_document
from fiscalflow.runtime.settings import Settings
from fiscalflow.runtime.shared_state import SharedState
from handlers.context import WorkflowContext
from handlers.ports import Clock, Publisher, Route, Store
from handlers.write_pacer import WritePacer
from projections.document_kind import DocumentKinds
from projections.kinds.invoice import InvoiceKind
from projections.kinds.receipt import ReceiptKind
from projections.kinds.webhook import WebhookKind
from services import receipts, webhooks
from services.accounts import AccountRepository
from services.container import Services
from services.documents import DocumentService
from services.lost_interval import LostInterval, LostIntervalRoute
from services.metrics import PrometheusMetrics
from services.references.route import ReferenceCheckingRoute
from services.summaries import build_summary_by_size

KINDS: DocumentKinds = MappingProxyType(
    {"invoice": InvoiceKind(), "receipt": ReceiptKind(), webhooks.KIND: WebhookKind()}
)
"""The kinds with which every store is opened. Their routes are in `build_services`."""


def utc_now() -> datetime:
    return datetime.now(UTC)


def create_zatca_client(settings: Settings, transport: Transport) -> ZatcaClient:
    return ZatcaClient(transport, AuthorityUrls(settings.simulator), settings.call_timeout_seconds)


def build_services(
    settings: Settings,
    store: Store,
    publisher: Publisher,
    transport: Transport,
    master_key: bytes,
    *,
    is_single_worker: bool,
    shared_state: SharedState | None = None,
    clock: Clock = utc_now,
    random: Random | None = None,
    extra_routes: Mapping[str, Route] | None = None,
) -> Services:
    """Build the services. `extra_routes` serve the kinds that `store` has in addition to `KINDS`.

    Each of a host's several workers passes `shared_state`, and must then register its ID in it.
    """
    rng = random or Random()
    is_single_host = is_single_worker or shared_state is not None

    def generate_uuid() -> UUID:
        return UUID(int=rng.getrandbits(128), version=4)

    accounts = AccountRepository(store.records, master_key, clock, is_single_host=is_single_host)
    client_arguments = (transport, AuthorityUrls(settings.simulator), settings.call_timeout_seconds, clock)
    zatca_clock, atol_clock = (
        AuthorityClock(transport, AuthorityUrls(settings.simulator), "zatca"),
        AuthorityClock(transport, AuthorityUrls(settings.simulator), "atol"),
    )
    phase2_route = Phase2Route(accounts, create_zatca_client(settings, transport), generate_uuid, zatca_clock)
    poll_times = shared_state.poll_times if shared_state else dict[str, float]()
    atol_route = AtolRoute(accounts, AtolClient(*client_arguments), store, atol_clock, poll_times)
    lost_interval = LostInterval(store.records, clock)
    routes: Mapping[str, Route] = {
        invoice_document.ROUTES["PHASE_1"]: ReferenceCheckingRoute(Phase1Route(accounts), store),
        invoice_document.ROUTES["PHASE_2"]: LostIntervalRoute(
            ReferenceCheckingRoute(phase2_route, store), lost_interval
        ),
        invoice_document.EDGE_UNIT_ROUTE: LostIntervalRoute(
            ReferenceCheckingRoute(EdgeUnitRoute(phase2_route, store.records), store),
            lost_interval,
            is_deduplicated=True,
            has_known_result=has_reported_result,
        ),
        receipts.ROUTES["register"]: RegisterRoute(accounts, OfdClient(*client_arguments), store),
        receipts.ROUTES["cloud"]: LostIntervalRoute(atol_route, lost_interval, is_deduplicated=True),
        webhooks.ROUTE: WebhookRoute(accounts, transport, clock, settings.webhook_networks),
        **(extra_routes or {}),
    }
    worker_id = generate_uuid().hex[:16]
    context = WorkflowContext(
        store=store,
        publisher=publisher,
        routes=routes,
        webhooks=webhooks.WebhookDeliveryBuilder(accounts, store.kinds, clock),
        metrics=PrometheusMetrics(),
        policy=settings,
        clock=clock,
        random=rng,
        worker=worker_id,
        is_single_host=is_single_host,
        is_worker_dead=lambda other_id: is_single_worker and other_id != worker_id,
        summary_builder=build_summary_by_size,
    )
    if shared_state:
        context.is_worker_dead = shared_state.is_worker_dead
        context.outage_times = shared_state.outage_times
        context.write_pacer = WritePacer(shared_state.write_times, shared_state.worker_count)
    rate_limiter = RateLimiter(shared_state.request_times if shared_state else None)
    return Services(
        DocumentService(context),
        accounts,
        settings.simulator,
        rate_limiter,
        UploadReader(),
        {"zatca": zatca_clock.try_fetch_time, "atol": atol_clock.try_fetch_time},
    )

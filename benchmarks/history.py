"""Fills a sandbox store with a month of documents, through the real adapters in one bulk transaction.

90% of the documents are receipts from 300 shops, and 10% are signed invoices. 4% are unfinished: rejected,
retrying, in doubt or unsigned. A few other categories have a fixed count, so that an action does the same
work at any store size. No projections are written: `fiscalflow rebuild` creates them.
"""

import json
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing
from datetime import UTC, datetime, timedelta
from hashlib import md5
from pathlib import Path
from typing import Any, cast
from uuid import UUID

from msgspec import Raw
from msgspec.structs import replace

from adapters.sqlite.database import Database
from adapters.sqlite.store import create_sqlite_store
from benchmarks import work
from domain.diagnostics import Diagnostic
from domain.edge_protocol import Heartbeat, Upload
from domain.russia import ShopSettings
from domain.workflow import decisions, events
from domain.workflow.document import fold_commits
from domain.workflow.events import AuthorityResponse, Commit, RequestDiscovered
from domain.workflow.results import FinalResult
from domain.zatca.request import parse_invoice_request
from fiscalflow.cli.common.store_factory import open_services
from fiscalflow.runtime.wiring import KINDS
from handlers.ports import ChainEntry, IntakeRow, Route, RowStatus, SignCallback, Store
from services import receipts
from services.accounts import ApiKey
from services.invoices import build_invoice_event
from services.shops import record_heartbeat

SHOP_COUNT = 300
PERIOD = timedelta(days=30)
FAR_FUTURE = datetime(2099, 1, 1, tzinfo=UTC)
BUYER_NAMES = ("Al Noor Trading Company", "مؤسسة الأفق للتجارة", "Red Sea Marine Services")

ACCEPTED, UNSIGNED, RETRYING, IN_DOUBT, REJECTED = 0, 1, 10, 20, 30
"""Categories by document number modulo 100. A multiple of ten is an invoice."""
ONLINE_REJECTED, ONLINE_IN_DOUBT, KIOSK = 2, 3, 4
"""Categories that apply only to the 100 numbers from `sample_document_numbers`."""

_DISTINCT_SALE_COUNT = 997
_REJECTION = FinalResult("rejected", (Diagnostic("32", "The cloud register refused it."),))


def sample_document_numbers(document_count: int, remainder: int) -> range:
    """Return 100 evenly spaced document numbers that equal `remainder` modulo 100."""
    return range(remainder, document_count, max(100, document_count // 10_000 * 100))[:100]


def derive_receipt_id(number: int) -> str:
    return str(UUID(bytes=md5(b"%d" % number).digest()))


class _BulkLoadDatabase:
    """Replaces `Database` with a single transaction that has no journal."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def read(self, sql: str, parameters: Sequence[object] = ()) -> list[Any]:
        return self._connection.execute(sql, parameters).fetchall()

    async def write(self, write: Callable[[sqlite3.Connection], Any]) -> Any:
        return write(self._connection)

    async def execute(self, sql: str, parameters: Sequence[object] = ()) -> int:
        return self._connection.execute(sql, parameters).rowcount


async def fill_store(directory: Path, secret: str, document_count: int, now: datetime) -> None:
    async with open_services(directory) as services:
        key = await services.accounts.keys.authenticate(secret)
        if key is None:
            raise LookupError("The sandbox's API key failed authentication.")
        await services.accounts.list_units(key.tenant, key.environment)
        route = services.documents.context.routes["zatca.phase2"]
        temporary_path = directory / "filling.db"
        with (
            closing(sqlite3.connect(directory / "fiscalflow.db")) as source,
            closing(sqlite3.connect(temporary_path, isolation_level=None)) as connection,
        ):
            source.backup(connection)
            connection.executescript("PRAGMA journal_mode = OFF; PRAGMA cache_size = -2000000; BEGIN")
            await _HistoryGenerator(
                create_sqlite_store(cast(Database, _BulkLoadDatabase(connection)), KINDS), key, route
            ).generate_documents(document_count, now)
            connection.execute("COMMIT")
    temporary_path.replace(directory / "fiscalflow.db")


class _HistoryGenerator:
    def __init__(self, store: Store, key: ApiKey, route: Route) -> None:
        self._store, self._key, self._route = store, key, route
        self._sales: dict[int, RequestDiscovered] = {}

    async def generate_documents(self, document_count: int, now: datetime) -> None:
        online_results = dict.fromkeys(sample_document_numbers(document_count, ONLINE_REJECTED), _REJECTION)
        online_results |= dict.fromkeys(
            sample_document_numbers(document_count, ONLINE_IN_DOUBT), decisions.IN_DOUBT_RESULT
        )
        kiosk_numbers = sample_document_numbers(document_count, KIOSK)[::10]
        for number in range(document_count):
            timestamp = now - PERIOD * (1 - number / document_count)
            if number % 10 == 0:
                id, commits = await self._build_invoice(number, timestamp)
            elif number in online_results:
                id, commits = self._build_online_sale(number, timestamp, online_results[number])
            else:
                shop = "kiosk" if number in kiosk_numbers else f"shop-{number // 10 % SHOP_COUNT}"
                id, commits = self._build_receipt(number, timestamp, shop)
            for version, commit in enumerate(commits, 1):
                await self._store.streams.append_commit(id, version, commit)
            document = fold_commits(id, commits)
            status = RowStatus.PASS if document.status == "CLEARED" else RowStatus.FAIL
            row = IntakeRow(
                self._key.tenant, id, document.origin.content.digest, status, None, len(commits), None
            )
            # Never due, so that the server does not modify the store during measurement.
            unprocessed_row = replace(row, status=RowStatus.UNPROCESSED, lease_until=FAR_FUTURE)
            await self._store.intake.add_row(row if document.current.completed else unprocessed_row)
        for number in range(SHOP_COUNT):
            heartbeat = Heartbeat(
                installation=UUID(int=number),
                sent_at=now,
                last_sequence=0,
                synced_through=0,
                backlog=0,
                dead_letters=0,
                health="healthy",
                register="ready",
            )
            await record_heartbeat(
                self._store.records, replace(self._key, device=f"shop-{number}"), heartbeat, now
            )

    def _build_online_sale(
        self, number: int, timestamp: datetime, final_result: FinalResult
    ) -> tuple[str, list[Commit]]:
        sale = json.dumps(work.build_sale(number))
        id, request, _ = receipts.build_online_receipt(
            self._key, derive_receipt_id(number), sale, ShopSettings(), timestamp
        )
        return id, [
            [request],
            _build_terminal_commit(decisions.build_terminal_event(1, final_result, timestamp)),
        ]

    def _build_receipt(self, number: int, timestamp: datetime, shop: str) -> tuple[str, list[Commit]]:
        receipt_id, sale_index = derive_receipt_id(number), number % _DISTINCT_SALE_COUNT
        if sale_index not in self._sales:
            sale = Raw(json.dumps(work.build_sale(sale_index)))
            upload = Upload(
                receipt_id=UUID(int=0), sequence=1, sold_at=timestamp, hlc="0", signer="register", sale=sale
            )
            self._sales[sale_index] = receipts.build_uploaded_receipt(
                self._key, UUID(int=0), upload, timestamp
            )[1]
        template = self._sales[sale_index]
        metadata = template.content.metadata | {"device": shop, "sequence": number}
        content = replace(
            template.content,
            number=receipt_id,
            issued_at=timestamp.astimezone(receipts.MOSCOW),
            metadata=metadata,
        )
        id, request = (
            receipts.derive_receipt_document_id(self._key, receipt_id),
            replace(template, at=timestamp, content=content),
        )
        if number % 100 == UNSIGNED:
            return id, [[request]]
        fiscal_doc = {
            "fiscal_doc_number": number,
            "fiscal_sign": str(2840555000 + number),
            "fiscal_datetime": content.issued_at.isoformat()[:19],
            "fn_number": "9999078900000001",
            "rn_kkt": "0000000001012345",
            "inn": "1234567894",
            "shift_number": 1,
            "receipt_number": number,
            "total": metadata["total"],
            "qr_code_data": (
                f"t={timestamp:%Y%m%dT%H%M}&s={metadata['total']}&fn=9999078900000001&i={number}&n=1"
            ),
        }
        return id, [
            [
                request,
                events.InputReceived(
                    at=timestamp, metadata={"fiscal_doc": fiscal_doc, "ofd_acknowledged": True}
                ),
            ],
            [
                events.SubmissionPrepared(at=timestamp, payload="", account=None),
                events.JobSubmitted(at=timestamp, delivery=None, job=f"9999078900000001/{number}"),
                events.PollRequested(at=timestamp, due_at=timestamp),
            ],
            _build_terminal_commit(
                events.JobTerminal(
                    at=timestamp, revision=1, outcome="accepted", metadata={"confirmed_by": "register"}
                )
            ),
        ]

    async def _build_invoice(self, number: int, timestamp: datetime) -> tuple[str, list[Commit]]:
        fields = {
            "invoice_date": timestamp.isoformat(),
            "buyer_name": BUYER_NAMES[number // 10 % len(BUYER_NAMES)],
        }
        text = json.dumps(work.build_invoice(number) | fields)
        _cached_request = parse_invoice_request(text)  # Keeps the request in the weak parse cache.
        id, request = build_invoice_event(self._key, text, timestamp)
        first_commit: Commit = [request]

        async def append_entry(chain: str, sign: SignCallback) -> ChainEntry:
            first_commit.append(events.ChainPinned(at=timestamp, chain=chain, floor=number // 10))
            return await self._store.chains.get_or_append(chain, number // 10, id, 1, sign)

        prepared = await self._route.prepare_submission(
            fold_commits(id, [first_commit]), timestamp, append_entry
        )
        if not isinstance(prepared, events.SubmissionPrepared):
            raise ValueError(f"Invoice {number} was not signed: {prepared}")
        delivery_started = events.DeliveryStarted(
            at=timestamp,
            delivery=1,
            worker="filler",
            lease_until=timestamp,
            resend_until=timestamp + timedelta(hours=23),
        )
        return id, [first_commit, [prepared, delivery_started], _build_result_commit(number % 100, timestamp)]


def _build_result_commit(remainder: int, timestamp: datetime) -> Commit:
    if remainder == RETRYING:
        return [
            events.AttemptFailed(
                at=timestamp,
                delivery=1,
                message="HTTP 429: ZATCA is throttling requests.",
                may_have_arrived=False,
                spends_attempt=False,
                next_attempt_at=FAR_FUTURE,
                response=AuthorityResponse(429, ""),
            )
        ]
    if remainder == IN_DOUBT:
        return _build_terminal_commit(decisions.build_terminal_event(1, decisions.IN_DOUBT_RESULT, timestamp))
    terminal_event = events.JobTerminal(
        at=timestamp,
        revision=1,
        outcome="accepted",
        metadata={"authority_status": "REPORTED"},
        response=AuthorityResponse(
            200, {"reportingStatus": "REPORTED", "validationResults": {"status": "PASS"}}
        ),
    )
    if remainder == REJECTED:
        error = Diagnostic("BR-KSA-37", "The seller's building number must have four digits.")
        terminal_event = replace(
            terminal_event,
            outcome="rejected",
            metadata={},
            errors=(error,),
            response=AuthorityResponse(400, ""),
        )
    return [events.JobSubmitted(at=timestamp, delivery=1), *_build_terminal_commit(terminal_event)]


def _build_terminal_commit(terminal_event: events.JobTerminal) -> Commit:
    return [terminal_event, events.RequestCompleted(at=terminal_event.at, outcome=terminal_event.outcome)]

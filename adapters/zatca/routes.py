"""The routes of a Saudi invoice: Phase 2 is signed and sent to ZATCA, and Phase 1 only gets a QR code."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from uuid import UUID

from msgspec.structs import replace

from adapters.authority_clock import AuthorityClock
from adapters.authority_urls import NoAuthorityUrlError
from adapters.transport import HttpResponse, TransportError
from adapters.zatca.client import CLEARANCE_PATH, REPORTING_PATH, ZatcaClient, build_document_body
from adapters.zatca.expiry_log import ExpiryLogger
from adapters.zatca.responses import classify_resend_result, interpret_response, is_clearance_disabled
from adapters.zatca.units import build_unit_rejection, find_sending_unit, find_successor, select_unit
from domain.workflow.document import Document, Revision
from domain.workflow.events import SubmissionPrepared
from domain.workflow.results import AttemptFailure, FailureKind, FinalResult, RouteResult
from domain.zatca.metadata import read_invoice_metadata, read_signature_metadata
from domain.zatca.preparation import prepare_invoice, prepare_phase1_invoice
from domain.zatca.request import InvoiceRequest, parse_invoice_request
from domain.zatca.signing import FIRST_PIH
from domain.zatca.unit import Unit
from domain.zatca.unit_checks import check_certificate
from domain.zatca.verification import extract_qr
from handlers.ports import AppendEntry, ChainEntry
from services.accounts import AccountRepository
from services.cpu_pool import MAX_INLINE_LENGTH, run_by_size, run_cpu_bound

type _Prepare[T] = Callable[[Revision, InvoiceRequest, Unit, datetime], T]


class _UnitRetiredError(Exception):
    """Raised when signing: a backup may contain an invoice that is pinned to a chain but has no entry yet."""


@dataclass(frozen=True)
class Phase1Route:
    accounts: AccountRepository
    resend_window = None

    async def prepare_submission(
        self, document: Document, now: datetime, append_entry: AppendEntry
    ) -> SubmissionPrepared | FinalResult:
        request = await _parse_header(document)
        unit = await select_unit(self.accounts, document, request.unit)
        if isinstance(unit, FinalResult):
            return unit
        return await _run_preparation(prepare_phase1_invoice, document, unit, now)

    async def submit_document(self, document: Document) -> RouteResult:
        return FinalResult("accepted")


@dataclass(frozen=True)
class Phase2Route:
    accounts: AccountRepository
    client: ZatcaClient
    new_uuid: Callable[[], UUID]
    authority_clock: AuthorityClock
    expiry_logger: ExpiryLogger = field(default_factory=ExpiryLogger)
    # ZATCA detects a duplicate hash for 24 hours. One hour is the margin for clock skew and slow calls.
    resend_window = timedelta(hours=23)

    async def prepare_submission(
        self, document: Document, now: datetime, append_entry: AppendEntry
    ) -> SubmissionPrepared | FinalResult:
        origin, revision = document.origin, document.current
        request = await _parse_header(document)
        unit: Unit | FinalResult
        if revision.pin:
            try:
                unit = await self.accounts.get_unit(origin.tenant, origin.environment, revision.pin.chain)
            except LookupError:
                return build_unit_rejection("UNIT_RETIRED", "Its unit was discarded by a restore. Retry it.")
        else:
            unit = await select_unit(
                self.accounts, document, request.unit, lambda unit: not check_certificate(unit, request, now)
            )
        if isinstance(unit, FinalResult):
            return unit
        self.expiry_logger.log_warning(unit, now)
        invoice = await _run_preparation(prepare_invoice, document, unit, now)
        if isinstance(invoice, FinalResult):
            return invoice
        uuid = str(self.new_uuid())

        def sign_entry(icv: int, previous_hash: str | None) -> ChainEntry:
            if unit.retired:
                raise _UnitRetiredError
            signed, metadata = invoice.sign_entry(uuid, icv, previous_hash or FIRST_PIH)
            return ChainEntry(icv, document.id, revision.number, signed.hash, signed.xml, metadata)

        try:
            entry = await append_entry(unit.id, sign_entry)
        except _UnitRetiredError:
            message = f"The chain of the unit {unit.name!r} ended when a backup was restored."
            return build_unit_rejection(
                "UNIT_RETIRED", f"{message} Onboard it again if you have not, then retry."
            )
        return invoice.build_event(entry.payload, entry.metadata)

    async def submit_document(self, document: Document) -> RouteResult:
        submission = document.current.submission
        if submission is None or submission.account is None:
            raise ValueError(f"Document {document.id} has no signed XML to send.")
        unit = await find_sending_unit(self.accounts, document, submission)
        if isinstance(unit, AttemptFailure):
            return unit
        # All calls together must end within the send's lease.
        deadline = asyncio.get_running_loop().time() + self.client.timeout_seconds
        if refusal := await self.authority_clock.check_resend(document, self.resend_window):
            return refusal
        result = await self._send_invoice(document, submission, unit, deadline)
        has_unconfirmed_send = len(document.current.unconfirmed_deliveries) > 1
        is_unauthorized = (
            isinstance(result, AttemptFailure) and result.response and result.response.status == 401
        )
        if not is_unauthorized or not (renewed_unit := await find_successor(self.accounts, unit)):
            return classify_resend_result(result, submission.warnings) if has_unconfirmed_send else result

        # A renewal may revoke the old credentials, so resend the same XML with the new ones.
        second_result = await self._send_invoice(document, submission, renewed_unit, deadline)
        first_may_have_arrived = isinstance(result, AttemptFailure) and result.may_have_arrived
        if isinstance(second_result, AttemptFailure):
            return replace(
                second_result, may_have_arrived=second_result.may_have_arrived or first_may_have_arrived
            )
        # Rejection of the old signature does not show whether an earlier send was booked.
        is_uncertain = has_unconfirmed_send or first_may_have_arrived
        is_rejected = isinstance(second_result, FinalResult) and second_result.outcome == "rejected"
        return result if is_uncertain and is_rejected else second_result

    async def _send_invoice(
        self, document: Document, submission: SubmissionPrepared, unit: Unit, deadline: float
    ) -> RouteResult:
        origin, clock = document.origin, asyncio.get_running_loop().time
        signature = read_signature_metadata(submission)
        body = build_document_body(submission.payload, signature.hash, signature.uuid)

        async def send(path: str, clearance_status: str) -> HttpResponse:
            headers, timeout_seconds = {"Clearance-Status": clearance_status}, max(deadline - clock(), 0.001)
            return await self.client.post(
                origin.environment, path, body, unit.credentials, headers, timeout_seconds
            )

        # The XML is sent as base64.
        interpret_result = partial(interpret_response, request_bytes=len(body["invoice"]) * 4 // 3)
        try:
            if read_invoice_metadata(document.current.content).subtype == "simplified":
                return interpret_result(await send(REPORTING_PATH, "0"), clearance=False)
            response = await send(CLEARANCE_PATH, "1")
            if not is_clearance_disabled(response):
                return interpret_result(response, clearance=True)
            return _add_local_qr(
                interpret_result(await send(REPORTING_PATH, "0"), clearance=False), submission.payload
            )
        except TransportError as error:
            return AttemptFailure(
                FailureKind.OUTAGE, f"No response from ZATCA: {error}.", error.may_have_arrived
            )
        except NoAuthorityUrlError as error:
            return AttemptFailure(FailureKind.ACCOUNT, str(error), False)


async def _parse_header(document: Document) -> InvoiceRequest:
    """Return the request for selecting its unit. A large one comes without its lines.

    While the caller holds a small one, it stays in the weak parse cache for `_run_preparation`.
    """
    text = document.current.content.request
    if len(text) <= MAX_INLINE_LENGTH:
        return parse_invoice_request(text)
    return await run_cpu_bound(document.origin.tenant, _parse_without_lines, text)


def _parse_without_lines(text: str) -> InvoiceRequest:
    request = parse_invoice_request(text)
    return request.model_copy(update={"line_items": [], "subtype": request.effective_subtype})


async def _run_preparation[T](prepare: _Prepare[T], document: Document, unit: Unit, now: datetime) -> T:
    tenant, revision = document.origin.tenant, document.current
    return await run_by_size(
        tenant, len(revision.content.request), _parse_and_prepare, prepare, revision, unit, now
    )


def _parse_and_prepare[T](prepare: _Prepare[T], revision: Revision, unit: Unit, now: datetime) -> T:
    return prepare(revision, parse_invoice_request(revision.content.request), unit, now)


def _add_local_qr(result: FinalResult | AttemptFailure, xml: str) -> RouteResult:
    """Add the QR of `xml` to an accepted result: with clearance disabled, the local signature is valid."""
    if isinstance(result, FinalResult) and result.outcome == "accepted":
        return replace(result, metadata=result.metadata | {"qr": extract_qr(xml.encode())})
    return result

"""Route for a sale without a register: ATOL Online signs it under an `external_id` that is stored first.

Receipt errors:
- `ATOL-TYPE-CODE`: ATOL Online's own error, such as `ATOL-agent-2003`.
- `ATOL_TOTAL_DIFFERS`: ATOL has a receipt with this ID and another total. The sale is in doubt.
- `ATOL_UNREADABLE`: ATOL reports that it is done, but the fiscal data cannot be parsed. It is in doubt.
- `NO_ATOL_ACCOUNT`: The tenant has no ATOL Online account. Run `fiscalflow account atol`, then retry.
- `RETRIED_EARLIER`: ATOL rejected the sale before a restore, and a lost retry may have booked it. It is in
  doubt.

Receipt warnings:
- `NO_BUYER_CONTACT`: An online sale was paid without cash and has no `buyer_contact`, which the law requires.
"""

from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import UNSET
from msgspec.structs import replace

from adapters.authority_clock import AuthorityClock
from adapters.russia.atol import AtolClient, get_error
from adapters.russia.atol_marking import (
    CHECK_TIMEOUT_CODE,
    is_marking_error,
    list_marking_errors,
    list_marking_warnings,
)
from adapters.russia.atol_receipt import (
    OPERATIONS,
    build_receipt_body,
    convert_to_correction_body,
    is_internet_payment,
)
from adapters.russia.session import catch_call_failures
from domain.diagnostics import Diagnostic
from domain.russia import FiscalDoc, SaleType, build_qr_text
from domain.russia.corrections import build_late_warning, is_late
from domain.russia.metadata import AtolMetadata, build_confirmation_metadata, read_receipt_metadata
from domain.russia.stored_sale import read_sale
from domain.timestamp_table import TimestampTable
from domain.workflow.document import Document
from domain.workflow.events import AuthorityResponse, SubmissionPrepared
from domain.workflow.results import (
    AttemptFailure,
    FailureKind,
    FinalResult,
    PendingJob,
    PollResult,
    PollSkipped,
    RouteResult,
)
from handlers.ports import AppendEntry, JobRoute, Store
from services.accounts import AccountRepository, AtolAccount
from services.lost_interval import read_interval_end
from services.prepayments import find_settled_prepayments

_NO_ACCOUNT = Diagnostic("NO_ATOL_ACCOUNT", "The tenant has no ATOL Online account. Add one, then retry.")
_UNREADABLE_REPORT = Diagnostic(
    "ATOL_UNREADABLE", "ATOL reports status done, but the fiscal data cannot be parsed."
)
_REJECTED_IN_LOST_HISTORY = Diagnostic(
    "RETRIED_EARLIER",
    "ATOL rejected this sale before the store lost it, and a retry may have booked it since."
    " Decide that it is not booked to retry it: ATOL then returns that receipt, if there is one.",
)
_NO_BUYER_CONTACT = Diagnostic(
    "NO_BUYER_CONTACT",
    "The law requires sending the buyer the receipt of an online payment. Give a phone number or email.",
    "buyer_contact",
)

_DUPLICATE_ID_CODE = 33
_UNKNOWN_UUID_CODE = 30
_INVALID_REQUEST_CODES = (13, 31, 32, 40)
_UNUSED_ID_CODES = (31, 32)
_NO_MARKING_MODULE_CODE = 42
_NO_REGISTER_CODES = (_NO_MARKING_MODULE_CODE, 56)
# Excludes agent error 2004, which is a register failure.
_AGENT_REJECTION_CODES = (2003, 2006, 2007, 2009)


@dataclass(frozen=True)
class AtolRoute(JobRoute):
    accounts: AccountRepository
    client: AtolClient
    store: Store
    authority_clock: AuthorityClock | None = None
    last_poll_times: TimestampTable = field(default_factory=dict[str, float])
    # ATOL keeps a report for 30 days or more. Deduplication after that is not documented.
    resend_window = timedelta(days=29)

    async def prepare_submission(
        self, document: Document, now: datetime, append_entry: AppendEntry
    ) -> SubmissionPrepared | FinalResult:
        origin, revision = document.origin, document.current
        account = await self.accounts.get_account(AtolAccount, origin.tenant, origin.environment)
        if account is None:
            return FinalResult("rejected", (_NO_ACCOUNT,))
        external_id = _derive_external_id(document)
        sale, sold_at = read_sale(document), revision.content.issued_at
        is_online = read_receipt_metadata(revision.content).device is None
        prepayments = await find_settled_prepayments(self.store, origin, sale)
        needs_contact = not (sale.buyer_contact or sale.correction) and is_internet_payment(
            sale, is_online=is_online
        )
        metadata = AtolMetadata(
            external_id, account.group, account.inn, None if sale.correction else sold_at.date()
        )
        return SubmissionPrepared(
            at=now,
            payload=build_receipt_body(sale, account, external_id, sold_at, is_online=is_online),
            account=f"atol:{origin.tenant}:{origin.environment}",
            metadata=msgspec.to_builtins(metadata) | prepayments.metadata,
            warnings=(*prepayments.warnings, _NO_BUYER_CONTACT) if needs_contact else prepayments.warnings,
        )

    async def submit_document(self, document: Document) -> RouteResult:
        account, submission = await self._load_account_and_submission(document)
        if self.authority_clock and (
            refusal := await self.authority_clock.check_resend(document, self.resend_window)
        ):
            return refusal
        sale_type, body = read_receipt_metadata(document.current.content).type, submission.payload
        if base_date := _find_late_base_date(document, submission):
            sale_type, body = sale_type.as_correction(), convert_to_correction_body(body, base_date)
        call = self.client.register_receipt(document.origin.environment, account, OPERATIONS[sale_type], body)
        response = await catch_call_failures("ATOL", call)
        if isinstance(response, AttemptFailure):
            return response
        uuid, error = response.body.get("uuid"), get_error(response)
        # ATOL's schema makes `status` optional. `timestamp` and a null `error` then identify its response.
        is_waiting = response.body.get("status") == "wait" or response.body.keys() >= {"timestamp", "error"}
        is_queued = response.status == 200 and is_waiting and not response.body.get("error")
        is_registered = error.get("code") == _DUPLICATE_ID_CODE or is_queued
        if is_registered and isinstance(uuid, str) and uuid:
            return PendingJob(uuid, timedelta(seconds=account.first_poll_seconds), is_duplicate=not is_queued)
        if error.get("code") == _DUPLICATE_ID_CODE:
            return FinalResult("in_doubt", (_build_diagnostic(error),), response=response)
        # After a lost response, only _UNUSED_ID_CODES prove that the earlier send was not registered.
        rejection_codes = (
            _UNUSED_ID_CODES if len(document.current.unconfirmed_deliveries) > 1 else _INVALID_REQUEST_CODES
        )
        if response.status == 400 and error.get("code") in rejection_codes:
            return FinalResult("rejected", (_build_diagnostic(error),), response=response)
        if error.get("code") == _NO_MARKING_MODULE_CODE and _has_marking(document):
            # The group can still sign unmarked sales, so the account is not paused.
            diagnostic = _build_diagnostic(error)
            if len(document.current.unconfirmed_deliveries) > 1:
                return AttemptFailure(FailureKind.RETRYABLE, diagnostic.message, False, response)
            return FinalResult("rejected", (diagnostic,), response=response)
        return _classify_failure(response)

    async def poll_job(self, document: Document, job: str) -> PollResult:
        account, submission = await self._load_account_and_submission(document)
        if not self._try_acquire_poll_slot(account):
            return PollSkipped()
        response = await catch_call_failures(
            "ATOL", self.client.fetch_report(document.origin.environment, account, job)
        )
        if isinstance(response, AttemptFailure):
            return response
        status, error = response.body.get("status"), get_error(response)
        # A gateway's JSON may have a `status` too.
        if not (error or "payload" in response.body or response.body.get("uuid") == job):
            return _classify_failure(response)
        if response.status == 200 and status == "done":
            return _read_signed_report(document, submission, response)
        if response.status == 200 and status == "fail":
            result = _read_failed_report(document, response)
            # After a timeout the next revision follows by itself, and finds the receipt if there is one.
            is_final_rejection = result.outcome == "rejected" and not result.retry_as_new_revision
            if is_final_rejection and await self._is_from_lost_history(document):
                return FinalResult("in_doubt", (_REJECTED_IN_LOST_HISTORY, *result.errors), response=response)
            return result
        if error.get("code") == _UNKNOWN_UUID_CODE:
            return FinalResult("in_doubt", (_build_diagnostic(error),), response=response)
        return PendingJob(job) if response.status == 200 and status == "wait" else _classify_failure(response)

    async def _is_from_lost_history(self, document: Document) -> bool:
        """Return whether the job may have been registered by a store that was lost."""
        job = document.current.job
        if not (job and job.is_duplicate):
            return False
        if len(document.current.unconfirmed_deliveries) == 1:
            return True  # No stored send can have registered it.
        restored_at = await read_interval_end(self.store.records)
        return restored_at is not None and job.at - restored_at < self.resend_window

    async def _load_account_and_submission(
        self, document: Document
    ) -> tuple[AtolAccount, SubmissionPrepared]:
        """Load the account, with the group that the submission was prepared for.

        `external_id` is unique only within a group, so a resend to another group would sign twice.
        """
        origin, submission = document.origin, document.current.submission
        account = await self.accounts.get_account(AtolAccount, origin.tenant, origin.environment)
        if account is None or submission is None:
            raise LookupError(_NO_ACCOUNT.message)
        return replace(
            account, group=msgspec.convert(submission.metadata, AtolMetadata).atol_group
        ), submission

    def _try_acquire_poll_slot(self, account: AtolAccount) -> bool:
        if account.reports_per_second is None:
            return True
        now, last_poll_at = self.client.clock().timestamp(), self.last_poll_times.get(account.group, 0)
        if abs(now - last_poll_at) < 1 / account.reports_per_second:
            return False
        self.last_poll_times[account.group] = now
        return True


def _derive_external_id(document: Document) -> str:
    """Return the ID after the last one that ATOL has registered for `document`.

    IDs have no gaps, so after a restore a resent sale meets each earlier job before it can create another.
    """
    next_index = 1
    for revision in document.revisions[:-1]:
        if revision.submission:
            external_id = msgspec.convert(revision.submission.metadata, AtolMetadata).external_id
            next_index = int(external_id.rpartition("-")[2]) + (revision.job is not None)
    return f"{document.id}-{next_index}"


def _has_marking(document: Document) -> bool:
    return any(item.marking for item in read_sale(document).items)


def _find_late_base_date(document: Document, submission: SubmissionPrepared) -> date | None:
    """Return the sale's date if it must be signed as a correction, or None.

    The first send that may have arrived decides, so that every resend has the same body.
    """
    revision = document.current
    first_sent_at = min((started.at for started in revision.unconfirmed_deliveries.values()), default=None)
    if first_sent_at and is_late(revision.content.issued_at, first_sent_at):
        return msgspec.convert(submission.metadata, AtolMetadata).late_base_date
    return None


def _read_signed_report(
    document: Document, submission: SubmissionPrepared, response: AuthorityResponse
) -> FinalResult:
    sale_type, warnings = read_receipt_metadata(document.current.content).type, []
    if base_date := _find_late_base_date(document, submission):
        sale_type = sale_type.as_correction()
        warnings.append(build_late_warning(base_date))
    try:
        payload = response.body["payload"]
        inn = msgspec.convert(submission.metadata, AtolMetadata).inn
        fiscal_doc = _parse_fiscal_doc(payload, inn, sale_type)
    except LookupError, TypeError, ValueError, ArithmeticError:
        return FinalResult("in_doubt", (_UNREADABLE_REPORT,), response=response)
    if fiscal_doc.total != (total := Decimal(read_receipt_metadata(document.current.content).total)):
        message = (
            f"ATOL signed fiscal document {fiscal_doc.fiscal_doc_number} for {fiscal_doc.total} under this"
            f" sale's ID, but its total is {total}."
            " The key may have been used for another sale before a restore."
        )
        return FinalResult("in_doubt", (Diagnostic("ATOL_TOTAL_DIFFERS", message),), response=response)
    if "marks_result" in payload:
        warnings += list_marking_warnings(payload, read_sale(document))
    metadata = build_confirmation_metadata("atol", fiscal_doc)
    return FinalResult("accepted", warnings=tuple(warnings), metadata=metadata, response=response)


def _read_failed_report(document: Document, response: AuthorityResponse) -> FinalResult:
    error = get_error(response)
    error_type, code, errors = error.get("type"), error.get("code"), [_build_diagnostic(error)]
    is_marking_failure = is_marking_error(error) and _has_marking(document)
    is_timeout = error_type == "timeout" or (is_marking_failure and code == CHECK_TIMEOUT_CODE)
    if is_marking_failure and not is_timeout:
        errors = list_marking_errors(error, read_sale(document)) + errors
    # Any other register failure may have occurred after signing.
    is_unsigned = (
        is_timeout or is_marking_failure or (error_type == "agent" and code in _AGENT_REJECTION_CODES)
    )
    return FinalResult(
        "rejected" if is_unsigned else "in_doubt",
        tuple(errors),
        response=response,
        retry_as_new_revision=is_timeout,
    )


def _build_diagnostic(error: dict[str, Any]) -> Diagnostic:
    return Diagnostic(f"ATOL-{error.get('type', 'unknown')}-{error.get('code')}", str(error.get("text")))


def _classify_failure(response: AuthorityResponse) -> AttemptFailure:
    status, error = response.status, get_error(response)
    if not error:
        # Not from ATOL, so it does not count as an attempt, and the receipt may be registered.
        message = f"HTTP {status}: the response has no ATOL body. Check the account, and any proxy."
        return AttemptFailure(
            FailureKind.ACCOUNT if status in (401, 403) else FailureKind.OUTAGE, message, True, response
        )
    description = f"HTTP {status} from ATOL, error {error['code']}: {error['text']}"
    if status in (401, 403) or error.get("code") in _NO_REGISTER_CODES:
        return AttemptFailure(
            FailureKind.ACCOUNT, f"{description} Check the account and its registers.", False, response
        )
    failure_kind = FailureKind.OUTAGE if status == 429 or status >= 500 else FailureKind.RETRYABLE
    return AttemptFailure(failure_kind, description, status != 429, response)


def _parse_fiscal_doc(payload: dict[str, Any], inn: str, sale_type: SaleType) -> FiscalDoc:
    # The register's local time, without a time zone.
    signed_at = datetime.strptime(payload["receipt_datetime"], "%d.%m.%Y %H:%M:%S")  # noqa: DTZ007
    total, fn_number = Decimal(payload["total"]).quantize(Decimal("0.01")), str(payload["fn_number"])
    number, fiscal_sign = int(payload["fiscal_document_number"]), int(payload["fiscal_document_attribute"])
    return FiscalDoc(
        fiscal_doc_number=number,
        fiscal_sign=str(fiscal_sign),
        fiscal_datetime=signed_at,
        fn_number=fn_number,
        rn_kkt=str(payload["ecr_registration_number"]),
        inn=inn,
        shift_number=int(payload["shift_number"]),
        receipt_number=int(payload["fiscal_receipt_number"]),
        total=total,
        qr_code_data=build_qr_text(
            signed_at=signed_at,
            total=total,
            fn_number=fn_number,
            number=number,
            sign=fiscal_sign,
            sale_type=sale_type,
        ),
        is_correction=sale_type.is_correction or UNSET,
    )

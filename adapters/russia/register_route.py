"""Route for a sale that a shop's register signs. It only confirms the receipt, and never registers it.

Receipt errors:
- `DRIVE_REMOVED`: The fiscal drive was replaced before the OFD's acknowledgement was read. The receipt is in
  doubt: look for it at the OFD, then record the decision.
- `FNS_ERROR`: The tax service quarantined the receipt. Ask the OFD why.
- `OFD_DIFFERS`: The OFD has another fiscal sign, total or operation than the register returned.
- `REGISTER_REFUSED`: The shop's register refused the sale, or the shop dismissed it.
- `SIGNED_INN_DIFFERS`: The register belongs to another company. If the INN is the tenant's, add it with
  `fiscalflow account inn`, then retry.
- `SIGNED_TOTAL_DIFFERS`: The register signed another total than the sale's.

Receipt warnings:
- `FNS_WARNING`: The tax service accepted the receipt with a warning. Ask the OFD why.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property

import msgspec

from adapters.russia.ofd import OfdClient, OfdReceipt
from domain.diagnostics import Diagnostic
from domain.russia import FiscalDoc
from domain.russia.corrections import build_late_warning
from domain.russia.metadata import build_confirmation_metadata, read_receipt_inputs, read_receipt_metadata
from domain.russia.stored_sale import read_sale
from domain.workflow.document import Document
from domain.workflow.events import AuthorityResponse, SubmissionPrepared
from domain.workflow.results import AwaitsInput, FinalResult, PendingJob, RouteResult
from handlers.ports import AppendEntry, JobRoute, Store
from services.accounts import AccountRepository, OfdAccount
from services.poll_refusals import PollRefusalRecorder
from services.prepayments import find_settled_prepayments
from services.seller_inns import SellerInnCache

# The shop that took a prepayment may be offline when another shop uploads the sale that settles it.
PREPAYMENT_UPLOAD_TIMEOUT = timedelta(days=1)

_DRIVE_REMOVED = FinalResult(
    "in_doubt",
    (
        Diagnostic(
            "DRIVE_REMOVED",
            "The receipt is signed, but its fiscal drive was removed before the OFD's acknowledgement "
            "was read. Check whether the OFD has it, then record the decision.",
        ),
    ),
)


@dataclass(frozen=True)
class RegisterRoute(JobRoute):
    accounts: AccountRepository
    ofd: OfdClient
    store: Store
    resend_window = None

    @cached_property
    def _seller_inn_cache(self) -> SellerInnCache:
        return SellerInnCache(self.store.records, self.accounts)

    @cached_property
    def _refusal_recorder(self) -> PollRefusalRecorder:
        return PollRefusalRecorder(self.store.records, self.ofd.clock)

    async def prepare_submission(
        self, document: Document, now: datetime, append_entry: AppendEntry
    ) -> SubmissionPrepared | FinalResult | AwaitsInput:
        inputs = read_receipt_inputs(document)
        fiscal_doc, rejection_reason = inputs.fiscal_doc, inputs.rejection_reason
        if fiscal_doc is None:
            return (
                _build_rejection("REGISTER_REFUSED", rejection_reason) if rejection_reason else AwaitsInput()
            )
        origin, sale, signed_inn = document.origin, read_sale(document), fiscal_doc.inn.strip()
        if fiscal_doc.total != sale.total:
            return _build_rejection(
                "SIGNED_TOTAL_DIFFERS", f"The register signed {fiscal_doc.total} for a sale of {sale.total}."
            )
        device = read_receipt_metadata(origin.content).device
        inns = await self._seller_inn_cache.get_or_bind_inns(
            origin.tenant, origin.environment, signed_inn, now, device
        )
        if signed_inn not in inns:
            return _build_rejection(
                "SIGNED_INN_DIFFERS",
                f"The register signed under INN {signed_inn}, and this shop has {', '.join(sorted(inns))}. "
                "If that INN is the tenant's too, list every INN with `fiscalflow account inn`, then retry.",
            )
        prepayments = await find_settled_prepayments(self.store, origin, sale)
        if prepayments.needs_missing_receipt and now - origin.at < PREPAYMENT_UPLOAD_TIMEOUT:
            return AwaitsInput()
        warnings = prepayments.warnings
        if fiscal_doc.is_correction and not sale.correction:
            warnings += (build_late_warning(document.current.content.issued_at.date()),)
        return SubmissionPrepared(
            at=now, payload="", account=None, metadata=prepayments.metadata, warnings=warnings
        )

    async def submit_document(self, document: Document) -> RouteResult:
        """Return a pending job without sending: the register delivers the receipt to the OFD."""
        fiscal_doc = _get_fiscal_doc(document)
        return PendingJob(f"{fiscal_doc.fn_number}/{fiscal_doc.fiscal_doc_number}")

    async def poll_job(self, document: Document, job: str) -> RouteResult:
        result = await self._fetch_confirmation(document, job)
        await self._refusal_recorder.record_result(document, result)
        return result

    async def _fetch_confirmation(self, document: Document, job: str) -> RouteResult:
        origin = document.origin
        account = await self.accounts.get_account(OfdAccount, origin.tenant, origin.environment)
        if account is None:
            inputs = read_receipt_inputs(document)
            if inputs.ofd_acknowledged:
                return FinalResult("accepted", metadata=build_confirmation_metadata("register"))
            return _DRIVE_REMOVED if inputs.drive_removed else PendingJob(job)
        ofd_receipt = await self.ofd.find_receipt(origin.environment, account, _get_fiscal_doc(document))
        if not isinstance(ofd_receipt, OfdReceipt):
            return ofd_receipt or PendingJob(job)
        return (
            PendingJob(job)
            if ofd_receipt.fns_flc_status == "WAITING"
            else _compare_with_ofd(document, ofd_receipt)
        )


def _compare_with_ofd(document: Document, ofd_receipt: OfdReceipt) -> FinalResult:
    fiscal_doc, sale_type = _get_fiscal_doc(document), read_sale(document).type
    response = AuthorityResponse(200, msgspec.to_builtins(ofd_receipt))
    register_values = (fiscal_doc.fiscal_sign.lstrip("0"), fiscal_doc.total, sale_type.code)
    ofd_values = (
        ofd_receipt.fiscal_sign.lstrip("0"),
        ofd_receipt.ticket.total_sum,
        ofd_receipt.ticket.operation_type,
    )
    if register_values != ofd_values:
        template = "sign {}, total {} and operation {}"
        message = (
            f"The OFD has {template.format(*ofd_values)}; "
            f"the register returned {template.format(*register_values)}."
        )
        return _build_rejection("OFD_DIFFERS", message, response)
    if (sale_type.is_correction or fiscal_doc.is_correction) and ofd_receipt.is_ordinary_receipt:
        return _build_rejection("OFD_DIFFERS", "The OFD has an ordinary receipt, not a correction.", response)
    if ofd_receipt.fns_flc_status == "ERROR":
        return _build_rejection(
            "FNS_ERROR", "The tax service quarantined the receipt. Ask the OFD why.", response
        )
    warning = Diagnostic(
        "FNS_WARNING", "The tax service accepted the receipt with a warning. Ask the OFD why."
    )
    warnings = (warning,) if ofd_receipt.fns_flc_status == "WARNING" else ()
    return FinalResult(
        "accepted", warnings=warnings, metadata=build_confirmation_metadata("ofd"), response=response
    )


def _get_fiscal_doc(document: Document) -> FiscalDoc:
    if fiscal_doc := read_receipt_inputs(document).fiscal_doc:
        return fiscal_doc
    raise LookupError(f"Receipt {document.id} has no fiscal_doc.")


def _build_rejection(code: str, message: str, response: AuthorityResponse | None = None) -> FinalResult:
    return FinalResult("rejected", (Diagnostic(code, message),), response=response)

"""Reads an ATOL register's state, archive and counters, and opens and closes its shifts."""

from datetime import datetime
from decimal import Decimal
from typing import NamedTuple

from msgspec import Raw

from domain.russia import PaymentType
from domain.russia.fields import KOPECK
from edge_agent.register.archive import ArchivedDocument, DocumentType, RegisterIdentity, convert_to_kopecks
from edge_agent.register.atol import responses
from edge_agent.register.atol.client import (
    PRINT_TIMEOUT_S,
    QUERY_TIMEOUT_S,
    Task,
    WebRequestsClient,
    decode_result,
)
from edge_agent.register.atol.tasks import PAYMENT_TYPES, TAXATION_TYPES, build_cashier_task
from edge_agent.register.errors import (
    NO_PAPER_MESSAGE,
    NOT_FISCAL_MESSAGE,
    Cause,
    RegisterError,
    ResponseLostError,
)
from edge_agent.register.outcomes import DrivePosition, PrintState
from edge_agent.register.shift import Cashier, ShiftTotals

# The register reads a document tag by tag, and the largest has 30 KB.
_DOCUMENT_TIMEOUT_S = 60
_STATE_TASKS = [{"type": name} for name in ("getDeviceStatus", "getShiftStatus", "getFnStatus", "getFnInfo")]
_IDENTITY_TASKS = [{"type": "getRegistrationInfo"}, {"type": "getDeviceInfo"}]
_DOCUMENT_TYPES = {
    "openShift": DocumentType.SHIFT_OPEN,
    "closeShift": DocumentType.SHIFT_CLOSE,
    "receipt": DocumentType.RECEIPT,
    "receiptCorrection": DocumentType.CORRECTION,
    "bso": DocumentType.STRICT_FORM,
    "bsoCorrection": DocumentType.STRICT_FORM_CORRECTION,
}


class AtolState(NamedTuple):
    device: responses.DeviceStatus
    shift: responses.ShiftStatus
    drive: responses.DriveStatus
    drive_info: responses.DriveInfo

    @property
    def position(self) -> DrivePosition:
        return DrivePosition(
            self.drive_info.serial.strip(),
            self.drive.fiscal_document_number,
            self.shift.number,
            self.drive.fiscal_receipt_number,
        )

    @property
    def clock(self) -> datetime:
        # The digits are the register's local time. The offset is the server's own.
        return self.device.current_date_time.replace(tzinfo=None)

    @property
    def has_paper(self) -> bool:
        return self.device.paper_present and not self.device.cover_opened

    def require_ready(self) -> None:
        if not self.has_paper:
            raise RegisterError(Cause.PAPER, f"{NO_PAPER_MESSAGE}.")
        if not self.device.fn_fiscal:
            raise RegisterError(Cause.DRIVE, NOT_FISCAL_MESSAGE)


class AtolDevice:
    def __init__(self, client: WebRequestsClient) -> None:
        self.client = client
        self._identities: dict[tuple[str, int], RegisterIdentity] = {}
        self._may_be_interrupted = True

    async def read_state(self) -> AtolState:
        """Read through the queue, so that the result follows every task that was posted earlier."""
        device, shift, drive, drive_info = await self.client.run_tasks(_STATE_TASKS)
        return AtolState(
            decode_result(device, responses.DeviceStatusResult).device_status,
            decode_result(shift, responses.ShiftStatusResult).shift_status,
            decode_result(drive, responses.DriveStatusResult).fn_status,
            decode_result(drive_info, responses.DriveInfoResult).fn_info,
        )

    async def read_own_state(self, required_inn: str | None) -> AtolState:
        """Read the state, check the register's INN, and resume a printout that was waiting for paper."""
        state = await self.read_state()
        if required_inn:
            identity = await self.load_identity(state.position.drive_serial, state.shift.number)
            identity.require_inn(required_inn)
        if not state.has_paper:
            self._may_be_interrupted = True
        elif self._may_be_interrupted:
            await self._continue_printing()
        return state

    async def read_position(self) -> DrivePosition:
        return (await self.read_state()).position

    async def read_clock(self) -> datetime:
        return (await self.read_state()).clock

    async def find_document(self, number: int) -> ArchivedDocument | None:
        task = {"type": "getFnDocument", "fiscalDocumentNumber": number}
        try:
            tags = (await self._run_query(task, responses.DocumentResult, _DOCUMENT_TIMEOUT_S)).tags
        except RegisterError as error:
            # The code for a missing document is not published.
            if error.cause is Cause.UNKNOWN:
                return None
            raise
        if tags.number != number:
            raise ResponseLostError(f"Requested document {number}, but the register returned {tags.number}.")
        return ArchivedDocument(
            _DOCUMENT_TYPES.get(tags.fiscal_document_type, DocumentType.OTHER),
            False,
            tags.signed_at.replace(tzinfo=None),
            number,
            int(tags.sign[-8:], 16),
            tags.operation,
            None if tags.short or tags.total is None else convert_to_kopecks(round_money(tags.total)),
        )

    async def load_identity(self, drive_serial: str, shift_number: int) -> RegisterIdentity:
        """Return the registration data. It is cached, as it can change only between shifts."""
        key = drive_serial, shift_number
        if key not in self._identities:
            registration_result, device_result = await self.client.run_tasks(_IDENTITY_TASKS)
            registration = decode_result(registration_result, responses.RegistrationResult)
            organization = registration.organization
            identity = RegisterIdentity(
                drive_serial,
                organization.vatin.strip(),
                registration.device.registration_number.strip(),
                sum(
                    system.code
                    for system, name in TAXATION_TYPES.items()
                    if name in organization.taxation_types
                ),
                decode_result(device_result, responses.DeviceInfoResult).device_info.serial,
                registration.ofd.name if registration.ofd else None,
            )
            self._identities = {key: identity}
        return self._identities[key]

    async def read_ofd_status(self) -> responses.OfdStatus:
        return (await self._run_query({"type": "ofdExchangeStatus"}, responses.OfdStatusResult)).status

    async def read_totals(self, state: AtolState) -> ShiftTotals:
        totals = (await self._run_query({"type": "getShiftTotals"}, responses.TotalsResult)).shift_totals
        return ShiftTotals(
            is_open=state.shift.state != "closed",
            shift_number=state.shift.number,
            cash_in_drawer=round_money(totals.cash_drawer.sum),
            cash_in=round_money(totals.income.sum),
            cash_out=round_money(totals.outcome.sum),
            sales=_sum_payments(totals, "sell", "sellCorrection"),
            refunds=_sum_payments(totals, "sellReturn", "sellReturnCorrection"),
        )

    async def open_shift(self, state: AtolState, cashier: Cashier | None) -> AtolState:
        """Open a shift unless a valid one is open, and return the new state."""
        if state.shift.state == "opened":
            return state
        if state.shift.state == "expired":
            await self.run_printing_task(build_cashier_task("closeShift", cashier))
        await self.run_printing_task(build_cashier_task("openShift", cashier))
        return await self.read_state()

    async def run_printing_task(self, task: Task, task_id: str | None = None) -> responses.FiscalResult:
        self._may_be_interrupted = True
        (raw_result,) = await self.client.run_tasks([task], PRINT_TIMEOUT_S, task_id)
        result = decode_fiscal_result(raw_result)
        self._may_be_interrupted = get_print_state(result) is PrintState.PENDING
        return result

    async def _continue_printing(self) -> None:
        try:
            await self.client.run_tasks([{"type": "continuePrint"}], PRINT_TIMEOUT_S)
        except RegisterError as error:
            # A register with nothing to continue may report an error.
            if error.cause is not Cause.UNKNOWN:
                raise
        self._may_be_interrupted = False

    async def _run_query[T](self, task: Task, result_type: type[T], timeout_s: float = QUERY_TIMEOUT_S) -> T:
        return decode_result((await self.client.run_tasks([task], timeout_s))[0], result_type)


def decode_fiscal_result(result: Raw) -> responses.FiscalResult:
    is_empty = bytes(result) == b"null"
    return responses.FiscalResult() if is_empty else decode_result(result, responses.FiscalResult)


def get_print_state(result: responses.FiscalResult) -> PrintState:
    return PrintState.PENDING if result.warnings and result.warnings.not_printed else PrintState.PRINTED


def round_money(amount: Decimal) -> Decimal:
    """Round to kopecks, because the server computes amounts in floating point."""
    return amount.quantize(KOPECK)


def _sum_payments(totals: responses.Totals, *receipt_types: str) -> dict[PaymentType, Decimal]:
    groups = [totals.receipts[name].payments for name in receipt_types if name in totals.receipts]
    return {
        payment_type: round_money(sum((payments.get(name, Decimal()) for payments in groups), Decimal()))
        for payment_type, name in PAYMENT_TYPES.items()
    }

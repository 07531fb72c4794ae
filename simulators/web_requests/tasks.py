"""Runs the JSON tasks of ATOL's driver on the simulated register."""

from collections.abc import Callable
from datetime import datetime, time
from decimal import Decimal
from typing import Any

import msgspec

from simulators.register.machine import Machine
from simulators.register.memory import DriveDocument, DriveDocumentType
from simulators.register.receipts import FirmwareError
from simulators.web_requests import receipts
from simulators.web_requests.receipts import BAD_JSON, MarkingParams, Operator, ReceiptTask, TaskError

type Json = dict[str, Any]

NO_PAPER = 44

_SHIFT_EXPIRED, _SHIFT_CLOSED, _NO_CASH, _SHIFT_OPEN, _CHECK_TIMEOUT = 68, 73, 80, 83, 421
# The codes of the drive's other errors are not published, so the simulator uses one of its own.
_UNPUBLISHED_ERROR = 999
_FIRMWARE_ERRORS = {
    0x10: (BAD_JSON, "Чек слишком велик"),
    0x16: (_SHIFT_EXPIRED, "Смена превысила 24 часа"),
    0x4E: (_SHIFT_EXPIRED, "Смена превысила 24 часа"),
    0x33: (BAD_JSON, "Недопустимое значение"),
    0x46: (_NO_CASH, "В ККТ нет денег для выплаты"),
}
_DOCUMENT_TYPES = {
    DriveDocumentType.REGISTRATION: "registration",
    DriveDocumentType.SHIFT_OPEN: "openShift",
    DriveDocumentType.RECEIPT: "receipt",
    DriveDocumentType.SHIFT_CLOSE: "closeShift",
    DriveDocumentType.CORRECTION: "receiptCorrection",
}


class TaskRunner:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self.checked_codes: set[str] = set()
        self.rejected_codes: set[str] = set()
        """Marking codes that the marking system reports as not for sale."""
        self.is_marking_online = True
        self.keeps_only_summaries = False
        """Whether the drive has dropped its documents' tags, as it does some time after delivery."""
        self._handlers: dict[str, Callable[[Json], Any]] = {
            **dict.fromkeys(receipts.OPERATIONS, self._sign_receipt),
            **dict.fromkeys(("cashIn", "cashOut"), self._move_cash),
            "openShift": self._open_shift,
            "closeShift": self._close_shift,
            "reportX": self._print_x_report,
            "printFnDocument": self._print_copy,
            "continuePrint": self._continue_printing,
            "openCashDrawer": self._open_drawer,
            "validateMarks": self._check_codes,
            "clearMarkingCodeValidationResult": lambda _: self.checked_codes.clear(),
            "getDeviceStatus": self._get_device_status,
            "getDeviceInfo": lambda _: {"deviceInfo": {"serial": machine.model.serial}},
            "getShiftStatus": self._get_shift_status,
            "getShiftTotals": self._get_shift_totals,
            "getFnStatus": self._get_drive_status,
            "getFnInfo": self._get_drive_info,
            "getFnDocument": self._get_document,
            "getRegistrationInfo": self._get_registration,
            "ofdExchangeStatus": self._get_ofd_status,
        }

    def run_task(self, task: Json) -> Any:
        """Return the task's result, or raise TaskError."""
        try:
            return self._handlers[task["type"]](task)
        except (KeyError, TypeError, ValueError, ArithmeticError) as error:
            raise TaskError(BAD_JSON, f"Ошибка разбора задания: {error}") from None
        except FirmwareError as error:
            default = _UNPUBLISHED_ERROR, f"Ошибка ФН {error.code:02X}h"
            raise TaskError(*_FIRMWARE_ERRORS.get(error.code, default)) from None

    def _sign_receipt(self, fields: Json) -> Json:
        machine, task = self._machine, msgspec.convert(fields, ReceiptTask)
        self._require_shift(is_open=True)
        receipt = receipts.build_receipt(task, self.checked_codes)
        if any(line.measure in machine.model.refused_units for line in receipt.lines):
            raise ValueError("measurementUnit")
        payments = receipts.sum_net_payments(task, receipt.total)
        document = machine.sign_receipt(receipt, payments, receipts.TAX_SYSTEMS[task.taxation_type])
        self.checked_codes.clear()
        if task.electronically:
            machine.unprinted_numbers.append(document.number)
        return _format_fiscal_result(
            document, total=self._format_total(document), fiscalReceiptNumber=document.receipt_number
        )

    def _move_cash(self, task: Json) -> Json:
        self._require_shift(is_open=True)
        amount = receipts.parse_kopecks(msgspec.convert(task["cashSum"], Decimal))
        self._machine.move_cash(amount if task["type"] == "cashIn" else -amount)
        return {"counters": {"cashSum": _convert_to_roubles(self._machine.cash_in_drawer)}}

    def _open_shift(self, task: Json) -> Json:
        self._require_shift(is_open=False)
        return _format_fiscal_result(self._machine.open_shift(_parse_operator(task)))

    def _close_shift(self, task: Json) -> Json:
        self._require_shift(is_open=True)
        document = self._machine.close_shift(_parse_operator(task))
        return _format_fiscal_result(document, receiptsCount=document.receipt_number)

    def _print_x_report(self, _: Json) -> None:
        self._require_paper()
        self._machine.x_report_count += 1

    def _print_copy(self, task: Json) -> None:
        self._require_paper()
        self._machine.copied_numbers.append(self._find_document(task).number)

    def _continue_printing(self, _: Json) -> None:
        self._require_paper()
        self._machine.continue_printing()

    def _open_drawer(self, _: Json) -> None:
        self._machine.drawer_open_count += 1

    def _check_codes(self, task: Json) -> list[Json]:
        self._require_shift(is_open=True)
        return [self._check_code(params) for params in msgspec.convert(task["params"], list[MarkingParams])]

    def _check_code(self, params: MarkingParams) -> Json:
        try:
            code = params.decode_code()
        except TaskError as error:
            return {"driverError": {"code": error.code, "description": error.description}}
        self.checked_codes.add(code)
        is_online = self.is_marking_online
        check = dict.fromkeys(("imcCheckFlag", "imcCheckResult", "imcStatusInfo"), is_online) | {
            "imcEstimatedStatusCorrect": is_online and code not in self.rejected_codes,
            "ecrStandAloneFlag": False,
        }
        return {"driverError": {"code": 0 if is_online else _CHECK_TIMEOUT}, "itemInfoCheckResult": check}

    def _get_device_status(self, _: Json) -> Json:
        status = {
            "currentDateTime": _format_time(self._machine.read_clock()),
            "shift": self._get_shift_state(),
            "paperPresent": self._machine.has_paper,
            "coverOpened": False,
            "fnFiscal": True,
        }
        return {"deviceStatus": status}

    def _get_shift_status(self, _: Json) -> Json:
        return {
            "shiftStatus": {"state": self._get_shift_state(), "number": self._machine.last_document.shift}
        }

    def _format_total(self, document: DriveDocument) -> float:
        return _convert_to_roubles(document.total + self._machine.model.reported_total_offset)

    def _get_shift_totals(self, _: Json) -> Json:
        totals = self._machine.memory.shift_totals

        def sum_payments(operation: int) -> Json:
            names = receipts.PAYMENT_TYPES
            return {"payments": {name: _convert_to_roubles(totals[operation, names[name]]) for name in names}}

        shift_totals = {
            "shiftNumber": self._machine.last_document.shift,
            "cashDrawer": {"sum": _convert_to_roubles(self._machine.cash_in_drawer)},
            "income": {"sum": _convert_to_roubles(totals["cash_in"])},
            "outcome": {"sum": _convert_to_roubles(totals["cash_out"])},
            "receipts": {"sell": sum_payments(1), "sellReturn": sum_payments(2)},
        }
        return {"shiftTotals": shift_totals}

    def _get_drive_status(self, _: Json) -> Json:
        last = self._machine.last_document
        return {"fnStatus": {"fiscalDocumentNumber": last.number, "fiscalReceiptNumber": last.receipt_number}}

    def _get_drive_info(self, _: Json) -> Json:
        model, expiry = self._machine.model, _format_time(datetime.combine(self._machine.expiry_date, time()))
        return {"fnInfo": {"serial": model.drive_serial, "validityDate": expiry, "ffdVersion": model.ffd}}

    def _get_document(self, task: Json) -> Json:
        document = self._find_document(task)
        tags = {
            "fiscalDocumentType": _DOCUMENT_TYPES[document.kind],
            "1012": _format_time(document.signed_at),
            "1040": document.number,
            "1077": f"3104{document.sign:08X}",
        }
        if document.operation:
            tags |= {"1054": document.operation, "1020": self._format_total(document)}
            if self.keeps_only_summaries:
                tags["1020"] = document.total // 100
        return {"documentTLV": tags | {"short": self.keeps_only_summaries}}

    def _get_registration(self, _: Json) -> Json:
        model = self._machine.model
        tax_systems = [name for name, bit in receipts.TAX_SYSTEMS.items() if bit & model.tax_systems]
        return {
            "organization": {"vatin": model.inn, "taxationTypes": tax_systems},
            "device": {"registrationNumber": model.registration_number},
            "ofd": {"name": model.ofd_name},
        }

    def _get_ofd_status(self, _: Json) -> Json:
        memory, oldest = self._machine.memory, self._machine.oldest_unsent
        status = {
            "notSentCount": len(memory.documents) - memory.acknowledged_count,
            "notSentFirstDocNumber": oldest.number if oldest else 0,
            "notSentFirstDocDateTime": _format_time(oldest.signed_at) if oldest else "",
        }
        return {"status": status}

    def _get_shift_state(self) -> str:
        if not self._machine.memory.shift_opening:
            return "closed"
        return "expired" if self._machine.is_shift_expired else "opened"

    def _find_document(self, task: Json) -> DriveDocument:
        documents = self._machine.memory.documents
        index: int = task["fiscalDocumentNumber"] - documents[0].number
        if not 0 <= index < len(documents):
            raise FirmwareError(0x08)
        return documents[index]

    def _require_paper(self) -> None:
        if not self._machine.has_paper:
            raise TaskError(NO_PAPER, "Нет бумаги")

    def _require_shift(self, *, is_open: bool) -> None:
        self._require_paper()
        if is_open and not self._machine.memory.shift_opening:
            raise TaskError(_SHIFT_CLOSED, "Смена закрыта, операция невозможна")
        if not is_open and self._machine.memory.shift_opening:
            raise TaskError(_SHIFT_OPEN, "Смена открыта, операция невозможна")


def _parse_operator(task: Json) -> dict[int, str]:
    return msgspec.convert(task["operator"], Operator).tags if "operator" in task else {}


def _format_fiscal_result(document: DriveDocument, **fields: Any) -> Json:
    params = {
        "fiscalDocumentNumber": document.number,
        "fiscalDocumentSign": f"{document.sign:010}",
        "fiscalDocumentDateTime": _format_time(document.signed_at),
        "fnNumber": document.drive_serial,
        "registrationNumber": document.registration_number,
        "shiftNumber": document.shift,
    }
    return {"fiscalParams": params | fields, "warnings": None}


def _format_time(local_time: datetime) -> str:
    """The server appends its own UTC offset to the register's local time."""
    return f"{local_time:%Y-%m-%dT%H:%M:%S}+03:00"


def _convert_to_roubles(kopecks: int) -> float:
    return kopecks / 100

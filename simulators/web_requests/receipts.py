"""Validates a receipt task, and converts it to the simulated register's receipt."""

import re
from base64 import b64decode
from datetime import date
from decimal import Decimal
from typing import Annotated, Literal

from msgspec import Meta, Struct

from simulators.register.memory import ReceiptLine
from simulators.register.receipts import OpenReceipt, calculate_vat

BAD_CODE, CODE_NOT_CHECKED, BAD_JSON = 409, 420, 501
TAX_SYSTEMS = {"osn": 0x01, "usnIncome": 0x02, "usnIncomeOutcome": 0x04, "esn": 0x10, "patent": 0x20}
PAYMENT_TYPES = {
    "cash": "cash",
    "electronically": "cashless",
    "prepaid": "prepayment",
    "credit": "credit",
    "other": "counter_provision",
}
OPERATIONS = {"sell": 1, "sellReturn": 2, "sellCorrection": 1, "sellReturnCorrection": 2}

_RATES = {"none": "none"} | {f"vat{rate}": str(rate) for rate in (0, 5, 7, 10, 20, 22)}
_RATES |= {f"vat{100 + rate}": f"{rate}/{100 + rate}" for rate in (5, 7, 10, 20, 22)}
_METHODS = "fullPrepayment prepayment advance fullPayment partialPayment credit creditPayment"
_AGENTS = "bankPayingAgent bankPayingSubagent payingAgent payingSubagent attorney commissionAgent another"
_STATUSES = "itemPieceSold itemDryForSale itemPieceReturn itemDryReturn"
# By the code of the first name in each run.
_OBJECTS = {
    1: "commodity excise job service gamblingBet gamblingPrize lottery lotteryPrize intellectualActivity",
    10: "payment agentCommission pay another proprietaryLaw nonOperatingIncome otherContributions",
    17: "merchantTax resortFee deposit consumption soleProprietorCPIContributions cpiContributions",
    23: "soleProprietorCMIContributions cmiContributions csiContributions casinoPayment fundsIssuance",
    30: "exciseWithoutMarking exciseWithMarking commodityWithoutMarking commodityWithMarking",
}
_UNITS = {
    0: "piece",
    10: "gram kilogram ton",
    20: "centimeter decimeter meter",
    30: "squareCentimeter squareDecimeter squareMeter",
    40: "milliliter liter cubicMeter",
    50: "kilowattHour gkal",
    70: "day hour minute second",
    80: "kilobyte megabyte gigabyte terabyte",
    255: "otherUnits",
}
_DATE_PATTERN = r"^\d{4}\.\d\d\.\d\d$"
# A GS1 code with its group separator, or the 29 characters of a tobacco pack.
_CODE_PATTERN = re.compile(rb"01\d{14}21[!-~]+(\x1d[!-~]+)+|\d{14}[!-~]{15}")

_Inn = Annotated[str, Meta(pattern=r"^(\d{10}|\d{12})$")]


class TaskError(Exception):
    def __init__(self, code: int, description: str) -> None:
        self.code, self.description = code, description


class _Fields(Struct, rename="camel", forbid_unknown_fields=True):
    pass


class Operator(_Fields):
    name: Annotated[str, Meta(min_length=1, max_length=64)]
    vatin: _Inn | None = None

    @property
    def tags(self) -> dict[int, str]:
        return _drop_empty_tags({1021: self.name, 1203: self.vatin})


class MarkingParams(_Fields):
    imc_type: Literal["auto"]
    imc: str
    item_estimated_status: str
    imc_mode_processing: Literal[0]
    item_fractional_amount: Annotated[str, Meta(pattern=r"^\d+/\d+$")] | None = None
    item_quantity: Decimal | None = None
    item_units: str | None = None
    item_info_check_result: dict[str, bool] | None = None

    def decode_code(self) -> str:
        code = b64decode(self.imc, validate=True)
        if not _CODE_PATTERN.fullmatch(code):
            raise TaskError(BAD_CODE, "Некорректный код маркировки")
        return code.decode()


class _Permission(_Fields):
    fois: str
    date: Annotated[str, Meta(pattern=_DATE_PATTERN)]
    number: str
    industry_attribute: Annotated[str, Meta(max_length=256)]


class _Supplier(_Fields):
    vatin: _Inn
    name: str | None = None
    phones: list[str] = []


class _Position(_Fields, tag="position"):
    name: Annotated[str, Meta(min_length=1, max_length=128)]
    price: Decimal
    quantity: Decimal
    amount: Decimal
    tax: dict[str, str]
    measurement_unit: str = "piece"
    payment_method: str = "fullPayment"
    payment_object: str = "commodity"
    agent_info: dict[Literal["agents"], list[str]] | None = None
    supplier_info: _Supplier | None = None
    imc_params: MarkingParams | None = None
    industry_info: list[_Permission] = []


class _AdditionalAttribute(_Fields, tag="additionalAttribute"):
    value: Annotated[str, Meta(max_length=16)]


class _Payment(_Fields):
    type: str
    sum: Decimal


class _Client(_Fields):
    email_or_phone: str | None = None
    name: str | None = None
    vatin: _Inn | None = None


class ReceiptTask(_Fields):
    type: str
    items: Annotated[list[_Position | _AdditionalAttribute], Meta(min_length=1)]
    payments: list[_Payment]
    taxation_type: str = "osn"
    total: Decimal | None = None
    electronically: bool = False
    operator: Operator | None = None
    client_info: _Client | None = None
    correction_type: Literal["self", "instruction"] | None = None
    correction_base_date: Annotated[str, Meta(pattern=_DATE_PATTERN)] | None = None
    correction_base_number: str | None = None


def parse_kopecks(amount: Decimal) -> int:
    if amount < 0 or amount * 100 % 1:
        raise ValueError(f"сумма {amount}")
    return int(amount * 100)


def build_receipt(task: ReceiptTask, checked_codes: set[str]) -> OpenReceipt:
    receipt = OpenReceipt(OPERATIONS[task.type], task.type.endswith("Correction"))
    client, base_date = task.client_info or _Client(), task.correction_base_date
    receipt.tags = (task.operator.tags if task.operator else {}) | _drop_empty_tags(
        {
            1008: client.email_or_phone,
            1227: client.name,
            1228: client.vatin,
            1173: task.correction_type and str(int(task.correction_type == "instruction")),
            1178: base_date and date.fromisoformat(base_date.replace(".", "-")).isoformat(),
            1179: task.correction_base_number,
        }
    )
    for item in task.items:
        if isinstance(item, _Position):
            receipt.add_line(_build_line(item, checked_codes))
        else:
            receipt.tags[1192] = item.value
    if not receipt.total or (task.total is not None and parse_kopecks(task.total) != receipt.total):
        raise ValueError("total")
    if task.electronically and not client.email_or_phone:
        raise ValueError("clientInfo.emailOrPhone")
    return receipt


def sum_net_payments(task: ReceiptTask, total: int) -> dict[str, int]:
    amounts = dict.fromkeys(PAYMENT_TYPES.values(), 0)
    for payment in task.payments:
        amounts[PAYMENT_TYPES[payment.type]] += parse_kopecks(payment.sum)
    if not 0 <= (change := sum(amounts.values()) - total) <= amounts["cash"]:
        raise ValueError("payments")
    amounts["cash"] -= change
    return {payment_type: amount for payment_type, amount in amounts.items() if amount}


def _build_line(position: _Position, checked_codes: set[str]) -> ReceiptLine:
    price, total, rate = parse_kopecks(position.price), parse_kopecks(position.amount), position.tax["type"]
    if position.quantity <= 0 or abs(total - price * position.quantity) > 1:
        raise ValueError("amount")
    line = ReceiptLine(
        position.name.encode("cp866", "replace").decode("cp866"),
        price,
        int(position.quantity * 1_000_000),
        total,
        _RATES[rate],
        calculate_vat(total, _RATES[rate]),
        _find_code({1: _METHODS}, position.payment_method),
        _find_code(_OBJECTS, position.payment_object),
        _find_code(_UNITS, position.measurement_unit),
    )
    if position.agent_info:
        line.tags[1222] = str(sum(1 << _find_code({0: _AGENTS}, it) for it in position.agent_info["agents"]))
    if supplier := position.supplier_info:
        line.tags |= _drop_empty_tags(
            {1226: supplier.vatin, 1171: " ".join(supplier.phones), 1225: supplier.name}
        )
    if (line.payment_object in (31, 33)) != bool(position.imc_params):
        raise ValueError("imcParams")
    if marking := position.imc_params:
        if (code := marking.decode_code()) not in checked_codes or not marking.item_info_check_result:
            raise TaskError(CODE_NOT_CHECKED, "Код маркировки не проверен")
        status = str(_find_code({1: _STATUSES}, marking.item_estimated_status))
        line.tags |= _drop_empty_tags({2000: code, 2003: status, 1291: marking.item_fractional_amount})
    for permission in position.industry_info:
        line.tags |= {
            1262: permission.fois,
            1263: permission.date,
            1264: permission.number,
            1265: permission.industry_attribute,
        }
    return line


def _find_code(names_by_first_code: dict[int, str], name: str) -> int:
    for first_code, names in names_by_first_code.items():
        if name in names.split():
            return first_code + names.split().index(name)
    raise ValueError(name)


def _drop_empty_tags(tags: dict[int, str | None]) -> dict[int, str]:
    return {tag: value for tag, value in tags.items() if value}

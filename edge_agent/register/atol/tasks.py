"""Translates a sale into the JSON tasks of ATOL's driver."""

from collections.abc import Mapping
from typing import Any

from domain.russia import (
    PERMISSION_AUTHORITY,
    PERMISSION_DECREE_DATE,
    PERMISSION_DECREE_NUMBER,
    AgentType,
    MarkingStatus,
    Measure,
    PaymentType,
    ResolvedItem,
    ResolvedMarking,
    ResolvedSale,
    SaleType,
    TaxSystem,
    Vat,
)
from edge_agent.register.atol.client import Task
from edge_agent.register.atol.responses import MarkingCheck
from edge_agent.register.shift import Cashier

TAXATION_TYPES = {
    TaxSystem.GENERAL: "osn",
    TaxSystem.SIMPLIFIED_INCOME: "usnIncome",
    TaxSystem.SIMPLIFIED_PROFIT: "usnIncomeOutcome",
    TaxSystem.AGRICULTURAL: "esn",
    TaxSystem.PATENT: "patent",
}
PAYMENT_TYPES = {
    PaymentType.CASH: "cash",
    PaymentType.CARD: "electronically",
    PaymentType.PREPAYMENT: "prepaid",
    PaymentType.CREDIT: "credit",
    PaymentType.COUNTER_PROVISION: "other",
}
_TASK_TYPES = {
    SaleType.SALE: "sell",
    SaleType.REFUND: "sellReturn",
    SaleType.SALE_CORRECTION: "sellCorrection",
    SaleType.REFUND_CORRECTION: "sellReturnCorrection",
}
_AGENT_TYPES = {
    AgentType.BANK_PAYING_AGENT: "bankPayingAgent",
    AgentType.BANK_PAYING_SUBAGENT: "bankPayingSubagent",
    AgentType.PAYING_AGENT: "payingAgent",
    AgentType.PAYING_SUBAGENT: "payingSubagent",
    AgentType.ATTORNEY: "attorney",
    AgentType.COMMISSION_AGENT: "commissionAgent",
    AgentType.OTHER: "another",
}
_MARKING_STATUSES = {
    MarkingStatus.PIECE_SOLD: "itemPieceSold",
    MarkingStatus.PART_SOLD: "itemDryForSale",
    MarkingStatus.PIECE_RETURNED: "itemPieceReturn",
    MarkingStatus.PART_RETURNED: "itemDryReturn",
}
# In the order of `Measure`.
_UNIT_NAMES = """piece gram kilogram ton centimeter decimeter meter squareCentimeter squareDecimeter
    squareMeter milliliter liter cubicMeter kilowattHour gkal day hour minute second kilobyte megabyte
    gigabyte terabyte otherUnits"""
_UNITS = dict(zip(Measure, _UNIT_NAMES.split(), strict=True))
# In the order of tag 1212's codes: 1 to 27, then 30 to 33.
_PAYMENT_OBJECT_NAMES = """commodity excise job service gamblingBet gamblingPrize lottery lotteryPrize
    intellectualActivity payment agentCommission pay another proprietaryLaw nonOperatingIncome
    otherContributions merchantTax resortFee deposit consumption soleProprietorCPIContributions
    cpiContributions soleProprietorCMIContributions cmiContributions csiContributions casinoPayment
    fundsIssuance exciseWithoutMarking exciseWithMarking commodityWithoutMarking commodityWithMarking"""
_PAYMENT_OBJECTS = dict(zip((*range(1, 28), *range(30, 34)), _PAYMENT_OBJECT_NAMES.split(), strict=True))
_DATE_FORMAT = "%Y.%m.%d"


def build_cashier_task(task_type: str, cashier: Cashier | None, **fields: Any) -> Task:
    operator = cashier and _drop_none_values(name=cashier.name, vatin=cashier.inn)
    return _drop_none_values(type=task_type, operator=operator, **fields)


def build_receipt_task(sale: ResolvedSale, marking_checks: Mapping[int, MarkingCheck]) -> Task:
    """`marking_checks` holds the drive's check of each marked line, by its index in `sale.items`."""
    items = [_build_position(item, sale, marking_checks.get(index)) for index, item in enumerate(sale.items)]
    task = build_cashier_task(
        _TASK_TYPES[sale.type],
        Cashier.from_sale(sale),
        taxationType=TAXATION_TYPES[sale.tax_system],
        electronically=not sale.print,
        clientInfo=_drop_none_values(
            emailOrPhone=sale.buyer_contact, name=sale.printed_buyer_name, vatin=sale.buyer_inn
        )
        or None,
        items=items,
        payments=[
            {"type": PAYMENT_TYPES[payment_type], "sum": amount}
            for payment_type, amount in sale.sum_tendered_payments().items()
            if amount
        ],
        total=sale.total,
    )
    if correction := sale.correction:
        task |= _drop_none_values(
            correctionType=correction.type.value,
            correctionBaseDate=correction.base_date.strftime(_DATE_FORMAT),
            correctionBaseNumber=correction.base_number,
        )
        if correction.original_fiscal_sign:
            items.append({"type": "additionalAttribute", "value": correction.original_fiscal_sign})
    return task


def build_marking_params(item: ResolvedItem, marking: ResolvedMarking, sale: ResolvedSale) -> Task:
    status = item.get_marking_status(sale.type)
    params = _drop_none_values(
        imcType="auto",
        imc=marking.base64_code,
        itemEstimatedStatus=_MARKING_STATUSES[status],
        imcModeProcessing=0,
        itemFractionalAmount=marking.fraction,
    )
    if status in (MarkingStatus.PART_SOLD, MarkingStatus.PART_RETURNED):
        params |= {"itemQuantity": item.quantity, "itemUnits": _UNITS[item.measure]}
    return params


def _build_position(item: ResolvedItem, sale: ResolvedSale, marking_check: MarkingCheck | None) -> Task:
    first_word, *other_words = item.payment_method.split("_")
    position = {
        "type": "position",
        "name": item.printed_name,
        "price": item.price,
        "quantity": item.quantity,
        "amount": item.total,
        "measurementUnit": _UNITS[item.measure],
        "paymentMethod": first_word + "".join(map(str.capitalize, other_words)),
        "paymentObject": _PAYMENT_OBJECTS[item.payment_object],
        # A fraction is named after its denominator: 22/122 is vat122.
        "tax": {"type": "none" if item.vat_rate is Vat.NONE else f"vat{item.vat_rate.rpartition('/')[2]}"},
    }
    if item.agent_type:
        position["agentInfo"] = {"agents": [_AGENT_TYPES[item.agent_type]]}
    if supplier := item.supplier:
        position["supplierInfo"] = _drop_none_values(
            vatin=supplier.inn, name=supplier.printed_name, phones=supplier.phone and [supplier.phone]
        )
    if marking := item.marking:
        position["imcParams"] = build_marking_params(item, marking, sale) | {
            "itemInfoCheckResult": marking_check
        }
        if marking.permission:
            permission = {
                "fois": PERMISSION_AUTHORITY,
                "date": PERMISSION_DECREE_DATE.strftime(_DATE_FORMAT),
                "number": PERMISSION_DECREE_NUMBER,
                "industryAttribute": marking.permission.tag_value,
            }
            position["industryInfo"] = [permission]
    return position


def _drop_none_values(**fields: Any) -> Task:
    return {name: value for name, value in fields.items() if value is not None}

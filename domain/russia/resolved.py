"""A sale with the shop's defaults and its discounts applied: the form that is stored, signed and uploaded.

Its JSON is also a valid request, so a receiver can validate it as a `Sale`.
"""

from collections import defaultdict
from datetime import date
from decimal import ROUND_HALF_UP, Decimal
from typing import NamedTuple

from msgspec import Struct

from domain.russia.codes import (
    AgentType,
    CorrectionType,
    Feature,
    MarkingStatus,
    Measure,
    PaymentMethod,
    PaymentType,
    SaleType,
    TaxSystem,
    Vat,
)
from domain.russia.fields import KOPECK
from domain.russia.marking import ResolvedMarking
from domain.russia.text import (
    MAX_CASHIER_NAME_LENGTH,
    MAX_ITEM_NAME_LENGTH,
    MAX_PARTY_NAME_LENGTH,
    make_printable,
)


class FeatureUse(NamedTuple):
    feature: Feature
    path: tuple[str | int, ...]
    """The field of the request that uses the feature."""


class ResolvedCorrection(Struct, frozen=True, omit_defaults=True):
    type: CorrectionType
    base_date: date
    base_number: str | None = None
    original_fiscal_sign: str | None = None


class ResolvedSupplier(Struct, frozen=True, omit_defaults=True):
    inn: str
    name: str | None = None
    phone: str | None = None

    @property
    def printed_name(self) -> str | None:
        return self.name and make_printable(self.name, MAX_PARTY_NAME_LENGTH)


class ResolvedItem(Struct, frozen=True, omit_defaults=True):
    name: str
    price: Decimal
    quantity: Decimal
    total: Decimal
    vat_rate: Vat
    measure: Measure
    payment_method: PaymentMethod
    payment_object: int
    marking: ResolvedMarking | None = None
    agent_type: AgentType | None = None
    supplier: ResolvedSupplier | None = None
    is_continuation: bool = False
    """Whether this is the second part of a line that a discount split."""

    @property
    def printed_name(self) -> str:
        return make_printable(self.name, MAX_ITEM_NAME_LENGTH)

    @property
    def vat(self) -> Decimal:
        return _calculate_included_vat(self.total, self.vat_rate)

    def get_marking_status(self, sale_type: SaleType) -> MarkingStatus:
        if self.measure is not Measure.PIECE or (self.marking and self.marking.fraction):
            return MarkingStatus.PART_RETURNED if sale_type.is_refund else MarkingStatus.PART_SOLD
        return MarkingStatus.PIECE_RETURNED if sale_type.is_refund else MarkingStatus.PIECE_SOLD


class ResolvedPayment(Struct, frozen=True):
    type: PaymentType
    amount: Decimal


class ResolvedSale(Struct, frozen=True, omit_defaults=True):
    pos_id: str
    type: SaleType
    tax_system: TaxSystem
    items: tuple[ResolvedItem, ...]
    payments: tuple[ResolvedPayment, ...]
    cashier: str | None = None
    cashier_inn: str | None = None
    buyer_contact: str | None = None
    correction: ResolvedCorrection | None = None
    buyer_name: str | None = None
    buyer_inn: str | None = None
    print: bool = True
    prepayment_receipts: tuple[str, ...] = ()

    @property
    def total(self) -> Decimal:
        return sum((item.total for item in self.items), Decimal())

    @property
    def change(self) -> Decimal:
        return sum(payment.amount for payment in self.payments) - self.total

    @property
    def has_prepayment(self) -> bool:
        return any(payment.type is PaymentType.PREPAYMENT for payment in self.payments)

    @property
    def printed_cashier(self) -> str | None:
        return self.cashier and make_printable(self.cashier, MAX_CASHIER_NAME_LENGTH)

    @property
    def printed_buyer_name(self) -> str | None:
        return self.buyer_name and make_printable(self.buyer_name, MAX_PARTY_NAME_LENGTH)

    def get_request_index(self, index: int) -> int:
        """Return the index that `items[index]` had in the request, before discounts split any line."""
        return index - sum(item.is_continuation for item in self.items[1 : index + 1])

    def list_features(self) -> list[FeatureUse]:
        """Return each use of a feature, so that a signer can reject what it would otherwise omit."""
        uses = []
        if self.correction:
            uses.append(FeatureUse(Feature.CORRECTION, ("type",)))
        for index, item in enumerate(self.items):
            if item.marking:
                uses.append(FeatureUse(Feature.MARKING, ("items", self.get_request_index(index), "marking")))
            if item.agent_type:
                uses.append(FeatureUse(Feature.AGENT, ("items", self.get_request_index(index), "agent_type")))
        if self.buyer_inn:
            uses.append(FeatureUse(Feature.BUSINESS_BUYER, ("buyer_inn",)))
        if not self.print:
            uses.append(FeatureUse(Feature.PAPERLESS, ("print",)))
        return uses and list(dict.fromkeys(uses))

    def sum_tendered_payments(self) -> dict[PaymentType, Decimal]:
        """Return the amounts tendered, by payment type. The register calculates the change."""
        amounts: dict[PaymentType, Decimal] = defaultdict(Decimal)
        for payment in self.payments:
            amounts[payment.type] += payment.amount
        return dict(amounts)

    def sum_net_payments(self) -> dict[PaymentType, Decimal]:
        """Return the payments minus the change. They sum to `total`, as a cloud register requires."""
        amounts = self.sum_tendered_payments()
        if PaymentType.CASH in amounts:
            amounts[PaymentType.CASH] -= self.change
        return {payment_type: amount for payment_type, amount in amounts.items() if amount}

    def sum_turnover_by_rate(self) -> dict[Vat, Decimal]:
        amounts: dict[Vat, Decimal] = defaultdict(Decimal)
        for item in self.items:
            amounts[item.vat_rate] += item.total
        return dict(amounts)

    def calculate_vat_by_rate(self) -> dict[Vat, Decimal]:
        """Return the VAT by rate, rounded once per rate rather than per line."""
        return {
            rate: _calculate_included_vat(amount, rate)
            for rate, amount in self.sum_turnover_by_rate().items()
        }


def _calculate_included_vat(amount: Decimal, rate: Vat) -> Decimal:
    return (amount * rate.percent / (100 + rate.percent)).quantize(KOPECK, ROUND_HALF_UP)

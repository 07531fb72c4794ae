"""The sale request from a POS. Validation rejects any content that a register would reject."""

from decimal import ROUND_HALF_UP, Decimal
from typing import Annotated, Self

from pydantic import Field, StrictBool, ValidationInfo, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from domain.russia import fields
from domain.russia.codes import MARKED_PAYMENT_OBJECTS, Measure, PaymentMethod, PaymentType, TaxSystem
from domain.russia.fields import KOPECK, MAX_MONEY, RequestModel, build_nested_error, build_validation_error
from domain.russia.marking import has_fixed_price
from domain.russia.sale_details import Correction, Marking, Supplier
from domain.russia.size_limits import MAX_ITEMS, find_size_error

MAX_PAYMENTS = 100
MAX_PREPAYMENT_RECEIPTS = 100
GOODS_PAYMENT_OBJECT = 1


# A validator sees only the fields declared before its own, and does not run for an omitted field.
class Item(RequestModel):
    name: fields.Name = Field(description="The stored sale keeps all of it, and 128 characters are printed.")
    price: fields.Money = Field(description="For one unit, with VAT and before `discount`. 0 is a free item.")
    quantity: fields.Quantity = Field(description="From 0.000001 to 99,999,999.")
    discount: fields.Money | None = Field(None, description="An amount off the whole line.")
    total: fields.Money = Field(
        description="Within a kopeck of `price` times `quantity`, minus the line's `discount`."
    )
    vat_rate: fields.VatRate | None = Field(
        None,
        description="`none` is no VAT, which is not 0%. The fractions are for prepayments. Default: the"
        " `default_vat_rate` of the shop or of the ATOL Online account; without one it is"
        " required.",
    )
    measure: Measure | None = Field(
        None, description="The unit (tag 2108). Default: `piece`, or `other` for a fractional quantity."
    )
    payment_method: PaymentMethod = Field(
        PaymentMethod.FULL_PAYMENT,
        description="Tag 1214. A `credit_payment` must be the receipt's only line.",
    )
    marking: Marking | None = Field(None, description="For marked goods. The Shtrih driver refuses it.")
    payment_object: fields.PaymentObject = Field(
        GOODS_PAYMENT_OBJECT,
        description="The code of tag 1212: 1 to 27, or 30 to 33. 1 is goods, and 31 and"
        " 33 require `marking`.",
    )
    agent_type: fields.AgentRole | None = Field(
        None,
        description="For a line that is sold for a supplier: a name, or its value of tag 1222. It"
        " requires `supplier`. Reports count the line under the rate `agent`, with no VAT.",
    )
    supplier: Supplier | None = Field(None, description="Required with `agent_type`.")
    discountable: StrictBool | None = Field(
        None,
        description="Whether the sale's `discount` applies to the line. Default: true, except for marked"
        " tobacco. Set it to false for goods with a legal minimum price.",
    )
    mark_code: SkipJsonSchema[fields.NoMarkCode] = Field(None, exclude=True)
    # Set by resolution, whose output must be a valid request.
    is_continuation: SkipJsonSchema[StrictBool] = False

    @property
    def unit(self) -> Measure:
        # A fractional quantity may be in kilograms, litres or metres, so default to FFD's `other`.
        return self.measure or (Measure.OTHER if self.quantity % 1 else Measure.PIECE)

    @property
    def discountable_total(self) -> Decimal:
        """The line's weight in the distribution of the sale's discount."""
        is_discountable = self.discountable
        if is_discountable is None:
            is_discountable = not (self.marking and has_fixed_price(self.marking.code))
        return self.total if is_discountable else Decimal()

    @field_validator("total")
    @classmethod
    def _validate_total(cls, total: Decimal, info: ValidationInfo) -> Decimal:
        validated_fields = info.data
        try:
            product = validated_fields["price"] * validated_fields["quantity"]
            discount = validated_fields["discount"]
        except KeyError:
            return total
        if abs((total + discount if discount else total) - product) > KOPECK:
            raise build_validation_error(
                "line_total",
                f"Price times quantity is {product.quantize(KOPECK, ROUND_HALF_UP)}, and total plus the "
                f"line's discount is {total + (discount or 0)}. They may differ by at most a kopeck.",
            )
        return total

    @field_validator("payment_object")
    @classmethod
    def _validate_payment_object(cls, code: int, info: ValidationInfo) -> int:
        if info.data.get("marking") and code not in MARKED_PAYMENT_OBJECTS:
            raise build_validation_error(
                "payment_object", "A line with marking is goods: give 33, or 31 for excise goods."
            )
        if MARKED_PAYMENT_OBJECTS.get(code) == code and info.data.get("marking", True) is None:
            raise build_validation_error("missing", f"Marked goods with payment_object {code} need marking.")
        return code


class Payment(RequestModel):
    type: PaymentType = Field(
        description="`other` is refused unless the setting `other_payment` says which cashless type it means."
    )
    amount: fields.Money = Field(description="For cash, what the buyer handed over.")


class Sale(RequestModel):
    """A Russian sale, refund or correction."""

    pos_id: fields.PosId = Field(description="The name of the POS or of the online shop.")
    type: fields.SupportedType = Field(
        description="The operation. A refund has positive amounts, at the prices paid after discounts, and"
        " no reference to its sale. The two correction types require `correction`."
    )
    items: list[Item] = Field(
        min_length=1,
        max_length=MAX_ITEMS,
        description="The lines, with a total from 0.01 to 99,999,999.99. They must fit the fiscal drive's"
        " 28,500 bytes: a line takes 70 bytes plus its printed name, a marking 280 more, and a"
        " supplier 52 plus its name. So a receipt holds about 75 marked items.",
    )
    discount: fields.Money | None = Field(
        None,
        description="An amount off the whole sale, below its total. It is distributed over the lines'"
        " prices. A line with no exact price is split in two, and the second part has"
        " `is_continuation`.",
    )
    payments: list[Payment] = Field(
        min_length=1,
        max_length=MAX_PAYMENTS,
        description="They must cover the total after all discounts. Only cash gives change.",
    )
    tax_system: TaxSystem | None = Field(
        None,
        description="ОСН, УСН on income, УСН on income less expenses, ЕСХН or ПСН. Default: the `tax_system`"
        " of the shop or of the ATOL Online account; without one it is required.",
    )
    cashier: Annotated[fields.Name | None, fields.BlankAsNone] = Field(
        None, description="The cashier's name. Send it with each sale: the shift's cashier is not a default."
    )
    cashier_inn: Annotated[fields.PersonalInn | None, fields.BlankAsNone] = Field(
        None, description="The cashier's 12-digit INN. It requires `cashier`."
    )
    buyer_contact: Annotated[fields.Contact | None, fields.BlankAsNone] = Field(
        None, description="A phone number, or an email of up to 64 characters. `8 900…` becomes `+7900…`."
    )
    buyer_name: Annotated[fields.Name | None, fields.BlankAsNone] = Field(
        None, description="A business buyer's name. It requires `buyer_inn`."
    )
    buyer_inn: Annotated[fields.Inn | None, fields.BlankAsNone] = Field(
        None, description="A business buyer's INN, of 10 or 12 digits."
    )
    print: StrictBool = Field(
        True, description="False omits the paper receipt, and requires `buyer_contact`."
    )
    correction: Correction | None = Field(
        None,
        description="The basis of a `sale_correction` or a `refund_correction`. The Shtrih driver refuses"
        " it under FFD 1.05.",
    )
    prepayment_receipts: tuple[fields.ReceiptId, ...] = Field(
        (),
        max_length=MAX_PREPAYMENT_RECEIPTS,
        description="The `receipt_id` of each prepayment that the sale's payment of type `prepayment`"
        " settles. Reports then subtract the amount at the prepayment's own VAT rates.",
    )

    @field_validator("items")
    @classmethod
    def _validate_items(cls, items: list[Item]) -> list[Item]:
        total = sum(item.total for item in items)
        if not total:
            raise build_validation_error(
                "zero_total", "Every line is free, and a register refuses a total of zero."
            )
        if total > MAX_MONEY:
            raise build_validation_error("less_than_equal", f"The lines add up to more than {MAX_MONEY}.")
        if message := find_size_error(items):
            raise build_validation_error("too_long", message)
        whole_item_codes: set[str] = set()
        for index, item in enumerate(items):
            if item.payment_method is PaymentMethod.CREDIT_PAYMENT and (len(items) > 1 or item.discount):
                raise build_validation_error(
                    "credit_payment",
                    "A credit_payment must be the only line of its receipt, with no discount.",
                )
            if item.marking:
                _validate_marked_item(item, item.marking, index, whole_item_codes)
            if (item.agent_type is None) is not (item.supplier is None):
                missing_field = "supplier" if item.agent_type else "agent_type"
                raise build_nested_error(
                    "missing", "An agent's line needs both agent_type and supplier.", index, missing_field
                )
        return items

    @field_validator("discount")
    @classmethod
    def _validate_discount(cls, discount: Decimal | None, info: ValidationInfo) -> Decimal | None:
        items: list[Item] | None = info.data.get("items")
        if not discount or not items:
            return discount
        if items[0].payment_method is PaymentMethod.CREDIT_PAYMENT:
            raise build_validation_error("credit_payment", "A credit_payment cannot have a discount.")
        if discount >= (total := sum(item.total for item in items)):
            raise build_validation_error(
                "zero_total",
                f"The discount must be below the lines' {total}: a register refuses a total of zero.",
            )
        if discount > (discountable_total := sum(item.discountable_total for item in items)):
            raise build_validation_error(
                "less_than_equal",
                f"The discountable lines add up to {discountable_total:.2f}. "
                "Marked tobacco is not discountable.",
            )
        return discount

    @field_validator("payments")
    @classmethod
    def _validate_payments(cls, payments: list[Payment], info: ValidationInfo) -> list[Payment]:
        validated_fields = info.data
        if "items" not in validated_fields or "discount" not in validated_fields:
            return payments
        total = sum(item.total for item in validated_fields["items"]) - (validated_fields["discount"] or 0)
        paid_total = sum(payment.amount for payment in payments)
        cashless_total = sum(payment.amount for payment in payments if payment.type is not PaymentType.CASH)
        if paid_total < total:
            raise build_validation_error(
                "underpaid", f"The payments add up to {paid_total}, and the sale's total is {total}."
            )
        if cashless_total > total:
            raise build_validation_error(
                "overpaid",
                f"{cashless_total} is paid without cash, and the sale's total is {total}. "
                "Only cash gives change.",
            )
        if paid_total > MAX_MONEY:
            raise build_validation_error("less_than_equal", f"The payments add up to more than {MAX_MONEY}.")
        return payments

    @field_validator("cashier_inn")
    @classmethod
    def _require_cashier_name(cls, number: str | None, info: ValidationInfo) -> str | None:
        if number and "cashier" in info.data and not info.data["cashier"]:
            raise build_validation_error("missing", "Give the cashier's name with the INN.")
        return number

    @field_validator("prepayment_receipts")
    @classmethod
    def _sort_receipt_ids(cls, receipt_ids: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(sorted(set(receipt_ids)))

    @model_validator(mode="after")
    def _require_dependent_fields(self) -> Self:
        if self.type.is_correction and not self.correction:
            raise build_nested_error(
                "missing", f"A {self.type} needs its basis: type and base_date.", "correction"
            )
        if self.correction and not self.type.is_correction:
            raise build_nested_error("enum", f"With correction, give {self.type.as_correction()}.", "type")
        if self.buyer_name and not self.buyer_inn:
            raise build_nested_error("missing", "Give the buyer's INN with the name.", "buyer_inn")
        if not self.print and not self.buyer_contact:
            raise build_nested_error(
                "missing", "A paperless receipt needs a phone number or email.", "buyer_contact"
            )
        return self


def _validate_marked_item(item: Item, marking: Marking, index: int, whole_item_codes: set[str]) -> None:
    """Validate the quantity of a marked line, and add its code to `whole_item_codes` if it is sold whole."""
    if marking.fraction and item.unit is not Measure.PIECE:
        raise build_nested_error(
            "measure", "A line with marking.fraction is measured in pieces.", index, "measure"
        )
    if item.unit is not Measure.PIECE:
        return
    if item.quantity != 1:
        raise build_nested_error(
            "marked_quantity",
            "Each marked piece has its own code, so give each its own line with quantity 1. "
            "For goods sold by weight or volume, give the measure.",
            index,
            "quantity",
        )
    if marking.code in whole_item_codes:
        raise build_nested_error(
            "duplicate_code", "An earlier line has this code. Scan each item once.", index, "marking", "code"
        )
    if not marking.fraction:
        whole_item_codes.add(marking.code)

"""The invoice request model. It validates the schema; `rules` validates the tax rules."""

import hashlib
import json
import re
from datetime import date
from decimal import Decimal
from typing import Annotated, Literal
from weakref import WeakValueDictionary

from pydantic import BeforeValidator, Field, StrictBool, ValidationInfo, field_validator
from pydantic_core import PydanticCustomError

from domain.environment import Environment
from domain.parsing import parse_request
from domain.zatca.codes import EXPORT_EXEMPTIONS, TaxCategory
from domain.zatca.fields import (
    ZERO,
    BlankAsDefault,
    Code,
    Flag,
    Iban,
    InvoiceNumber,
    Label,
    Number,
    NumericCode,
    References,
    RiyadhDate,
    RiyadhDateTime,
    StrictModel,
    Text,
    UpperCode,
    build_blank_object_validator,
    parse_number,
)
from domain.zatca.parties import VAT_NUMBER, BuyerAddress, BuyerId, TaxNumber

MAX_LINES = 10_000
MAX_CHARGES = 100
MAX_PREPAYMENTS = 1_000

NOTE_TYPES = ("381", "383")

InvoiceType = Literal["388", "381", "383", "386"]
Subtype = Literal["standard", "simplified"]

_encode_canonical = json.JSONEncoder(
    sort_keys=True, separators=(",", ":"), default=str, check_circular=False
).encode


class TaxedItem(StrictModel):
    tax_rate: Number = Field(description="The VAT rate in percent: 15 or 5 in category `S`, otherwise 0.")
    tax_category: BlankAsDefault[TaxCategory] = Field(
        "S", description="`S` standard, `Z` zero-rated, `E` exempt or `O` out of scope."
    )
    exemption_code: BlankAsDefault[Code | None] = Field(
        None, description="Required in every category except `S`, such as `VATEX-SA-32`."
    )
    exemption_reason: BlankAsDefault[Text | None] = Field(
        None,
        description="Replaces the exemption code's default wording. In category `O`, say why. The"
        " defaults for `VATEX-SA-DIPLOMAT` and `VATEX-SA-32(bis)` are not ZATCA's own text.",
    )


class Charge(StrictModel):
    """A charge on one line. It is taxed as the line is."""

    amount: Number = Field(description="The amount that is added.")
    reason: Text = Field(description="What the charge is for.")
    reason_code: BlankAsDefault[UpperCode] = Field(
        "ZZZ", description="A UNTDID 7161 code, such as `DL` (delivery) or `ZZZ` (other)."
    )


class DocumentCharge(Charge, TaxedItem):
    """A charge on the whole document, such as delivery, with a tax treatment of its own."""


class DocumentDiscount(TaxedItem):
    """A discount on the whole document that reduces one rate's base, not every rate's.

    In category `O` it needs no line of its category: it reduces the total and leaves the VAT unchanged, as
    for a free item that is still taxed. So 30.00 off 60.00 at 15% gives a total of 39.00.
    """

    amount: Number = Field(description="The amount that is subtracted.")


def _parse_discount(value: object) -> Decimal | DocumentDiscount:
    # A plain union would report each error twice, under paths that contain type names.
    if isinstance(value, dict | DocumentDiscount):
        return DocumentDiscount.model_validate(value)
    return parse_number(value)


class Line(TaxedItem):
    name: Text = Field(description="What was sold. The law requires Arabic, here or in `alternate_name`.")
    alternate_name: BlankAsDefault[Text | None] = Field(None, description="The name in a second language.")
    sku: BlankAsDefault[Label | None] = Field(None, description="The seller's code for the item.")
    quantity: Number = Field(description="The number of units. It may be fractional.")
    unit_price: Number = Field(
        description="The price of one unit, without VAT unless `prices_include_tax` is true."
    )
    unit_code: BlankAsDefault[Code] = Field("PCE", description="The unit of measure.")
    discount: BlankAsDefault[Number] = Field(
        ZERO, description="An amount off the whole line, not off each unit."
    )
    charge: Annotated[Charge | None, build_blank_object_validator(Charge)] = Field(
        None, description="One charge on this line."
    )


class Prepayment(TaxedItem):
    """The part of an earlier prepayment invoice, at one rate, that this invoice settles.

    Issue a 386 when an advance is paid. The final invoice lists the whole supply, and one entry for each rate
    of each advance. Each advance's VAT was rounded separately, so the advances may exceed the total by 0.01
    each: give that excess as `payable_rounding`.
    """

    invoice_number: Label = Field(description="The number of the prepayment invoice (386).")
    invoice_date: RiyadhDateTime = Field(description="Its date and time of issue.")
    uuid: BlankAsDefault[Label | None] = Field(None, description="Its UUID.")
    taxable_amount: Number = Field(description="The amount without VAT, as the 386 shows it.")
    # Not calculated: for a VAT-inclusive prepayment it can differ from taxable_amount × rate by 0.01.
    tax_amount: Number = Field(description="The VAT, as the 386 shows it.")


Discount = Annotated[
    Decimal | DocumentDiscount,
    BeforeValidator(_parse_discount),
    build_blank_object_validator(DocumentDiscount),
]
Lines = Annotated[list[Line], Field(min_length=1, max_length=MAX_LINES, fail_fast=True)]
Charges = Annotated[list[DocumentCharge], Field(max_length=MAX_CHARGES, fail_fast=True)]
Prepayments = Annotated[list[Prepayment], Field(max_length=MAX_PREPAYMENTS, fail_fast=True)]


class InvoiceRequest(StrictModel):
    """A Saudi invoice, credit note, debit note or prepayment invoice.

    An invoice is identified by its tenant, environment, type and number. When a repeated request is compared
    with the stored one, these make no difference: key order, `2` or `"2.00"`, a default that is spelt out,
    the same instant in another time zone, and `environment`. Everything else does, including the order of
    lines, the checked totals, naming a `unit` or not, and `subtype` on an export without a
    `buyer_tax_number`.

    ZATCA's optional continuous-supply and B2G flags are not supported, because the validator that the tests
    use refuses them.
    """

    invoice_number: InvoiceNumber = Field(
        description="Your number for the invoice. Outer spaces and invisible marks are ignored."
    )
    invoice_date: RiyadhDateTime = Field(
        description="The time of issue in ISO 8601, such as `2027-01-02T12:00:00+03:00`. With no zone it"
        " is Riyadh time. Fractions of a second are dropped."
    )
    invoice_type: BlankAsDefault[NumericCode[InvoiceType]] = Field(
        "388",
        description="`388` invoice, `381` credit note, `383` debit note or `386` prepayment invoice. A"
        " note's amounts are positive.",
    )
    mode: BlankAsDefault[Literal["PHASE_1", "PHASE_2"]] = Field(
        "PHASE_2",
        description="`PHASE_1` makes the five-field QR code, and sends nothing to ZATCA. The same rules"
        " apply.",
    )
    environment: BlankAsDefault[Environment | None] = Field(
        None, description="If given, it must be the API key's environment."
    )
    unit: BlankAsDefault[Label | None] = Field(
        None, description="The name of the signing unit. Required if the tenant has several."
    )

    buyer_name: BlankAsDefault[Text | None] = Field(
        None, description="Expected on a standard invoice, a summary, and zero-rated education or healthcare."
    )
    buyer_alternate_name: BlankAsDefault[Text | None] = Field(
        None, description="The buyer's name in a second language."
    )
    buyer_tax_number: BlankAsDefault[TaxNumber | None] = Field(
        None,
        description="A Saudi VAT number, which may have `SA`, spaces and dashes. If"
        " `buyer_address.country` is not `SA`, it may be a foreign number, which is written"
        " under the scheme `OTH` without its punctuation.",
    )
    buyer_id: Annotated[BuyerId | None, build_blank_object_validator(BuyerId)] = Field(
        None, description="Another identifier of the buyer."
    )
    buyer_address: Annotated[BuyerAddress | None, build_blank_object_validator(BuyerAddress)] = Field(
        None, description="Expected on a standard invoice."
    )
    subtype: Subtype | None = Field(
        default=None,
        validate_default=True,
        description="A standard invoice (B2B) is cleared, and a simplified one (B2C) is reported."
        " Default: `standard` with a `buyer_tax_number` or for an export, otherwise"
        " `simplified`. Required with only a `buyer_id`.",
    )

    line_items: Lines = Field(description="The lines, at least one.")
    prices_include_tax: Flag = Field(False, description="Whether prices, discounts and charges include VAT.")
    discount: Discount = Field(
        ZERO,
        description="An amount off the whole invoice, which is shared among the VAT rates, or an object"
        " that reduces one rate.",
    )
    charges: BlankAsDefault[Charges] = Field(
        default_factory=list, description="Charges on the whole invoice."
    )
    prepayments: BlankAsDefault[Prepayments] = Field(
        default_factory=list, description="The advances that this invoice settles."
    )
    payable_rounding: BlankAsDefault[Number] = Field(
        ZERO, description="Added to the amount due. It may be negative, and does not change the VAT."
    )
    currency: BlankAsDefault[UpperCode] = Field("SAR", description="An ISO 4217 code.")
    exchange_rate: BlankAsDefault[Number | None] = Field(
        None,
        description="Riyals for one unit of `currency`, such as 3.75 for USD. Required unless that is SAR.",
    )

    original_invoice_number: BlankAsDefault[References | None] = Field(
        None,
        description="Required on a credit or debit note: the number of the invoice that it corrects. Up"
        " to 100 numbers, separated by commas or semicolons, are checked.",
    )
    reason: BlankAsDefault[Text | None] = Field(
        None, description="Required on a credit or debit note: why it is issued."
    )
    supply_date: BlankAsDefault[RiyadhDate | None] = Field(
        None, description="The date of the supply. Default: the date of issue."
    )
    supply_end_date: BlankAsDefault[RiyadhDate | None] = Field(
        None, description="The last day of a supply over a period."
    )
    due_date: BlankAsDefault[RiyadhDate | None] = Field(None, description="The date by which payment is due.")
    iban: BlankAsDefault[Iban | None] = Field(
        None, description="The account to pay. Spaces, dashes and letter case are ignored."
    )
    payment_means: BlankAsDefault[NumericCode[UpperCode] | None] = Field(
        None,
        description="A UNTDID 4461 code: `10` cash, `30` transfer, `42` bank account, `48` card. Without"
        " it, a note or an invoice with an `iban` shows `1` (not defined).",
    )
    note: BlankAsDefault[Text | None] = Field(None, description="Free text that is shown on the invoice.")
    purchase_order: BlankAsDefault[Label | None] = Field(None, description="The buyer's order number.")
    contract_id: BlankAsDefault[Label | None] = Field(None, description="The contract's number.")

    third_party: Flag = Field(False, description="ZATCA's flag: a third party issues it for the seller.")
    nominal: Flag = Field(False, description="ZATCA's flag: a nominal supply.")
    export: BlankAsDefault[StrictBool | None] = Field(
        None,
        description="ZATCA's flag: an export. Default: true if a line has `VATEX-SA-32` or `VATEX-SA-33`.",
    )
    summary: Flag = Field(False, description="ZATCA's flag: a summary of a period's supplies.")
    self_billed: Flag = Field(False, description="ZATCA's flag: the buyer issues it.")

    seller_tax_number: BlankAsDefault[TaxNumber | None] = Field(
        None, description="If given, it must be the signing unit's VAT number."
    )
    total_tax_exclusive: BlankAsDefault[Number | None] = Field(
        None, description="If given, it must equal the computed total without VAT."
    )
    total_tax_amount: BlankAsDefault[Number | None] = Field(
        None, description="If given, it must equal the computed VAT."
    )
    total_amount: BlankAsDefault[Number | None] = Field(
        None,
        description="If given, it must equal the computed total with VAT, before prepayments and rounding.",
    )

    @field_validator("subtype", mode="before")
    @classmethod
    def _require_subtype_if_ambiguous(cls, subtype: object, info: ValidationInfo) -> object:
        if subtype is not None and subtype != "":
            return subtype
        # A national ID can identify a consumer or a sole trader, who legally need different subtypes.
        if info.data.get("buyer_id") and not info.data.get("buyer_tax_number"):
            raise PydanticCustomError(
                "missing", "With only a buyer_id, subtype is required: 'standard' or 'simplified'"
            )
        return None

    @property
    def subtype_ignoring_export(self) -> Subtype:
        return self.subtype or ("standard" if self.buyer_tax_number else "simplified")

    @property
    def has_export_supply(self) -> bool:
        """True if the export flag is set, or a line has an export exemption despite `export` being false."""
        return self.export or any(line.exemption_code in EXPORT_EXEMPTIONS for line in self.line_items)

    @property
    def effective_subtype(self) -> Subtype:
        return "standard" if self.subtype is None and self.has_export_supply else self.subtype_ignoring_export

    @property
    def is_simplified(self) -> bool:
        return self.effective_subtype == "simplified"

    @property
    def is_note(self) -> bool:
        return self.invoice_type in NOTE_TYPES

    @property
    def is_export(self) -> bool:
        return self.has_export_supply if self.export is None else self.export

    @property
    def effective_supply_date(self) -> date:
        return self.supply_date or self.invoice_date.date()

    @property
    def discount_amount(self) -> Decimal:
        return self.discount.amount if isinstance(self.discount, DocumentDiscount) else self.discount

    @property
    def taxed_discount(self) -> DocumentDiscount | None:
        """The document-level discount, if it has a tax category of its own and is not 0."""
        return self.discount if isinstance(self.discount, DocumentDiscount) and self.discount.amount else None

    @property
    def supplies(self) -> list[TaxedItem]:
        """The lines and document-level charges."""
        return [*self.line_items, *self.charges]

    def list_category_items(self, category: TaxCategory) -> list[TaxedItem]:
        """Return the items that give the subtotal of `category` its exemption code and reasons."""
        items = [*self.supplies, *filter(None, [self.taxed_discount])]
        return [item for item in items if item.tax_category == category] or [
            prepayment for prepayment in self.prepayments if prepayment.tax_category == category
        ]

    @property
    def foreign_tax_number(self) -> str | None:
        """A foreign buyer's tax number without punctuation. ZATCA would reject it in the VAT field."""
        number, address = self.buyer_tax_number, self.buyer_address
        if number and address and address.country != "SA" and not VAT_NUMBER.fullmatch(number):
            return re.sub("[ ./-]", "", number) or None
        return None

    def compute_digest(self) -> str:
        """Return a SHA-256 digest that is equal for equivalent requests.

        Digests are stored permanently. Defaults are excluded so that a new optional field changes no digest,
        and therefore no default may ever change.
        """
        content = self.model_dump(exclude_defaults=True, exclude={"environment"})
        content.update(
            subtype=self.subtype_ignoring_export,
            supply_date=self.effective_supply_date,
            export=self.is_export,
        )
        return hashlib.sha256(_encode_canonical(content).encode()).hexdigest()


_parse_cache: WeakValueDictionary[str, InvoiceRequest] = WeakValueDictionary()


def parse_invoice_request(text: str) -> InvoiceRequest:
    """Parse `text`. The result depends only on `text`, so it is cached while a reference to it exists.

    The API and the route both need the request, and the generic workflow between them carries only text.
    Not parsing twice saves 52 µs for five lines, 3.4% of an invoice's server CPU, and 630 µs for 100 lines.
    """
    request = _parse_cache.get(text)
    if request is None:
        request = _parse_cache[text] = parse_request(InvoiceRequest, text)
    return request

"""Validates a registration body against ATOL's schema, with exact checks of its sums."""

from base64 import b64decode
from decimal import ROUND_HALF_UP, Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

_KOPECK = Decimal("0.01")
_DATE_PATTERN = r"(0[1-9]|[12][0-9]|3[01])\.(0[1-9]|1[0-2])\.(19|20)[0-9]{2}"


def _convert_int_to_decimal(value: object) -> object:
    return Decimal(value) if type(value) is int else value


_Number = Annotated[Decimal, BeforeValidator(_convert_int_to_decimal)]
_Money = Annotated[_Number, Field(ge=0, le=10_000_000_000, decimal_places=2)]
_Inn = Annotated[str, Field(pattern=r"^([0-9]{10}|[0-9]{12})$")]
_Text64 = Annotated[str, Field(max_length=64)]
_Text256 = Annotated[str, Field(max_length=256)]
_UnvalidatedObject = dict[str, Any]
_VatType = Annotated[str, Field(pattern=r"^(none|vat(0|5|7|10|20|22|105|107|110|120|122))$")]


class _StrictModel(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="after")
    def _reject_nulls(self) -> Self:
        if null_fields := [name for name in self.model_fields_set if getattr(self, name) is None]:
            raise ValueError(f"{min(null_fields)} must be left out, not null")
        return self


class _Client(_StrictModel):
    email: _Text64 | None = None
    phone: str | None = Field(None, pattern=r"^(none|\+[0-9]{1,18})$")
    name: _Text256 | None = None
    inn: _Inn | None = None
    birthdate: str | None = Field(None, pattern=f"^{_DATE_PATTERN}$")
    citizenship: str | None = Field(None, max_length=3)
    document_code: str | None = Field(None, max_length=2)
    document_data: _Text64 | None = None
    address: _Text256 | None = None


class _Company(_StrictModel):
    email: _Text64
    sno: Literal["osn", "usn_income", "usn_income_outcome", "envd", "esn", "patent"]
    inn: _Inn
    payment_address: _Text256
    location: _Text256 | None = None


class _Vat(_StrictModel):
    type: _VatType
    sum: _Money | None = None


class _VatTotal(_StrictModel):
    type: _VatType
    sum: _Money


class _MarkCode(_StrictModel):
    gs1m: str | None = Field(None, max_length=200)
    short: str | None = Field(None, max_length=38)
    fur: str | None = Field(None, pattern=r"^.{2}-.{6}-.{10}$")
    unknown: str | None = Field(None, max_length=32)
    ean8: str | None = Field(None, pattern=r"^[0-9]{8}$")
    ean13: str | None = Field(None, pattern=r"^[0-9]{13}$")
    itf14: str | None = Field(None, pattern=r"^[0-9]{14}$")
    gs10: str | None = Field(None, max_length=38)
    egais20: str | None = Field(None, min_length=23, max_length=23)
    egais30: str | None = Field(None, min_length=14, max_length=14)

    def decode_checked_code(self) -> str | None:
        """Return the scanned text, if it is of a format that the marking system checks."""
        return b64decode(self.gs1m, validate=True).decode() if self.gs1m else self.short

    @model_validator(mode="after")
    def _validate_format(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("mark_code needs exactly one format")
        self.decode_checked_code()
        return self


class _MarkQuantity(_StrictModel):
    numerator: int = Field(gt=0)
    denominator: int = Field(gt=0)


class _SectoralProperty(_StrictModel):
    federal_id: str = Field(pattern=r"^[0-9]{3}$")
    date: str = Field(pattern=f"^{_DATE_PATTERN}$")
    number: str = Field(max_length=32)
    value: _Text256


class _AgentInfo(_StrictModel):
    type: Literal[
        "bank_paying_agent",
        "bank_paying_subagent",
        "paying_agent",
        "paying_subagent",
        "attorney",
        "commission_agent",
        "another",
    ]
    paying_agent: _UnvalidatedObject | None = None
    receive_payments_operator: _UnvalidatedObject | None = None
    money_transfer_operator: _UnvalidatedObject | None = None


class _SupplierInfo(_StrictModel):
    inn: _Inn
    name: _Text256 | None = None
    phones: list[Annotated[str, Field(pattern=r"^(\+[0-9]{1,18}|[0-9]{1,17})$")]] | None = None


class _Item(_StrictModel):
    name: str = Field(max_length=128)
    price: _Money
    quantity: _Number = Field(gt=0, le=99_999_999, decimal_places=6)
    measure: Literal[
        0, 10, 11, 12, 20, 21, 22, 30, 31, 32, 40, 41, 42, 50, 51, 70, 71, 72, 73, 80, 81, 82, 83, 255
    ]
    sum: _Money
    payment_method: Literal[
        "full_prepayment",
        "prepayment",
        "advance",
        "full_payment",
        "partial_payment",
        "credit",
        "credit_payment",
    ]
    payment_object: int = Field(ge=1, le=33)
    vat: _Vat
    user_data: _Text64 | None = None
    excise: _Money | None = None
    country_code: str | None = Field(None, min_length=3, max_length=3)
    declaration_number: str | None = Field(None, max_length=32)
    wholesale: bool | None = None
    planned_status: Literal[1, 2, 3, 4, 5, 6, 255] | None = None
    mark_processing_mode: Literal["0"] | None = None
    mark_code: _MarkCode | None = None
    mark_quantity: _MarkQuantity | None = None
    sectoral_item_props: list[_SectoralProperty] | None = None
    agent_info: _AgentInfo | None = None
    supplier_info: _SupplierInfo | None = None

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.payment_object in (28, 29):
            raise ValueError("payment_object must be 1 to 27, or 30 to 33")
        if self.agent_info is not None and self.supplier_info is None:
            raise ValueError("agent_info needs supplier_info")
        if self.mark_code and self.mark_code.decode_checked_code() and self.planned_status is None:
            raise ValueError("mark_code needs planned_status")
        if self.mark_quantity and (
            self.measure or self.mark_quantity.numerator >= self.mark_quantity.denominator
        ):
            raise ValueError("mark_quantity needs measure 0, and a numerator below its denominator")
        if abs((self.price * self.quantity).quantize(_KOPECK, ROUND_HALF_UP) - self.sum) > _KOPECK:
            raise ValueError("sum is more than a kopeck from price times quantity")
        return self


class _Payment(_StrictModel):
    type: int = Field(ge=0, le=9)
    sum: _Money


class _UserProperty(_StrictModel):
    name: _Text64
    value: _Text256


class Settlement(_StrictModel):
    """The fields common to a receipt and a correction."""

    company: _Company
    items: list[_Item] = Field(min_length=1)
    payments: list[_Payment] = Field(min_length=1, max_length=10)
    total: _Money
    vats: list[_VatTotal] | None = Field(None, min_length=1, max_length=6)
    cashier: _Text64 | None = None
    cashier_inn: str | None = Field(None, pattern=r"^[0-9]{12}$")
    additional_check_props: str | None = Field(None, max_length=16)
    additional_user_props: _UserProperty | None = None
    device_number: str | None = Field(None, max_length=20)
    internet: bool | None = None
    timezone: int | None = Field(None, ge=1, le=11)
    cashless_payments: list[_UnvalidatedObject] | None = None
    operating_check_props: _UnvalidatedObject | None = None
    sectoral_check_props: list[_UnvalidatedObject] | None = None

    @model_validator(mode="after")
    def _validate_total(self) -> Self:
        if sum(item.sum for item in self.items) != self.total:
            raise ValueError("total is not the sum of the items")
        if sum(payment.sum for payment in self.payments) != self.total:
            raise ValueError("payments do not add up to the total")
        return self


class _Receipt(Settlement):
    client: _Client

    @model_validator(mode="after")
    def _validate_client_contact(self) -> Self:
        if self.client.email is None and self.client.phone is None:
            raise ValueError("client needs an email or a phone")
        return self


class _Basis(_StrictModel):
    type: Literal["self", "instruction"]
    base_date: str = Field(pattern=f"^{_DATE_PATTERN}$")
    base_number: str | None = Field(None, max_length=32)


class _Correction(Settlement):
    correction_info: _Basis
    client: _Client | None = None


class _Service(_StrictModel):
    callback_url: str | None = Field(None, max_length=256, pattern=r"^https?://\S+$")


class Registration(_StrictModel):
    timestamp: str = Field(pattern=rf"^{_DATE_PATTERN} ([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9]$")
    external_id: str = Field(max_length=128)
    service: _Service | None = None
    source_id: int | None = Field(None, ge=0, le=9)
    ism_optional: bool | None = None
    permissive_mode: bool | None = None
    use_tspiot: bool | None = None
    tspiot_user_id: str | None = None


class _ReceiptRegistration(Registration):
    receipt: _Receipt


class _CorrectionRegistration(Registration):
    correction: _Correction


def parse_registration(body: dict[str, Any], operation: str) -> tuple[Registration, Settlement]:
    """Return `body`, whose fractional numbers must be Decimal, and the receipt or correction in it.

    Raise pydantic's ValidationError if `body` is invalid.
    """
    if operation.endswith("_correction"):
        correction_registration = _CorrectionRegistration.model_validate(body)
        return correction_registration, correction_registration.correction
    registration = _ReceiptRegistration.model_validate(body)
    return registration, registration.receipt

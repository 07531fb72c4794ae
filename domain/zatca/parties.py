"""The seller and buyer models.

A seller is registered once and appears on every invoice, so its model is strict. A buyer is part of a sale
that must be stored even if it is invalid, so `party_rules` validates it instead.
"""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator
from pydantic_core import PydanticCustomError

from domain.zatca.codes import BuyerScheme, SellerScheme
from domain.zatca.fields import (
    BlankAsDefault,
    Code,
    Identifier,
    Label,
    Name,
    NumericCode,
    OmittedIfNone,
    StrictModel,
    Text,
    UpperCode,
)

# A QR has at most 1,000 base64 characters, which is 750 bytes. Its other fields take up to 390.
MAX_SELLER_NAME_BYTES = 360

VAT_NUMBER = re.compile("3[0-9]{13}3")
FOUR_DIGITS = re.compile("[0-9]{4}")
POSTAL_CODE = re.compile("[0-9]{5}")
IDENTIFIER = re.compile("[A-Za-z0-9]+")

_FIRST_DIGIT = {"CRN": "", "TIN": "3", "700": "7", "NAT": "1", "IQA": "2"}


def check_identifier_format(scheme: str, value: str) -> str | None:
    """Return an error message if `scheme` has a fixed format that `value` does not match, else None."""
    first_digit = _FIRST_DIGIT.get(scheme)
    if first_digit is None or (re.fullmatch("[0-9]{10}", value) and value.startswith(first_digit)):
        return None
    return f"A {scheme} number has 10 digits" + (f" and starts with {first_digit}" if first_digit else "")


def _build_pattern_validator(pattern: re.Pattern[str], message: str) -> AfterValidator:
    def validate_pattern(text: str) -> str:
        if not pattern.fullmatch(text):
            raise PydanticCustomError("string_pattern_mismatch", "{message}", {"message": message})
        return text

    return AfterValidator(validate_pattern)


def _normalize_saudi_vat_number(number: str) -> str:
    """Strip the separators and the SA prefix that ERPs add to a Saudi VAT number. Others are unchanged."""
    normalized = re.sub(r"[\s-]", "", number).upper().removeprefix("SA")
    return normalized if VAT_NUMBER.fullmatch(normalized) else number


TaxNumber = Annotated[Identifier, AfterValidator(_normalize_saudi_vat_number)]


def _validate_name_size(name: str) -> str:
    if (size := len(name.encode())) > MAX_SELLER_NAME_BYTES:
        raise PydanticCustomError(
            "string_too_long",
            "The name takes {size} bytes and the QR code holds {limit}; an Arabic letter takes two",
            {"size": size, "limit": MAX_SELLER_NAME_BYTES},
        )
    return name


class SellerId(StrictModel):
    scheme: NumericCode[SellerScheme] = Field(
        description="`CRN` commercial registration, `MOM` MOMRAH licence, `MLS` MHRSD licence, `SAG` MISA"
        " licence, `700` unified number or `OTH` other."
    )
    value: Annotated[
        Label, _build_pattern_validator(IDENTIFIER, "An identifier has only Latin letters and digits")
    ] = Field(description="Latin letters and digits. A `CRN` or a `700` number has 10 digits.")

    @model_validator(mode="after")
    def _validate_format(self) -> Self:
        if format_error := check_identifier_format(self.scheme, self.value):
            raise PydanticCustomError("string_pattern_mismatch", "{fault}", {"fault": format_error})
        return self


_AdditionalNumber = Annotated[
    Code, _build_pattern_validator(FOUR_DIGITS, "An additional number has 4 digits")
]


class SellerAddress(StrictModel):
    street: Text = Field(description="The street's name.")
    building_number: Annotated[
        Code, _build_pattern_validator(FOUR_DIGITS, "A building number has 4 digits")
    ] = Field(description="4 digits.")
    additional_number: OmittedIfNone[_AdditionalNumber | None] = Field(
        None, description="The national address's second 4-digit number."
    )
    district: Label = Field(description="The district's name.")
    city: Label = Field(description="The city's name.")
    postal_code: Annotated[Code, _build_pattern_validator(POSTAL_CODE, "A postal code has 5 digits")] = Field(
        description="5 digits."
    )
    country: BlankAsDefault[Literal["SA"]] = Field("SA", description="The seller is always in Saudi Arabia.")


class Seller(StrictModel):
    """The seller that every invoice of a signing unit shows. `--seller` takes it as a JSON file."""

    name: Annotated[Name, AfterValidator(_validate_name_size)] = Field(
        description="At most 360 bytes of UTF-8, which is 180 Arabic letters. From 128 bytes the QR code"
        " has a BER length (`81 nn`), as ZATCA's SDK writes it, and some other QR readers"
        " cannot decode that."
    )
    alternate_name: OmittedIfNone[Name | None] = Field(None, description="The name in a second language.")
    vat_number: Annotated[
        Code, _build_pattern_validator(VAT_NUMBER, "A VAT number has 15 digits, and starts and ends with 3")
    ] = Field(
        description="15 digits, of which the first and the last are 3. If the 11th is 1, it is a VAT"
        " group's, and onboarding needs `--member-tin`."
    )
    identifier: SellerId = Field(description="The seller's registration or licence number.")
    address: SellerAddress = Field(description="The national address.")


class BuyerId(StrictModel):
    scheme: NumericCode[BuyerScheme] = Field(
        description="One of a seller's schemes, or `TIN` tax identification number, `NAT` national ID,"
        " `GCC` GCC ID, `IQA` iqama or `PAS` passport."
    )
    value: Identifier = Field(description="Latin letters and digits.")


class BuyerAddress(StrictModel):
    """An incomplete address gives a warning on a standard invoice, not an error."""

    street: BlankAsDefault[Text | None] = Field(None, description="Expected of every buyer.")
    building_number: BlankAsDefault[Identifier | None] = Field(None, description="Expected of a Saudi buyer.")
    additional_number: BlankAsDefault[Identifier | None] = Field(
        None, description="The national address's second 4-digit number."
    )
    district: BlankAsDefault[Label | None] = Field(None, description="Expected of a Saudi buyer.")
    city: BlankAsDefault[Label | None] = Field(None, description="Expected of every buyer.")
    postal_code: BlankAsDefault[Identifier | None] = Field(
        None, description="Expected of a Saudi buyer: 5 digits."
    )
    country: BlankAsDefault[UpperCode] = Field("SA", description="An ISO 3166-1 two-letter code.")

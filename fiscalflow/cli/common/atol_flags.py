"""Validates the flags of `fiscalflow account atol`."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from stdnum.ru import inn

from domain.errors import CommandError
from domain.parsing import MalformedRequestError, validate_request
from domain.russia import TaxSystem, Vat
from domain.russia.fields import MAX_CONTACT_LENGTH, build_validation_error


def _validate_inn(text: str) -> str:
    if not inn.is_valid(text):
        raise build_validation_error("inn", "An INN has 10 or 12 digits, and its check digits must be valid.")
    return inn.compact(text)


def _validate_email(text: str) -> str:
    if len(text) > MAX_CONTACT_LENGTH or not re.fullmatch(r"[!-?A-~]+@[\w-]+(\.[\w-]+)+", text, re.ASCII):
        raise build_validation_error(
            "email", f"Give an email address of up to {MAX_CONTACT_LENGTH} Latin characters."
        )
    return text


_SingleLineText = Annotated[str, Field(min_length=1, max_length=256, pattern=r"^\P{C}+$")]


class AtolFlags(BaseModel):
    model_config = ConfigDict(str_strip_whitespace=True)

    login: _SingleLineText
    group: _SingleLineText
    inn: Annotated[str, AfterValidator(_validate_inn)]
    email: Annotated[str, AfterValidator(_validate_email)]
    payment_address: _SingleLineText
    tax_system: TaxSystem | None
    default_vat_rate: Vat | None
    other_payment: Literal["card", "prepayment", "credit", "counter_provision"] | None


def parse_atol_flags(**flags: object) -> AtolFlags:
    try:
        return validate_request(AtolFlags, flags)
    except MalformedRequestError as error:
        messages = (
            f"--{str(field_error.loc[1]).replace('_', '-')}: {field_error.msg}"
            for field_error in error.field_errors
        )
        raise CommandError("\n".join(messages)) from None

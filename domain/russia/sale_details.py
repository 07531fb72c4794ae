"""The optional objects of a sale request: a correction's basis, a line's marking and its supplier."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from domain.russia import fields
from domain.russia.codes import CorrectionType
from domain.russia.fields import RequestModel, build_nested_error


class Correction(RequestModel):
    """The basis of a correction receipt, which records a sale or refund that has no receipt, or a wrong one.

    To replace a wrong receipt, send a `refund_correction` with its lines, then a `sale_correction` with the
    right lines.
    """

    type: CorrectionType = Field(
        description="`self`, or `instruction` if the tax service ordered the correction."
    )
    base_date: fields.IsoDate = Field(
        description="The day of the sale that is corrected, not in the future. The cloud lists, reports"
        " and exports the correction under this day."
    )
    base_number: Annotated[fields.OrderNumber | None, fields.BlankAsNone] = Field(
        None,
        description="The number of the tax service's order, up to 32 characters. Required"
        " with `instruction`.",
    )
    original_fiscal_sign: Annotated[fields.FiscalSign | None, fields.BlankAsNone] = Field(
        None, description="The fiscal sign of the wrong receipt, if there was one (tag 1192)."
    )

    @model_validator(mode="after")
    def _require_order_number(self) -> Self:
        if self.type is CorrectionType.INSTRUCTION and not self.base_number:
            raise build_nested_error("missing", "Give the number of the tax service's order.", "base_number")
        return self


class Permission(RequestModel):
    """The response of the state's permission module (TS PIoT), which the POS asks before payment (tag 1260).

    Online, the ATOL group needs a register with that module. ATOL asks it about each line without a
    `permission`, and one refused code rejects the sale.
    """

    request_id: fields.PermissionToken = Field(description="The module's `reqId`.")
    timestamp: fields.PermissionTimestamp = Field(description="The module's `reqTimestamp`.")
    instance: fields.PermissionToken | None = Field(
        None, description="The module's `inst`, after an offline check."
    )
    version: fields.PermissionToken | None = Field(
        None, description="The module's `version`, after an offline check."
    )

    @model_validator(mode="after")
    def _require_both_offline_fields(self) -> Self:
        if bool(self.instance) != bool(self.version):
            raise build_nested_error(
                "missing",
                "An offline check has both an instance and a version.",
                "version" if self.instance else "instance",
            )
        return self


class Marking(RequestModel):
    """The Chestny Znak code of marked goods, such as milk, water or tobacco. A refund has the same code.

    Each marked piece has its own line, with quantity 1. Goods that are sold by weight or volume give their
    `measure` and any quantity. `payment_object` becomes 33, or 31 if it was 2 or 30 (excise goods).
    """

    code: fields.MarkingCode = Field(
        description="The scanned text, with its 1Dh bytes: a GS1 code, a tobacco pack's 29 characters, or"
        " a fur tag. In JSON, 1Dh is `\\u001d`, as in `0104601234567893215abcde\\u001d93dGVz`. A scanner's"
        " prefix and line break are removed."
    )
    permission: Permission | None = Field(None, description="The permission to sell this item.")
    fraction: fields.PackFraction | None = Field(
        None, description="The part of a pack, such as `1/2`, on a line of 1 piece."
    )


class Supplier(RequestModel):
    """The owner of an agent's line. A paying agent's further details (tag 1223) are not supported."""

    inn: fields.Inn = Field(description="The supplier's INN, of 10 or 12 digits.")
    name: Annotated[fields.Name | None, fields.BlankAsNone] = Field(None, description="The supplier's name.")
    phone: Annotated[fields.Phone | None, fields.BlankAsNone] = Field(
        None, description="A phone number, such as `+79001234567`."
    )

"""Settings that vary by register model and firmware."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from domain.russia import Vat


class RegisterSettings(BaseModel):
    """The `[driver]` table, at the end of the agent's file. In a variable: `FISCALFLOW_EDGE_DRIVER__FFD`."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    password: int = Field(30, ge=0, lt=2**32, repr=False, description="The system administrator's password.")
    ffd: Annotated[Literal["1.05", "1.2"], BeforeValidator(str)] = Field(
        "1.2",
        description="The receipt format that the register is registered for. 1.05 has no tag for units.",
    )
    close_command: Literal["FF45", "FF76", "FF78"] = Field(
        "FF45",
        description="The command that closes a receipt. Some firmware expects `FF76` (adds 5% and 7%)"
        " or `FF78` (adds 22%).",
    )
    unit_before_item: bool = Field(
        False, description="Set it for firmware that expects a line's tags before the line."
    )
    vat_bytes: dict[Vat, Annotated[int, Field(ge=0, le=255)]] = Field(
        default_factory=dict,
        description="Rate bytes that differ from the usual ones. Shtrih-Nano uses 0x90 for `22` and"
        " 0xA0 for `22/122`.",
    )
    check_vat_tables: bool = Field(
        True,
        description="Refuse a VAT rate that the firmware would alter. Turn it off if tables 6 and 17"
        " mean something else on this model.",
    )

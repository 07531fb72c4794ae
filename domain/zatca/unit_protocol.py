"""The messages between a Saudi edge unit and the cloud, in addition to those of the edge protocol."""

from datetime import datetime
from typing import Annotated, Any

from msgspec import Meta, Struct

from domain.diagnostics import Diagnostic
from domain.environment import Environment
from domain.workflow.document import Status

UNIT_PATH = "/api/v1/edge/unit"

_Identifier = Annotated[str, Meta(pattern=r"^[A-Za-z0-9+/=-]{1,100}\Z")]


class DeviceIdentity(Struct, frozen=True):
    """The tenant, environment and name that a device key identifies."""

    tenant: str
    environment: Environment
    name: str
    """The name of the device, and therefore of its unit."""
    simulator: str | None = None
    """The URL of the cloud's ZATCA simulator, if it uses one."""


class UnitRegistration(Struct, frozen=True):
    """The data that the cloud needs to report a unit's invoices. It has no private key, so cannot sign."""

    seller: dict[str, Any]
    token: Annotated[str, Meta(max_length=10_000)]
    secret: Annotated[str, Meta(max_length=1000)]

    def __repr__(self) -> str:
        return "UnitRegistration(…)"


class UnitRegistrationResult(Struct, frozen=True):
    unit: str


class EdgeInvoice(Struct, frozen=True, kw_only=True):
    """One entry of an edge unit's chain. It is sent as the `sale` field of an upload."""

    unit: _Identifier
    icv: Annotated[int, Meta(ge=1, le=2**53)]
    uuid: _Identifier
    hash: _Identifier
    first_hash: _Identifier
    """The hash of the invoice's first revision signed by this edge unit. Corrections have the same value."""
    issued_at: Annotated[datetime, Meta(tz=True)]
    """A correction keeps the issue time of the first signed revision, regardless of its `request`."""
    request: str
    xml: str


class ChainHead(Struct, frozen=True):
    """The last ICV in an edge unit's local chain."""

    unit: Annotated[str, Meta(pattern=r"^[0-9a-f]{32}\Z")]
    """The signing unit's ID."""
    icv: Annotated[int, Meta(ge=0, le=2**53)]
    """The last invoice counter value."""


class ReportingView(Struct, frozen=True, kw_only=True):
    """The fields of an invoice's view that are available only in the cloud."""

    status: Status
    success: bool = False
    authority_status: str | None = None
    errors: list[Diagnostic] = []
    warnings: list[Diagnostic] = []
    error_message: str | None = None
    in_doubt: bool = False
    next_attempt_at: str | None = None
    submitted_at: str | None = None
    cleared_at: str | None = None


class ReportingStatus(Struct, frozen=True):
    """The cloud's processing state of an edge unit's invoice."""

    view: ReportingView
    dismissed: bool = False
    forked: bool = False
    """True if another copy of this edge unit has signed on the same chain."""

"""Selects the tenant's unit that signs an invoice, or whose credentials send it.

Invoice errors:
- `NO_UNIT`: The tenant has no signing unit in the cloud in this environment.
- `UNIT_AT_TILL`: `unit` names a Saudi edge unit. Send the invoice to that edge unit.
- `UNKNOWN_UNIT`: `unit` names no signing unit, or is missing although the tenant has several.
"""

from collections.abc import Callable
from contextlib import suppress

from domain.diagnostics import Diagnostic
from domain.workflow.document import Document
from domain.workflow.events import SubmissionPrepared
from domain.workflow.results import AttemptFailure, FailureKind, FinalResult
from domain.zatca.unit import Unit
from domain.zatca.unit_checks import ONBOARD_HINT
from services.accounts import AccountRepository


async def select_unit(
    accounts: AccountRepository,
    document: Document,
    name: str | None,
    is_usable: Callable[[Unit], bool] = lambda unit: True,
) -> Unit | FinalResult:
    """Return the latest unit called `name`, or the only unit if `name` is None, or else a rejection."""
    origin = document.origin
    for bypass_cache in (False, True):
        all_units = await accounts.list_units(origin.tenant, origin.environment, bypass_cache=bypass_cache)
        # Only the edge device may append to the chain of a unit that it owns.
        units = {unit.name: unit for unit in all_units if unit.device is None}
        if name in units or (name is None and len(units) == 1):
            unit = units[name or next(iter(units))]
            # An unusable cached unit is reloaded, as an operator may have just replaced it.
            if bypass_cache or is_usable(unit):
                return unit
    if any(unit.device and unit.name == name for unit in all_units):
        return build_unit_rejection(
            "UNIT_AT_TILL", f"Only the edge unit {name!r} signs for this unit. Send it there."
        )
    if not units:
        return build_unit_rejection(
            "NO_UNIT", f"The tenant has no unit in {origin.environment}, except edge units. {ONBOARD_HINT}"
        )
    return build_unit_rejection(
        "UNKNOWN_UNIT", f"Name one of the tenant's units: {', '.join(sorted(units))}."
    )


def build_unit_rejection(code: str, message: str) -> FinalResult:
    return FinalResult("rejected", (Diagnostic(code, message, "unit"),))


async def find_successor(accounts: AccountRepository, unit: Unit) -> Unit | None:
    """Return the unit with the same name and VAT number that replaced `unit`, or None."""
    units = await accounts.list_units(unit.tenant, unit.environment)
    latest = [other for other in units if other.name == unit.name][-1]
    return latest if latest.id != unit.id and latest.seller.vat_number == unit.seller.vat_number else None


async def find_sending_unit(
    accounts: AccountRepository, document: Document, submission: SubmissionPrepared
) -> Unit | AttemptFailure:
    """Return the unit that signed `submission` or, if a restore discarded it, the latest of its name."""
    origin, name = document.origin, submission.metadata.get("unit")
    with suppress(LookupError):
        return await accounts.get_unit(origin.tenant, origin.environment, submission.account or "")
    units = await accounts.list_units(origin.tenant, origin.environment)
    if successors := [unit for unit in units if unit.name == name and unit.credentials]:
        return successors[-1]
    return AttemptFailure(FailureKind.ACCOUNT, f"The unit {name!r} does not exist. {ONBOARD_HINT}", False)

"""The routes that register an edge unit as a ZATCA unit. They require a device key."""

from fastapi import APIRouter, HTTPException, Request, Response
from msgspec.structs import replace

from domain.parsing import decode_struct
from domain.zatca.unit_protocol import UNIT_PATH, UnitRegistration, UnitRegistrationResult
from services import edge_units
from web.api.authentication import DevicePrincipal
from web.common.bodies import build_json_response, read_body_text

router = APIRouter(tags=["edge"])

_MAX_REGISTRATION_BYTES = 64 * 1024


@router.get(UNIT_PATH, name="get_posting")
async def get_device_identity(request: Request, principal: DevicePrincipal) -> Response:
    """Return the tenant, environment and name of this device's unit, even before it is registered."""
    try:
        identity = await edge_units.check_device_identity(principal.accounts, principal.key)
    except edge_units.UnitOwnershipError as error:
        raise HTTPException(409, str(error)) from None
    return build_json_response(replace(identity, simulator=(await request.app.state.services()).simulator))


@router.post(UNIT_PATH)
async def register_unit(request: Request, principal: DevicePrincipal) -> Response:
    """Store the token and secret of a unit whose private key stays in the shop. It is idempotent."""
    context, registration = (
        principal.documents.context,
        decode_struct(await read_body_text(request, _MAX_REGISTRATION_BYTES), UnitRegistration),
    )
    try:
        unit = await edge_units.register_unit(
            principal.accounts, context.store.records, principal.key, registration, context.clock()
        )
    except edge_units.UnitOwnershipError as error:
        raise HTTPException(409, str(error)) from None
    return build_json_response(UnitRegistrationResult(unit.id))

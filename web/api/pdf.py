"""The routes of the printed invoice, and of the logo and footer on it."""

from base64 import b64decode
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request, Response
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from domain.parsing import parse_request
from domain.zatca.invoice_document import build_field_error
from services.cpu_pool import run_cpu_bound
from services.printing.branding import load_branding, update_branding, validate_footer
from services.printing.errors import NotPrintableError
from services.printing.invoices import format_print_error, print_invoice
from services.printing.logo import InvalidLogoError, normalize_logo
from services.printing.rendering import Layout
from web.api.authentication import ClientPrincipal
from web.common.bodies import build_json_response, read_body_text
from web.common.downloads import build_download_headers
from web.common.schemas import ERROR_RESPONSES, OpenApiResponses

PDF_MEDIA_TYPE = "application/pdf"

router = APIRouter(prefix="/api/v1", tags=["invoices"], responses=ERROR_RESPONSES)


class Branding(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    logo: str | None = Field(default=None, description="A PNG or JPEG image, as base64. null removes it")
    footer: Annotated[str, AfterValidator(validate_footer)] = Field(
        "", description="Up to 300 characters, in three lines"
    )


_BRANDING_RESPONSES: OpenApiResponses = {200: {"model": Branding}}
_BRANDING_BODY = {"required": True, "content": {"application/json": {"schema": Branding.model_json_schema()}}}


@router.get(
    "/invoices/{invoice_id}/pdf", response_class=Response, responses={200: {"content": {PDF_MEDIA_TYPE: {}}}}
)
async def download_pdf(
    principal: ClientPrincipal,
    invoice_id: str,
    layout: Annotated[Layout, Query(description="`receipt` is 80 mm wide")] = "a4",
) -> Response:
    """Return the invoice as PDF/A-3b with its legal XML attached, or 409 if it may not be handed over."""
    document = (await principal.load_document("invoice", invoice_id)).document
    try:
        printed = await print_invoice(
            principal.documents.context.store.records, principal.accounts, document, layout
        )
    except NotPrintableError as error:
        raise HTTPException(409, format_print_error(document, error)) from None
    return Response(printed.pdf, headers=build_download_headers(printed.file_name), media_type=PDF_MEDIA_TYPE)


@router.get("/branding", responses=_BRANDING_RESPONSES)
async def get_branding(principal: ClientPrincipal) -> Response:
    """Return the logo, as scaled for printing, and the footer."""
    records, key = principal.documents.context.store.records, principal.key
    return build_json_response(await load_branding(records, key.tenant, key.environment))


@router.patch("/branding", responses=_BRANDING_RESPONSES, openapi_extra={"requestBody": _BRANDING_BODY})
async def patch_branding(request: Request, principal: ClientPrincipal) -> Response:
    """Set the logo, the footer or both, in the key's environment. An omitted field keeps its value."""
    records, key = principal.documents.context.store.records, principal.key
    branding = parse_request(Branding, await read_body_text(request))
    changes = branding.model_dump(exclude_unset=True)
    if branding.logo is not None:
        try:
            changes["logo"] = await run_cpu_bound(key.tenant, normalize_logo, _decode_logo(branding.logo))
        except InvalidLogoError as error:
            raise build_field_error(str(error), "logo") from None
    await update_branding(records, key.tenant, key.environment, changes)
    return await get_branding(principal)


def _decode_logo(text: str) -> bytes:
    try:
        return b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise InvalidLogoError("The logo must be base64, without a `data:` prefix.") from None

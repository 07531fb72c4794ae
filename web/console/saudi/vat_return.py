"""The VAT return on the Reports page, and the files of the return and the sales register."""

from fastapi import Request, Response
from msgspec.structs import replace

from projections.kinds.vat_return import VatReturn
from services.projection_upgrade import upgrade_scope_for_request
from services.queries import month_end
from services.queries.search import DocumentFilter
from web.api import reports as report_api
from web.console.rendering import create_router, parse_query
from web.console.session import ConsoleSession, ReadSession

router = create_router()


async def load_vat_return(session: ConsoleSession, period: DocumentFilter) -> VatReturn | None:
    """Return the VAT return of `period`, or None if the tenant has never stored an invoice."""
    period = replace(period, kind=month_end.KIND)
    scope = month_end.build_scope(period)
    if not await session.store.projections.count_by_state(scope):
        return None
    await upgrade_scope_for_request(session.store, scope)
    return await month_end.build_vat_return(session.store, period)


@router.get("/reports/vat-return")
async def download_vat_return(request: Request, session: ReadSession) -> Response:
    return await report_api.get_vat_return(session, parse_query(request, report_api.ReturnQuery))


@router.get("/reports/sales-register")
async def download_sales_register(request: Request, session: ReadSession) -> Response:
    return await report_api.get_sales_register(session, parse_query(request, report_api.RegisterQuery))

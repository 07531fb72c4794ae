"""The Reports page: a period's totals, its tax return, and the files for an accountant."""

from collections.abc import Iterator
from datetime import date, timedelta
from typing import NamedTuple

from fastapi import HTTPException, Request, Response
from msgspec.structs import replace

from projections.report import ReportRow, calculate_total_rows
from services.queries.report import CorruptDocumentError, build_report
from services.queries.search import DocumentFilter
from web.api import reports as report_api
from web.console.document_list import PeriodQuery, list_locations
from web.console.rendering import create_router, parse_query, render_page
from web.console.saudi.vat_return import load_vat_return
from web.console.session import ReadSession

router = create_router()


class PeriodPreset(NamedTuple):
    label: str
    date_from: date
    date_to: date


@router.get("/reports")
async def show_reports(request: Request, session: ReadSession) -> Response:
    """Show the report of the selected period. It reads each document, so no period is selected by default."""
    query = parse_query(request, PeriodQuery)
    period = DocumentFilter(
        session.key.tenant,
        session.key.environment,
        location=query.location,
        date_from=query.date_from,
        date_to=query.date_to,
    )
    rows, vat_return, has_period = [], None, bool(query.date_from or query.date_to)
    if has_period:
        try:
            rows = await build_report(session.store, period)
            vat_return = await load_vat_return(session, period)
        except CorruptDocumentError as error:
            raise HTTPException(500, str(error)) from None
    return render_page(
        request,
        "reports",
        query=query,
        parameters=query.model_dump(mode="json", by_alias=True),
        has_period=has_period,
        presets=list(_iter_presets(session.now.astimezone(session.zone).date())),
        locations=await list_locations(session, [query.location, *(row.location for row in rows)]),
        totals=calculate_total_rows(rows),
        rate_totals=_sum_by_rate(rows),
        vat_return=vat_return,
    )


@router.get("/reports/report")
async def download_report(request: Request, session: ReadSession) -> Response:
    query = parse_query(request, report_api.ReportQuery)
    return await report_api.get_report(session, query)


def _sum_by_rate(rows: list[ReportRow]) -> list[ReportRow]:
    return [
        replace(total, rate=rate)
        for rate in sorted({row.rate for row in rows})
        for total in calculate_total_rows(row for row in rows if row.rate == rate)
    ]


def _iter_presets(today: date) -> Iterator[PeriodPreset]:
    month_start, quarter_start = today.replace(day=1), _get_quarter_start(today)
    last_month_end, last_quarter_end = month_start - timedelta(days=1), quarter_start - timedelta(days=1)
    yield PeriodPreset("Today", today, today)
    yield PeriodPreset("This month", month_start, today)
    yield PeriodPreset("Last month", last_month_end.replace(day=1), last_month_end)
    yield PeriodPreset("Last quarter", _get_quarter_start(last_quarter_end), last_quarter_end)


def _get_quarter_start(day: date) -> date:
    return date(day.year, day.month - (day.month - 1) % 3, 1)

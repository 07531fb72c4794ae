"""The routes that serve the accounting report, the Saudi VAT return and the sales register."""

import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal, Self

import msgspec
from fastapi import APIRouter, HTTPException, Query, Response
from fastapi.responses import FileResponse
from msgspec import Struct
from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema, field_validator, model_validator
from starlette.background import BackgroundTask

from projections.document_kind import list_sale_kinds
from projections.kinds.sales_register import REGISTER_COLUMNS, RegisterRow
from projections.kinds.vat_return import RETURN_COLUMNS, VatReturn, list_return_rows
from projections.report import render_report
from services.cpu_pool import run_by_size
from services.projection_upgrade import upgrade_scope_for_request
from services.queries import month_end
from services.queries.report import CorruptDocumentError, build_report
from services.queries.search import DocumentFilter
from services.table_files import MEDIA_TYPES, FileFormat, SpooledTable, write_table
from web.api.authentication import ApiPrincipal, ClientPrincipal
from web.api.kind_parameter import validate_kind
from web.common.downloads import build_download_headers
from web.common.schemas import ERROR_RESPONSES, OpenApiResponses, describe_response

# For OpenAPI only: `validate_kind` checks against the kinds that the installation has.
_SaleKind = Annotated[str, WithJsonSchema({"type": "string", "enum": ["invoice", "receipt"]})]

_REPORT_ROW_LENGTH = 200
_CURSOR_PATTERN = re.compile(rb"(position|backdated) [0-9T:a-f. -]+")

router = APIRouter(prefix="/api/v1", tags=["reports"], responses=ERROR_RESPONSES)


class PeriodQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    date_from: date | None = Field(None, description="The first day, in the seller's time zone")
    date_to: date | None = Field(None, description="The last day, inclusive")
    location: str | None = Field(
        None, alias="place", max_length=1000, description="A shop's or a unit's name"
    )
    decimal_comma: bool = Field(False, description="CSV with semicolons and decimal commas")

    @model_validator(mode="after")
    def _validate_date_range(self) -> Self:
        if (self.date_from or date.min) > (self.date_to or date.max):
            raise ValueError("date_from is after date_to")
        return self

    def build_filter(self, principal: ApiPrincipal, kind: str | None) -> DocumentFilter:
        return DocumentFilter(
            principal.key.tenant,
            principal.key.environment,
            kind=kind,
            location=self.location,
            date_from=self.date_from,
            date_to=self.date_to,
        )


class ReportQuery(PeriodQuery):
    kind: _SaleKind | None = Field(None, description="Only this kind of sale")
    format: Literal["json", "csv"] = Field("json", description="The response's format")


class ReturnQuery(PeriodQuery):
    format: Literal["json", "csv", "xlsx"] = Field("json", description="The response's format")


class RegisterQuery(ReturnQuery):
    limit: int = Field(1000, ge=1, le=1000, description="For JSON. A file has every row")
    cursor: str | None = Field(None, max_length=200, description="`next_cursor` of the previous page")

    @field_validator("cursor")
    @classmethod
    def _validate_cursor(cls, cursor: str | None) -> str | None:
        if cursor and not _CURSOR_PATTERN.fullmatch(urlsafe_b64decode(cursor + "==")):
            raise ValueError("cursor must be the next_cursor of a previous page")
        return cursor

    def decode_cursor(self) -> month_end.PeriodCursor | None:
        if not self.cursor:
            return None
        return month_end.PeriodCursor._make(urlsafe_b64decode(self.cursor + "==").decode().split(" ", 1))


class RegisterPage(Struct):
    invoices: list[RegisterRow]
    """The rows in the order of issue."""
    next_cursor: str | None
    """The `cursor` of the next page, or None on the last."""


def _describe_responses(json_type: type[Struct]) -> OpenApiResponses:
    file_content: dict[str, object] = {name.partition(";")[0]: {} for name in MEDIA_TYPES.values()}
    return {200: describe_response(json_type)[200] | {"content": file_content}}


@router.get("/report", responses={200: {"content": {"application/json": {}, "text/csv": {}}}})
async def get_report(principal: ClientPrincipal, query: Annotated[ReportQuery, Query()]) -> Response:
    """Return sales by shop or unit, local day of issue and VAT rate.

    In each `ReportRow`, received = accepted + rejected + pending + in doubt.
    """
    store = principal.documents.context.store
    document_filter = query.build_filter(principal, validate_kind(query.kind, list_sale_kinds(store.kinds)))
    with _report_corruption():
        rows = await build_report(store, document_filter)
    body = await run_by_size(
        principal.key.tenant,
        len(rows) * _REPORT_ROW_LENGTH,
        render_report,
        msgspec.msgpack.encode(rows),  # Pickling the rows would hold the GIL ten times as long.
        query.format == "csv",
        query.decimal_comma,
    )
    if query.format == "json":
        return Response(body, media_type="application/json")
    return Response(body, 200, build_download_headers("report.csv"), MEDIA_TYPES["csv"])


@router.get("/vat-return", responses=_describe_responses(VatReturn))
async def get_vat_return(principal: ClientPrincipal, query: Annotated[ReturnQuery, Query()]) -> Response:
    """Return the sales boxes of the Saudi VAT return, in riyals.

    An invoice counts at the earlier of its supply and issue dates, and a note at its issue date.
    """
    store, period = principal.documents.context.store, query.build_filter(principal, month_end.KIND)
    await upgrade_scope_for_request(store, month_end.build_scope(period))
    with _report_corruption():
        vat_return = await month_end.build_vat_return(store, period)
    if query.format == "json":
        return Response(msgspec.json.encode(vat_return), media_type="application/json")

    async def write_rows(table: SpooledTable) -> None:
        table.append_rows(list_return_rows(vat_return))

    return await _build_file_response(
        period.tenant, "VAT return", RETURN_COLUMNS, write_rows, query.format, query.decimal_comma
    )


@router.get("/sales-register", responses=_describe_responses(RegisterPage))
async def get_sales_register(
    principal: ClientPrincipal, query: Annotated[RegisterQuery, Query()]
) -> Response:
    """Return a row for each invoice of the period's VAT return, oldest first."""
    store, period = principal.documents.context.store, query.build_filter(principal, month_end.KIND)
    await upgrade_scope_for_request(store, month_end.build_scope(period))
    with _report_corruption():
        if query.format != "json":
            return await _build_file_response(
                period.tenant,
                "Sales register",
                REGISTER_COLUMNS,
                lambda table: month_end.write_register_rows(store, period, table),
                query.format,
                query.decimal_comma,
            )
        rows, cursor = await month_end.get_register_page(store, period, query.limit, query.decode_cursor())
    next_cursor = urlsafe_b64encode(" ".join(cursor).encode()).decode().rstrip("=") if cursor else None
    return Response(msgspec.json.encode(RegisterPage(rows, next_cursor)), media_type="application/json")


@contextmanager
def _report_corruption() -> Iterator[None]:
    try:
        yield
    except CorruptDocumentError as error:
        raise HTTPException(500, str(error)) from None


async def _build_file_response(
    tenant: str,
    title: str,
    columns: Sequence[str],
    write_rows: Callable[[SpooledTable], Awaitable[object]],
    file_format: FileFormat,
    decimal_comma: bool,
) -> Response:
    # If the response is never sent, the directory's finalizer deletes it.
    directory = TemporaryDirectory(prefix="fiscalflow-")
    table = SpooledTable(Path(directory.name, "rows"), title, columns)
    path = Path(directory.name, f"{title.lower().replace(' ', '-')}.{file_format}")
    try:
        await write_rows(table)
        await run_by_size(tenant, table.size, write_table, table, path, file_format, decimal_comma)
    except BaseException:
        directory.cleanup()
        raise
    return FileResponse(
        path,
        200,
        build_download_headers(path.name),
        MEDIA_TYPES[file_format],
        BackgroundTask(directory.cleanup),
    )

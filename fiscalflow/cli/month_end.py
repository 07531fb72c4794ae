"""`fiscalflow vat-return` and `sales-register`."""

__lazy_modules__ = [
    "fiscalflow.cli.common.filters",
    "fiscalflow.cli.common.progress",
    "fiscalflow.cli.common.store_factory",
    "handlers.ports",
    "msgspec",
    "projections.kinds.sales_register",
    "projections.kinds.vat_return",
    "services.queries.month_end",
    "services.queries.search",
    "services.table_files",
]

import logging
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import msgspec
import typer

from domain.errors import CommandError
from fiscalflow.cli.common.filters import FilterOptions, parse_filters
from fiscalflow.cli.common.groups import AsyncTyper
from fiscalflow.cli.common.options import (
    CsvOption,
    DataOption,
    DecimalCommaOption,
    EnvironmentFilterOption,
    JsonOption,
    LocationOption,
    PeriodEndOption,
    PeriodStartOption,
    require_parent_directory,
)
from fiscalflow.cli.common.progress import show_progress
from fiscalflow.cli.common.store_factory import open_store
from fiscalflow.cli.common.terminal import print_json, print_line, print_stderr, print_table
from fiscalflow.escaping import escape_control_characters
from handlers.ports import Store
from projections.kinds.sales_register import REGISTER_COLUMNS
from projections.kinds.vat_return import RETURN_COLUMNS, VatReturn, list_return_rows
from services.queries.month_end import KIND, build_vat_return, select_active_periods, write_register_rows
from services.queries.search import DocumentFilter
from services.table_files import SpooledTable, write_table

_PRINTED_TEXT_COLUMNS = ("issue_date", "invoice_number", "invoice_type", "buyer_name", "currency")
_PRINTED_AMOUNT_COLUMNS = ("net_in_sar", "vat_in_sar", "total_in_sar")

_TenantOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Its ID or name. Default: the only one with invoices.")
]
_KindOption = Annotated[str | None, typer.Option(metavar="NAME", help="Only invoice.")]
_OutputOption = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write a .xlsx file, or else CSV.")
]

app = AsyncTyper(log_level=logging.ERROR)


@dataclass(frozen=True)
class _OutputOptions:
    as_csv: bool
    path: Path | None
    decimal_comma: bool
    as_json: bool

    def __post_init__(self) -> None:
        if self.is_file and self.as_json:
            raise CommandError("Specify either --json or a file format, not both.")
        if self.is_xlsx and (self.as_csv or self.decimal_comma):
            raise CommandError(f"--csv and --decimal-comma do not apply to {self.path}.")
        if self.path:
            require_parent_directory(self.path)

    @property
    def is_file(self) -> bool:
        return bool(self.as_csv or self.path or self.decimal_comma)

    @property
    def is_xlsx(self) -> bool:
        return self.path is not None and self.path.suffix.lower() == ".xlsx"


@app.async_command("vat-return")
async def print_vat_return(
    data: DataOption = None,
    tenant: _TenantOption = None,
    environment: EnvironmentFilterOption = None,
    kind: _KindOption = None,
    location: LocationOption = None,
    date_from: PeriodStartOption = None,
    date_to: PeriodEndOption = None,
    as_csv: CsvOption = False,
    output: _OutputOption = None,
    decimal_comma: DecimalCommaOption = False,
    as_json: JsonOption = False,
) -> None:
    """Total a period's invoices in the sales boxes of the Saudi VAT return.

    It covers one tenant and environment, and only accepted invoices. An invoice counts at the earlier of its
    supply and issue dates, and a note at its issue date. It files nothing.
    """
    output_options = _OutputOptions(as_csv, output, decimal_comma, as_json)
    async with open_store(data) as store:
        period = await _select_period(
            store, FilterOptions(tenant, environment, kind, location, date_from, date_to)
        )
        with show_progress() as progress:
            vat_return = await build_vat_return(store, period, progress)
    if as_json:
        print_json(msgspec.to_builtins(vat_return))
    elif output_options.is_file:
        with _create_table("VAT return", RETURN_COLUMNS) as table:
            table.append_rows(list_return_rows(vat_return))
            _write_file(table, output_options, "the VAT return")
    else:
        _print_return_table(period, vat_return)
    _print_warnings(vat_return)


@app.async_command("sales-register")
async def print_sales_register(
    data: DataOption = None,
    tenant: _TenantOption = None,
    environment: EnvironmentFilterOption = None,
    kind: _KindOption = None,
    location: LocationOption = None,
    date_from: PeriodStartOption = None,
    date_to: PeriodEndOption = None,
    as_csv: CsvOption = False,
    output: _OutputOption = None,
    decimal_comma: DecimalCommaOption = False,
    as_json: JsonOption = False,
) -> None:
    """List each invoice of a period's Saudi VAT return, with its amounts in riyals."""
    output_options = _OutputOptions(as_csv, output, decimal_comma, as_json)
    with _create_table("Sales register", REGISTER_COLUMNS) as table:
        async with open_store(data) as store:
            period = await _select_period(
                store, FilterOptions(tenant, environment, kind, location, date_from, date_to)
            )
            with show_progress() as progress:
                row_count = await write_register_rows(store, period, table, progress)
        if as_json:
            _print_register_json(table)
        elif output_options.is_file:
            _write_file(table, output_options, f"{row_count:,} rows")
        elif row_count:
            _print_register_table(table)
        else:
            print_line("No invoices.")


async def _select_period(store: Store, options: FilterOptions) -> DocumentFilter:
    """Return the one tenant and environment with invoices. A return must not add up several taxpayers."""
    filters = await parse_filters(store, options, sales_only=True)
    if not filters:
        raise CommandError("There is no tenant, so there are no invoices.")
    if filters[0].kind not in (None, KIND):
        raise CommandError(f"--kind must be {KIND}. `fiscalflow report` totals other sales.")
    candidates = await select_active_periods(store, filters) if len(filters) > 1 else filters
    if len(candidates) > 1:
        names = "; ".join(f"{period.tenant}, {period.environment}" for period in candidates[:10])
        raise CommandError(f"Select one --tenant and --environment. These have invoices: {names}.")
    return (candidates or filters)[0]


@contextmanager
def _create_table(title: str, columns: tuple[str, ...]) -> Iterator[SpooledTable]:
    with TemporaryDirectory(prefix="fiscalflow-") as directory:
        yield SpooledTable(Path(directory, "rows"), title, columns)


def _write_file(table: SpooledTable, options: _OutputOptions, description: str) -> None:
    temporary_path = table.path.with_name("output")
    write_table(table, temporary_path, "xlsx" if options.is_xlsx else "csv", options.decimal_comma)
    with temporary_path.open("rb") as source:
        if options.path is None:
            shutil.copyfileobj(source, sys.stdout.buffer)
            return
        with options.path.open("wb") as target:
            shutil.copyfileobj(source, target)
    print_line(f"Wrote {description} to {options.path}.")


def _print_return_table(period: DocumentFilter, vat_return: VatReturn) -> None:
    dates = f"{period.date_from or 'the first invoice'} to {period.date_to or 'the last invoice'}"
    title = f"{period.tenant}, {period.environment}: " if vat_return.invoices else ""
    print_line(f"{title}VAT return in SAR, from {dates}. Invoices: {vat_return.invoices:,}.")
    headings = [column.upper() for column in RETURN_COLUMNS]
    rows = ([_format_cell(value) for value in row] for row in list_return_rows(vat_return))
    print_table([headings, *rows], RETURN_COLUMNS.index("invoices"))


def _print_warnings(vat_return: VatReturn) -> None:
    if unsettled_count := sum(
        group.invoices for group in (vat_return.pending, vat_return.in_doubt, vat_return.rejected)
    ):
        print_stderr(
            f"Pending, in doubt or rejected: {unsettled_count:,}. They are in no box until they are "
            "accepted. `fiscalflow status` shows why they are not."
        )
    for group in vat_return.issued_for_earlier_periods:
        print_stderr(
            f"Issued in this period for supplies in {group.month}: {group.invoices:,}, with VAT of "
            f"{group.vat:,}. They count in that period's return: amend it if it was filed without them."
        )


def _print_register_json(table: SpooledTable) -> None:
    """Print the API's response as a single page, without holding every row in memory."""
    output, separator = sys.stdout.buffer, b""
    output.write(b'{"invoices":[')
    for rows in table.iter_batches():
        for row in rows:
            output.write(separator + msgspec.json.encode(dict(zip(table.columns, row, strict=True))))
            separator = b","
    output.write(b'],"next_cursor":null}\n')


def _print_register_table(table: SpooledTable) -> None:
    columns = (*_PRINTED_TEXT_COLUMNS, *_PRINTED_AMOUNT_COLUMNS)
    indexes = [table.columns.index(column) for column in columns]
    lines = [[_format_cell(row[index]) for index in indexes] for rows in table.iter_batches() for row in rows]
    print_table(
        [[column.replace("_", " ").upper() for column in columns], *lines], len(_PRINTED_TEXT_COLUMNS)
    )


def _format_cell(value: object) -> str:
    if isinstance(value, Decimal | int):
        return f"{value:,}"
    return "" if value is None else escape_control_characters(value)

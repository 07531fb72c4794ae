"""`fiscalflow verify`, `report` and `export`."""

__lazy_modules__ = [
    "fiscalflow.cli.common.filters",
    "fiscalflow.cli.common.progress",
    "fiscalflow.cli.common.store_factory",
    "fiscalflow.runtime.wiring",
    "msgspec",
    "projections.report",
    "projections.turnover",
    "services.maintenance.archive",
    "services.maintenance.verify",
    "services.queries.report",
    "services.scan_pool",
]

import logging
import os
import sys
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from domain.errors import CommandError
from fiscalflow.cli.common.filters import FilterOptions, parse_filters
from fiscalflow.cli.common.groups import AsyncTyper
from fiscalflow.cli.common.options import (
    CsvOption,
    DataOption,
    DateFromOption,
    DateToOption,
    DecimalCommaOption,
    EnvironmentFilterOption,
    JsonOption,
    KindOption,
    LocationOption,
    TenantOption,
    parse_optional_path,
    require_parent_directory,
)
from fiscalflow.cli.common.progress import estimate_document_count, show_progress
from fiscalflow.cli.common.store_factory import (
    get_server_time,
    is_azure_selected,
    load_common_settings,
    open_store,
)
from fiscalflow.cli.common.terminal import print_json, print_line, print_stderr, print_table
from fiscalflow.escaping import escape_control_characters
from fiscalflow.runtime.wiring import KINDS
from projections.report import UNKNOWN_AMOUNT_TEXT, ReportRow, calculate_total_rows, render_csv
from projections.turnover import RATE_NOT_STATED
from services.maintenance.archive import export_archive, verify_archive
from services.maintenance.verify import verify_store
from services.queries.report import build_report
from services.scan_pool import StoreLocation

_HEADINGS = {
    "day": "DAY",
    "location": "SHOP OR UNIT",
    "rate": "VAT RATE",
    "received": "RECEIVED",
    "accepted": "ACCEPTED",
    "rejected": "REJECTED",
    "pending": "PENDING",
    "in_doubt": "IN DOUBT",
    "accepted_net": "NET",
    "accepted_vat": "VAT",
    "accepted_total": "TOTAL",
}
_TEXT_COLUMN_COUNT = 3

app = AsyncTyper(log_level=logging.ERROR)


@app.async_command("verify")
async def verify_documents(
    archive: Annotated[
        Path | None, typer.Argument(metavar="ARCHIVE", help="Check this export, with no store.")
    ] = None,
    data: DataOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check streams, intake, projections, chains and signatures. Exits with 1 if anything is wrong.

    It only reads. It does not check ZATCA's stamp on a cleared copy or a register's fiscal sign, and does not
    ask the authorities what they hold.
    """
    digest = None
    if archive and archive.is_dir():
        raise CommandError(f"{archive} is a directory. To check a data directory, put --data before it.")
    if archive:
        with archive.open("rb") as file, show_progress() as progress:
            verification, exported = verify_archive(file, KINDS, progress)
        digest = exported and exported.digest
    else:
        async with open_store(data) as store:
            with show_progress(await estimate_document_count(store), {"Links": None}) as progress:
                verification = await verify_store(
                    store, await get_server_time(data), progress, _locate_store(data)
                )
    if as_json:
        print_json(msgspec.to_builtins(verification) | ({"digest": digest} if digest else {}))
    else:
        for label, diagnostics in (("Note", verification.notes), ("WRONG", verification.errors)):
            for diagnostic in diagnostics:
                print_line(f"{label}: {diagnostic.subject}: {diagnostic.message}")
        chain_entries_text = "" if archive else f", links: {verification.chain_entry_count:,}"
        print_line(
            f"Documents: {verification.documents:,}, signatures: "
            f"{verification.signatures:,}{chain_entries_text}."
        )
        if digest:
            print_line(f"Compare its digest with the stored digest: {digest}")
        truncation_note = (
            f" The first {len(verification.errors):,} are listed."
            if verification.error_count > len(verification.errors)
            else ""
        )
        advice = "docs/how-to/restore-a-host.md#repair-a-damaged-file says what to do about each."
        print_line(
            f"Problems: {verification.error_count:,}.{truncation_note} {advice}"
            if verification.error_count
            else "Nothing is wrong."
        )
    if verification.error_count:
        raise typer.Exit(1)


@app.async_command("report")
async def print_report(
    data: DataOption = None,
    tenant: TenantOption = None,
    environment: EnvironmentFilterOption = None,
    kind: KindOption = None,
    location: LocationOption = None,
    date_from: DateFromOption = None,
    date_to: DateToOption = None,
    as_csv: CsvOption = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write CSV here.")
    ] = None,
    decimal_comma: DecimalCommaOption = False,
    as_json: JsonOption = False,
) -> None:
    """Total sales by shop or unit, local day and VAT rate.

    The table has the main columns, and CSV and JSON have them all. Only accepted documents count towards the
    VAT.
    """
    filter_options = FilterOptions(tenant, environment, kind, location, date_from, date_to)
    is_csv = as_csv or output or decimal_comma
    if is_csv and as_json:
        raise CommandError("Specify either JSON or CSV, not both.")
    if output:
        require_parent_directory(output)
    async with open_store(data) as store:
        filters = await parse_filters(store, filter_options, sales_only=True)
        with show_progress() as progress:
            rows = await build_report(store, *filters, progress=progress)
    if as_json:
        print_json(msgspec.to_builtins({"rows": rows, "totals": calculate_total_rows(rows)}))
    elif output:
        output.write_bytes(render_csv(rows, decimal_comma=decimal_comma))
        print_line(f"Wrote {len(rows):,} rows to {output}.")
    elif is_csv:
        sys.stdout.buffer.write(render_csv(rows, decimal_comma=decimal_comma))
    else:
        for total in calculate_total_rows(rows):
            _print_report_table(
                [row for row in rows if _format_title(row) == _format_title(total)],
                total,
                store.kinds[total.kind].tax_currency,
            )
        if not rows:
            print_line("No sales.")
    if unsettled_count := sum(row.pending + row.in_doubt for row in rows):
        print_stderr(
            f"Pending or in doubt: {unsettled_count:,}. They are in no accepted total, "
            "and so in no VAT, until they are settled. `fiscalflow status` shows why they are unsettled."
        )


@app.async_command("export")
async def export_documents(
    archive: Annotated[
        Path | None,
        typer.Argument(
            metavar="ARCHIVE", parser=parse_optional_path, help="Default: fiscalflow-export-TIME.tar.gz"
        ),
    ] = None,
    data: DataOption = None,
    tenant: TenantOption = None,
    environment: EnvironmentFilterOption = None,
    kind: KindOption = None,
    location: LocationOption = None,
    date_from: DateFromOption = None,
    date_to: DateToOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a period's legal documents and audit trail to an archive that `verify` checks offline.

    The archive is not signed, so keep the digest that this prints somewhere else.
    """
    filter_options = FilterOptions(tenant, environment, kind, location, date_from, date_to)
    now = await get_server_time(data)
    path = archive or Path(f"fiscalflow-export-{now:%Y%m%dT%H%M%SZ}.tar.gz")
    if path.exists():
        raise CommandError(f"{path} exists. An export never overwrites a file: specify a new path.")
    require_parent_directory(path)
    temporary_path = path.with_name(f"{path.name}.part")
    async with open_store(data) as store:
        filters = await parse_filters(store, filter_options, sales_only=True)
        if not filters:
            raise CommandError("There is no tenant, so there is nothing to export.")
        try:
            with (
                open(temporary_path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file,
                show_progress() as progress,
            ):
                exported = await export_archive(store, filters, file, now, progress, _locate_store(data))
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    if as_json:
        print_json({"archive": path, **msgspec.to_builtins(exported)})
    else:
        print_line(f"Exported {exported.documents:,} documents to {path}.")
        print_line(f"Store its digest separately: {exported.digest}")


def _locate_store(data: Path | None) -> StoreLocation | None:
    """Return None on Azure, where a job waits for the network and more processes would not help."""
    return None if is_azure_selected(data) else StoreLocation(open_store, load_common_settings(data).data)


def _format_title(row: ReportRow) -> str:
    return f"{row.tenant}, {row.environment}: {row.kind}s in {row.currency}"


def _print_report_table(rows: list[ReportRow], total: ReportRow, tax_currency: str | None) -> None:
    is_foreign_currency = total.currency != tax_currency
    headings = _HEADINGS | (
        {"accepted_vat_in_tax_currency": f"VAT IN {tax_currency}"} if is_foreign_currency else {}
    )
    lines = [list(headings.values())]
    for row in (*rows, msgspec.structs.replace(total, day="Total")):
        lines.append([_format_cell(getattr(row, name)) for name in headings])
    print_line(_format_title(total))
    print_table(lines, _TEXT_COLUMN_COUNT)
    print_line(
        f"Received {total.received_total:,} = accepted {total.accepted_total:,}"
        f" + rejected {total.rejected_total:,}"
        f" + pending {total.pending_total:,} + in doubt {total.in_doubt_total:,}"
    )
    if prepayment_total := sum(row.counted_earlier for row in rows if row.rate == RATE_NOT_STATED):
        print_line(
            f"The VAT total is unknown: receipts settle {prepayment_total:,} of prepayments at no stated"
            " rate. Have the POS name them in prepayment_receipts."
        )
    print_line("")


def _format_cell(value: object) -> str:
    if value is None:
        return UNKNOWN_AMOUNT_TEXT
    return escape_control_characters(value) if isinstance(value, str) else f"{value:,}"

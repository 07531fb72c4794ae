"""The Upload page, and the JSON routes that its script calls.

The browser keeps the file and its progress, so no instance stores either, and every request is short.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated

from fastapi import HTTPException, Request, Response
from msgspec import Meta, Struct

from domain.diagnostics import Diagnostic
from domain.parsing import decode_struct
from services.cpu_pool import run_by_size
from services.spreadsheets import SpreadsheetFile, SpreadsheetReader, UnreadableSpreadsheetError
from services.table_files import MEDIA_TYPES
from web.api.batches import BatchLimiter
from web.common.bodies import build_json_response, read_body_text
from web.common.downloads import build_download_headers
from web.console.rendering import create_router, render_page
from web.console.saudi import upload_steps
from web.console.saudi.upload_steps import UploadEntry, UploadResult
from web.console.session import ConsoleSession, WriteSession, require_same_key

MAX_FILE_BYTES = 10 * 1024 * 1024
MAX_INVOICES = 20_000
BATCH_SIZE = 50

_MAX_BODY_BYTES = 3 * MAX_FILE_BYTES
"""The file in base64, with the errors of its invoices."""
_WORKBOOK_SIGNATURE = b"PK"

router = create_router()


class _FileRequest(Struct):
    file: SpreadsheetFile
    errors: dict[int, list[Diagnostic]] = {}


class _BatchRequest(Struct):
    entries: Annotated[list[UploadEntry], Meta(max_length=BATCH_SIZE)]


@router.get("/upload")
async def show_upload_page(request: Request, session: WriteSession) -> Response:
    return render_page(
        request, "upload", max_file_bytes=MAX_FILE_BYTES, max_invoices=MAX_INVOICES, batch_size=BATCH_SIZE
    )


@router.get("/upload/template")
async def download_template(request: Request, session: WriteSession) -> Response:
    content = (await _get_reader(request)).render_template(str(session.now.astimezone(session.zone).date()))
    return Response(content, 200, build_download_headers("invoices.xlsx"), MEDIA_TYPES["xlsx"])


@router.post("/upload/read")
async def read_file(request: Request, session: WriteSession) -> Response:
    file, reader = (await _parse_body(request, session, _FileRequest)).file, await _get_reader(request)
    return build_json_response(await _run_reader(session, reader.read_invoices, file, MAX_INVOICES))


@router.post("/upload/errors")
async def build_error_report(request: Request, session: WriteSession) -> Response:
    body, reader = await _parse_body(request, session, _FileRequest), await _get_reader(request)
    return build_json_response(await _run_reader(session, reader.build_error_report, body.file, body.errors))


@router.post("/upload/check")
async def check_invoices(request: Request, session: WriteSession) -> Response:
    return await _process_batch(request, session, upload_steps.check_entries)


@router.post("/upload/send")
async def send_invoices(request: Request, session: WriteSession) -> Response:
    entries = (await _parse_body(request, session, _BatchRequest)).entries
    limiter: BatchLimiter = request.app.state.batch_limiter
    async with limiter.admit_batch(session.documents.context, session.key.tenant):
        return build_json_response(await upload_steps.send_entries(session, entries))


@router.post("/upload/status")
async def get_invoice_results(request: Request, session: WriteSession) -> Response:
    return await _process_batch(request, session, upload_steps.load_results)


async def _process_batch(
    request: Request,
    session: ConsoleSession,
    step: Callable[[ConsoleSession, Sequence[UploadEntry]], Awaitable[list[UploadResult]]],
) -> Response:
    return build_json_response(
        await step(session, (await _parse_body(request, session, _BatchRequest)).entries)
    )


async def _parse_body[T](request: Request, session: ConsoleSession, body_type: type[T]) -> T:
    require_same_key(session, request.headers.get("x-key-id", ""))
    return decode_struct(await read_body_text(request, _MAX_BODY_BYTES), body_type)


async def _get_reader(request: Request) -> SpreadsheetReader:
    reader: SpreadsheetReader | None = (await request.app.state.services()).spreadsheets
    if reader is None:
        raise HTTPException(404, "This installation has no spreadsheet reader.")
    return reader


async def _run_reader[A, R](
    session: ConsoleSession, function: Callable[[SpreadsheetFile, A], R], file: SpreadsheetFile, argument: A
) -> R:
    if len(file.content) > MAX_FILE_BYTES:
        raise HTTPException(413, f"The file is larger than {MAX_FILE_BYTES >> 20} MiB. Split it.")
    # A workbook is compressed, so its size does not bound the work of reading it.
    length = MAX_FILE_BYTES if file.content.startswith(_WORKBOOK_SIGNATURE) else len(file.content)
    try:
        return await run_by_size(session.key.tenant, length, function, file, argument)
    except UnreadableSpreadsheetError as error:
        raise HTTPException(422, str(error)) from None

"""Tests of exporting an archive and verifying it without a store."""

import io
import re
import tarfile
import tracemalloc
from hashlib import sha256

import pytest
from msgspec.structs import replace

from domain.errors import CommandError
from fiscalflow.runtime.wiring import KINDS
from services.document_reader import load_document
from services.maintenance.archive import export_archive, verify_archive
from services.maintenance.tar_stream import encode_header
from tests.services.scenario import ALL_DOCUMENTS, post_invoice, run_day_scenario, sqlite_only
from tests.support.harness import TENANT
from tests.support.samples import make_line_item, make_simplified_invoice, make_standard_invoice


async def export_to_bytes(harness):
    file = io.BytesIO()
    return await export_archive(harness.store, [ALL_DOCUMENTS], file, harness.clock()), file.getvalue()


def unpack_archive(archive):
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def pack_archive(files):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w:gz") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return file.getvalue()


def get_archive_errors(archive):
    return " ".join(
        f"{error.subject}: {error.message}" for error in verify_archive(io.BytesIO(archive), KINDS)[0].errors
    )


async def test_an_archive_holds_the_legal_documents_and_shows_any_change(harness, monkeypatch):
    monkeypatch.setattr("services.maintenance.archive.FILES_PER_CHECKSUM_LIST", 5)
    ids = await run_day_scenario(harness)
    export_result, archive = await export_to_bytes(harness)
    result, trailer = verify_archive(io.BytesIO(archive), KINDS)
    assert (result.errors, result.notes, result.documents, result.signatures, trailer) == (
        [],
        [],
        9,
        7,
        export_result,
    )

    files = unpack_archive(archive)
    (xml,) = (name for name in files if name.endswith("_فاتورة-1.xml"))
    (events,) = (name for name in files if name.endswith(f".{ids['plain'][:8]}.events.json"))
    (receipt,) = (name for name in files if name.endswith(".receipt.json"))
    assert files[xml] == (await harness.get_invoice(ids["plain"], "/xml")).body
    assert "Чай".encode() in files[receipt]
    checksums = b"".join(content for name, content in files.items() if name.startswith("sha256sums/"))
    assert f"{sha256(files[xml]).hexdigest()}  {xml}\n".encode() in checksums
    assert sha256(checksums).hexdigest() == export_result.digest

    for name in files:
        assert get_archive_errors(pack_archive(files | {name: files[name] + b"x"})), name
        if name != "manifest.json":
            assert get_archive_errors(
                pack_archive({other: files[other] for other in files if other != name})
            ), name
    assert f"{xml}: The file does not match the archived events" in get_archive_errors(
        pack_archive(files | {xml: files[xml].replace(b"700", b"100")})
    )
    assert "hash does not match" in get_archive_errors(
        pack_archive(files | {events: files[events].replace(b">700.", b">100.")})
    )
    assert "added after" in get_archive_errors(pack_archive(files | {"extra.xml": b""}))
    for corrupt_archive in (archive[:-5], archive[: len(archive) // 2], b"not an archive", b""):
        assert "archive: " in get_archive_errors(corrupt_archive)
    with pytest.raises(CommandError, match="format 3"):
        get_archive_errors(pack_archive(files | {"manifest.json": b'{"fiscalflow_export": 3}'}))


@pytest.mark.parametrize("character", ["a", "ف"])
def test_a_tar_header_equals_that_of_tarfile(character):
    for name_length in (1, 44, 45, 46, 99, 100, 101, 494, 495, 496, 989, 990, 991):
        member = tarfile.TarInfo(character * name_length)
        member.size, member.mtime = 12_345, 1_800_000_000
        assert encode_header(member.name, member.size, member.mtime) == member.tobuf()


@sqlite_only
@pytest.mark.parametrize("page_size", [1, 2, 200])
async def test_invoices_with_one_zatca_name_get_separate_paths(harness, monkeypatch, page_size):
    monkeypatch.setattr("services.queries.search.PAGE_SIZE", page_size)
    ids = [await post_invoice(harness, make_simplified_invoice(number)) for number in ("A/1", "a-1", "A 1")]
    _, archive = await export_to_bytes(harness)
    files = {name: content for name, content in unpack_archive(archive).items() if name.endswith(".xml")}
    assert set(files.values()) == {(await harness.get_invoice(id, "/xml")).body for id in ids}
    assert len({name.lower() for name in files}) == 3
    assert all(re.search(r"/3\d{13}3_\d{8}T\d{6}_[Aa]-1\.xml$", name) for name in files)
    assert not get_archive_errors(archive)


@sqlite_only
@pytest.mark.parametrize("statement", ["DELETE FROM projections", "UPDATE projections SET summary = x'00'"])
async def test_an_invoice_without_a_readable_projection_is_exported(harness, execute_sql, statement):
    for number in ("A-1", "A-2"):
        await post_invoice(harness, make_simplified_invoice(number))
    execute_sql(f"{statement} WHERE number = 'A-1'")
    export_result, archive = await export_to_bytes(harness)
    assert (export_result.documents, get_archive_errors(archive)) == (2, "")


async def test_a_surplus_projection_does_not_hide_a_missing_one_from_an_export(harness):
    id, _ = [await post_invoice(harness, make_standard_invoice(number)) for number in "AB"]
    summary = (await load_document(harness.store, TENANT, id)).summary
    await harness.store.projections.delete_summary(summary)
    await harness.store.projections.put_summary(replace(summary, id="surplus", tenant="other"))
    export_result, archive = await export_to_bytes(harness)
    assert (export_result.documents, get_archive_errors(archive)) == (2, "")


@sqlite_only
async def test_an_export_does_not_hold_a_page_of_documents_in_memory(harness, monkeypatch):
    monkeypatch.setattr("services.maintenance.archive.DOCUMENTS_PER_SEGMENT", 1)
    for number in range(20):
        await post_invoice(harness, make_standard_invoice(f"A-{number}", line_items=[make_line_item()] * 50))
    tracemalloc.start()
    try:
        _, archive = await export_to_bytes(harness)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < sum(map(len, unpack_archive(archive).values()))
    assert get_archive_errors(archive) == ""


@sqlite_only
async def test_a_changed_stream_is_not_exported(harness, execute_sql):
    id = await post_invoice(harness, make_simplified_invoice())
    execute_sql("UPDATE commits SET events = replace_text(events, 'chair', 'table')")
    with pytest.raises(CommandError, match=id):
        await export_to_bytes(harness)

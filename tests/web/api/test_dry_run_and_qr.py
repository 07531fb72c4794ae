"""The dry-run endpoint and the QR image endpoints."""

import sqlite3
from contextlib import closing
from io import BytesIO

import pytest
import resvg_py
import zxingcpp
from PIL import Image

from tests.support.harness import TENANT
from tests.support.samples import make_line_item, make_simplified_invoice, make_standard_invoice

pytestmark = pytest.mark.parametrize("store", ["sqlite"], indirect=True)

REQUESTS = [
    make_standard_invoice("GOOD", discount="10.01"),
    make_simplified_invoice("WARNED", line_items=[make_line_item(name="12")], payable_rounding=2),
    make_simplified_invoice("PHASE-1", mode="PHASE_1"),
    make_standard_invoice("WRONG", line_items=[make_line_item(tax_rate=7, name="x")], buyer_tax_number="1"),
    make_standard_invoice("NO-UNIT", unit="nowhere"),
]


def post_dry_run(harness, request, **options):
    return harness.send_request("POST", "/api/v1/invoices/validate", request, **options)


def dump_database(directory):
    with closing(sqlite3.connect(directory / "test.db")) as connection:
        return list(connection.iterdump())


async def test_a_dry_run_stores_nothing_and_matches_the_real_submission(harness, tmp_path):
    initial_dump = dump_database(tmp_path)
    dry_runs = [(await post_dry_run(harness, request)).json for request in REQUESTS]
    assert (dump_database(tmp_path), harness.zatca.calls(), harness.fake_publisher.published) == (
        initial_dump,
        [],
        [],
    )
    assert [dry_run["valid"] for dry_run in dry_runs] == [True, True, True, False, False]
    assert (dry_runs[0]["total_amount"], len(dry_runs[1]["warnings"])) == ("793.49", 3)

    for request, dry_run in zip(REQUESTS, dry_runs, strict=True):
        submission = (await harness.post_invoice(request)).json | {"valid": dry_run["valid"], "exists": False}
        assert dry_run == {name: submission[name] for name in dry_run}
        assert (await post_dry_run(harness, request)).json == dry_run | {"exists": True}

    for invalid_request in (
        make_standard_invoice("GOOD"),
        make_standard_invoice(discont=1),
        make_standard_invoice(environment="PRODUCTION"),
    ):
        dry_run, submission = (
            await post_dry_run(harness, invalid_request),
            await harness.post_invoice(invalid_request),
        )
        assert (dry_run.status, dry_run.json, dry_run.status in (409, 422)) == (
            submission.status,
            submission.json,
            True,
        )
    key = await harness.services.accounts.keys.issue_key(TENANT, "SIMULATION")
    assert (await post_dry_run(harness, make_standard_invoice(), key=key))["errors"][0]["code"] == "NO_UNIT"


async def test_an_independent_reader_finds_the_invoices_qr_in_both_images(harness):
    for request in REQUESTS[:3]:
        invoice = await harness.post_invoice(request)
        png, svg = (
            await harness.get_invoice(invoice["id"], "/qr.png"),
            await harness.get_invoice(invoice["id"], "/qr.svg?scale=2"),
        )
        dark_background_png = resvg_py.svg_to_bytes(svg_string=svg.body.decode(), background="black")

        assert (png.headers["Content-Type"], svg.headers["Content-Type"]) == ("image/png", "image/svg+xml")
        for image in (png.body, bytes(dark_background_png)):
            assert zxingcpp.read_barcode(Image.open(BytesIO(image)).convert("L")).text == invoice["qr"]
    assert (await harness.get_invoice(invoice["id"], "/qr.png?scale=1000")).status == 422


async def test_only_an_invoice_that_a_buyer_may_get_has_an_image(harness):
    for fault, request, status in [
        ("reject", make_simplified_invoice("A"), 409),
        ("down", make_standard_invoice("B"), 409),
        ("down", make_simplified_invoice("C"), 200),
    ]:
        harness.zatca.inject(fault)
        assert (
            await harness.get_invoice((await harness.post_invoice(request))["id"], "/qr.png")
        ).status == status

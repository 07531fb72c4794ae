"""Search by `q`: the terms of each kind, and each store's index."""

from datetime import date
from random import Random
from urllib.parse import urlencode

import pytest
from msgspec.structs import replace

from adapters.sqlite import search_index
from projections.search_terms import (
    encode_terms,
    expand_terms,
    parse_query,
    split_name_terms,
    split_number_terms,
    split_terms,
)
from services.maintenance.rebuild import rebuild_all_projections
from services.maintenance.verify import verify_store
from tests.services.scenario import sqlite_only, upload_receipts
from tests.support.harness import OTHER_TENANT
from tests.support.samples import make_line_item, make_simplified_invoice, make_standard_invoice
from tests.support.stored import make_listing, make_summary
from tests.web.api.test_edge_intake import make_fiscal_doc, make_upload


@pytest.mark.parametrize(
    ("split", "value", "matching_queries", "other_queries"),
    [
        (
            split_number_terms,
            "INV-2027/00042A",
            ["inv", "2027", "42", "00042a", "Inv-2027/00042A", "٤٢"],
            ["4", "in", "42 x"],
        ),
        (split_number_terms, "S.12.5", ["S.12.5", "12", "s 5"], ["125"]),
        (split_number_terms, "7.10", ["7.10", "10"], ["1"]),
        (
            split_name_terms,
            "Al-Rajhi Müller & Co.",
            ["raj", "AL RAJHI", "muller", "co al", "m"],
            ["ajhi", "rajhis", "&"],
        ),
        (split_name_terms, "مُؤَسَّسَة أحمـد", ["مؤسسه", "احمد", "\u200fأح"], ["حمد"]),
        (split_name_terms, "مؤسسة النور", ["النور", "نور", "نو"], ["ور"]),
        (split_name_terms, "ООО «Ёлка»", ["елк", "ооо ЁЛКА"], ["лка"]),
        (split_name_terms, "x" * 50, ["x" * 50, "x" * 32], ["y"]),
        (split_terms, "1350.50", ["1350.5", "1,350.50", "1350,50", "١٬٣٥٠٫٥٠"], ["1350", "50", "135050"]),
        (split_terms, "805.00", ["805", "805.0"], ["80", "0"]),
        (
            split_terms,
            "f728b4fa-4248-4e3a-8a5d-2f346baa9455",
            ["F728B4FA-4248-4E3A-8A5D-2F346BAA9455"],
            ["4248"],
        ),
    ],
)
def test_a_query_matches_the_terms_of_a_value(split, value, matching_queries, other_queries):
    terms = set(expand_terms(encode_terms(split(value))))
    for query in matching_queries + other_queries:
        query_terms = parse_query(query)
        assert (bool(query_terms) and terms.issuperset(query_terms)) == (query in matching_queries), query


async def test_the_api_finds_invoices_and_receipts(harness):
    first = await harness.post_invoice(make_standard_invoice("INV-0042", buyer_name="شركة Al Noor"))
    await harness.post_invoice(
        make_simplified_invoice("INV-43", line_items=[make_line_item(unit_price="10.05")])
    )
    await harness.post_invoice(make_standard_invoice("THEIRS-42"), key=await harness.add_tenant(OTHER_TENANT))
    fiscal_doc = make_fiscal_doc()
    await upload_receipts(
        harness, signed := make_upload(1, fiscal_doc, ofd_acknowledged=True), make_upload(2)
    )
    await harness.run_due_work(minutes=1)

    async def search_numbers(path, q, **filters):
        response = await harness.send_request("GET", f"/api/v1/{path}?{urlencode({'q': q} | filters)}")
        assert response.status == 200, response.body
        return [document.get("invoice_number") or document["receipt_id"] for document in response[path]]

    for q in ("42", "inv-42", "NOO", "شرك al", "399999999800003", "805", first["uuid"].upper()):
        assert await search_numbers("invoices", q) == ["INV-0042"], q
    for q in ("inv", " "):
        assert await search_numbers("invoices", q) == ["INV-43", "INV-0042"]
    assert await search_numbers("invoices", "23.12") == ["INV-43"]
    for q in ("theirs", "oor", "43 noor", '"', "inv OR x", "\x00*"):
        assert await search_numbers("invoices", q) == [], q
    assert await search_numbers("invoices", "inv", status="REJECTED") == []
    for q in (fiscal_doc["fiscal_doc_number"], fiscal_doc["fiscal_sign"], signed["receipt_id"]):
        assert await search_numbers("receipts", q) == [signed["receipt_id"]], q
    assert len(await search_numbers("receipts", "240,00")) == 2

    page = await harness.list_invoices("q=inv&limit=1")
    next_page = await harness.list_invoices(f"q=inv&limit=1&cursor={page['next_cursor']}")
    assert (next_page["invoices"], next_page["next_cursor"]) == ([first.json], None)
    assert (await harness.list_invoices(f"q={'a' * 201}")).status == 422


async def test_pages_equal_a_scan_after_random_changes(store, monkeypatch):
    """Many documents share one second of issue, and are stored in another order than they are listed."""
    monkeypatch.setattr(search_index, "BATCH_SIZE", 3)
    monkeypatch.setattr(search_index, "MAX_RARE_MATCHES", 8)
    rng, expected_by_id = Random(1), {}
    for version in range(1, 61):
        id, day = f"{rng.randrange(40):02}", rng.choice(["2027-01-01", "2027-01-02", "2027-01-03"])
        summary = make_summary(
            id,
            day,
            version=version,
            status=rng.choice(["CLEARED", "REJECTED"]),
            search_terms=" ".join([*rng.sample(["a", "b", "cd*"], 2), f"n{version % 4}"]),
        )
        await store.projections.put_summary(summary)
        expected_by_id[id] = summary
        if version % 10 == 0:
            await store.projections.delete_summary(expected_by_id.pop(id))

    day = date(2027, 1, 2)
    for terms, filters in [
        (("a",), {}),
        (("c", "b"), {}),
        (("a", "n1"), {}),
        (("a",), {"status": "CLEARED"}),
        (("cd",), {"date_from": day, "date_to": day}),
    ]:
        expected = [
            summary
            for summary in sorted(expected_by_id.values(), key=lambda summary: summary.position, reverse=True)
            if set(terms) <= set(expand_terms(summary.search_terms))
            and filters.get("status") in (None, summary.status)
            and summary.position.startswith(str(filters.get("date_to", "")))
        ]
        listed, listing = [], make_listing(limit=4, search_terms=terms, **filters)
        while page := await store.projections.list_page(listing):
            listed, listing = listed + page, replace(listing, before=page[-1].position)
        assert listed == expected != []


@sqlite_only
async def test_verify_reports_a_lost_index_and_rebuild_restores_it(harness, execute_sql):
    await harness.post_invoice(make_standard_invoice())
    assert len((await harness.list_invoices("q=sample"))["invoices"]) == 1
    execute_sql("DELETE FROM search")
    assert (await verify_store(harness.store, harness.clock())).error_count == 1
    await rebuild_all_projections(harness.store)
    assert len((await harness.list_invoices("q=sample"))["invoices"]) == 1
    assert (await verify_store(harness.store, harness.clock())).errors == []

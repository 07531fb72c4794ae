"""Races credit notes against one original, and checks its balance against ZATCA's ledger."""

from decimal import Decimal

from domain.workflow.document import Status
from tests.simulation.checks import check_invariant
from tests.simulation.clients import ISSUED, WorkloadItem, call_api
from tests.simulation.onboarded import TENANTS
from tests.support import samples

RACE_PROBABILITY = 0.12
ORIGINAL_QUANTITY = 5
NOTE_QUANTITIES = (3, 3, 3, 2)
UNIT_TOTAL = Decimal("402.50")


def build_race_items(scheduler):
    """Return an original and its notes, which together exceed it. Most seeds get no items."""
    if not scheduler.draw_bool(RACE_PROBABILITY):
        return []
    build_body = scheduler.rng.choice((samples.make_standard_invoice, samples.make_simplified_invoice))

    def build_item(number, quantity, original=None, **fields):
        lines = [samples.make_line_item(quantity=quantity)]
        body = build_body(number, invoice_date=ISSUED, line_items=lines, **fields)
        return WorkloadItem("invoice", TENANTS[0], number, body, original=original)

    original = build_item("ORIGINAL", ORIGINAL_QUANTITY)
    note_fields = {"invoice_type": "381", "original_invoice_number": original.name, "reason": "Returned"}
    return [
        original,
        *(
            build_item(f"NOTE-{index}", quantity, original, **note_fields)
            for index, quantity in enumerate(NOTE_QUANTITIES)
        ),
    ]


async def check_note_balances(harness):
    """Check that the booked notes fit their original, and that no other note still reduces its balance."""
    documents = {
        harness.find_workload_item(document).name: document
        for document in await harness.load_documents()
        if document.origin.kind == "invoice" and document.origin.tenant == TENANTS[0]
    }
    if not (original := documents.get("ORIGINAL")):
        return
    booked_notes = [
        item
        for item in harness.workload
        if item.original
        and harness.list_bookings(item)
        and documents[item.name].current.content.metadata["original_invoice_number"] == "ORIGINAL"
    ]
    booked_names = [note.name for note in booked_notes]
    quantity_left = ORIGINAL_QUANTITY - sum(note.body["line_items"][0]["quantity"] for note in booked_notes)
    check_invariant(quantity_left >= 0, "over-credited", booked_names)
    if original.status is not Status.CLEARED:
        is_simplified = original.current.content.metadata["subtype"] == "simplified"
        check_invariant(
            is_simplified or not booked_names, "over-credited", f"{booked_names} have no original"
        )
        return
    _, view = await call_api(harness, harness.cloud, TENANTS[0], "GET", f"/api/v1/invoices/{original.id}")
    listed_names = sorted(note["invoice_number"] for note in view.get("notes", ()))
    balance = Decimal(view.get("balance", view["total_amount"]))
    check_invariant(
        (listed_names, balance) == (booked_names, quantity_left * UNIT_TOTAL),
        "wrong balance",
        f"{booked_names} are booked, and the original shows {listed_names} and {balance}",
    )

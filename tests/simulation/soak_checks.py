"""Compares the soak test's acknowledgements with the cloud's listings and the ledgers."""

from collections import Counter
from datetime import UTC, datetime

from domain.zatca.signing import FIRST_PIH
from fiscalflow.sandbox.tenants import SELLERS

MAX_GROWTH_MB = 5


async def fetch_listings(soak):
    listings = {}
    for tenant in range(len(soak.tenants)):
        for kind in ("invoices", "receipts"):
            listings[tenant, kind], cursor = [], ""
            while cursor is not None:
                query = "limit=1000" + (f"&cursor={cursor}" if cursor else "")
                _, page = await soak.call_api(f"{soak.server.url}/api/v1/{kind}?{query}", tenant)
                listings[tenant, kind] += page[kind]
                cursor = page["next_cursor"]
    return listings


def read_ledgers(soak, tenant):
    """Return the identity and the signature of each booking, by kind."""
    name = list(SELLERS)[tenant]
    online = [entry for entry in soak.authorities.atol.ledger() if entry["group_code"] == name]
    return {
        "invoice": [(entry["invoice_number"], entry["hash"]) for entry in _list_invoices(soak, name)],
        "online": [(entry["total"], entry["fiscal_sign"]) for entry in online],
        "shop": [(entry.lines[0].name, str(entry.sign)) for entry in soak.registers[tenant].receipts],
    }


def check_ledgers(soak, listings):
    for tenant, name in enumerate(SELLERS):
        ledgers = read_ledgers(soak, tenant)
        cloud_documents = {entry["id"]: entry for entry in listings[tenant, "invoices"]}
        cloud_documents |= {entry["receipt_id"]: entry for entry in listings[tenant, "receipts"]}
        if len(cloud_documents) != (booking_count := sum(map(len, ledgers.values()))):
            yield f"{name} lists {len(cloud_documents)} documents, and the ledgers hold {booking_count}"
        for kind, ledger in ledgers.items():
            acknowledgements = {
                identity: acknowledgement
                for request_kind in ((kind, "edge unit") if kind == "invoice" else (kind,))
                for (owner, identity), acknowledgement in soak.acknowledgements[request_kind].items()
                if owner == tenant
            }
            errors = _compare_with_ledger(acknowledgements, cloud_documents, ledger, soak.decided_ids)
            yield from (f"{name}'s {kind} {error}" for error in errors)
        yield from _check_chains(name, _list_invoices(soak, name))


def get_signature(document):
    return document.get("hash") or (document.get("fiscal_doc") or {}).get("fiscal_sign")


def get_age_seconds(timestamp):
    return (datetime.now(UTC) - datetime.fromisoformat(timestamp)).total_seconds()


def _list_invoices(soak, name):
    vat_number = SELLERS[name].vat_number
    return [entry for entry in soak.authorities.zatca.ledger() if entry["vat_number"] == vat_number]


def _compare_with_ledger(acknowledgements, cloud_documents, ledger, decided_ids):
    booking_counts, signatures = Counter(identity for identity, _ in ledger), dict(ledger)
    for identity in sorted(acknowledgements.keys() | signatures.keys()):
        acknowledgement = acknowledgements.get(identity, {})
        id = acknowledgement.get("receipt_id") or acknowledgement.get("id")
        listed_document = cloud_documents.get(id, {})
        expected_signatures = (signatures.get(identity), *([None] if id in decided_ids else []))
        if booking_counts[identity] != 1:
            yield f"{identity} was booked {booking_counts[identity]} times"
        elif (
            listed_document.get("status") != "CLEARED"
            or get_signature(listed_document) not in expected_signatures
        ):
            yield f"{identity} is shown as {listed_document}"
        elif get_signature(acknowledgement) not in (None, signatures[identity]):
            yield f"{identity} was answered with {acknowledgement}"


def _check_chains(name, bookings):
    """Check that no chain forks, and that each ICV follows its predecessor's.

    A link that a restore lost before it was sent is in no ledger. `fiscalflow verify` checks the store.
    """
    icv_by_hash = {FIRST_PIH: 0} | {booking["hash"]: booking["icv"] for booking in bookings}
    successor_counts = Counter(booking["pih"] for booking in bookings if booking["pih"] != FIRST_PIH)
    for booking in bookings:
        expected_icv = icv_by_hash.get(booking["pih"], booking["icv"] - 1) + 1
        if booking["icv"] != expected_icv or successor_counts[booking["pih"]] > 1:
            yield f"{name}'s chain breaks at {booking['icv']}"
            return


def check_cash_moves(acknowledged_moves, registers):
    for expected, register in zip(acknowledged_moves, registers, strict=True):
        counts = Counter(register.machine.memory.cash_movements)
        for kopecks in sorted({*expected, *counts}):
            if counts[kopecks] != expected.count(kopecks):
                yield f"the cash move of {kopecks} kopecks was recorded {counts[kopecks]} times"


def check_memory_growth(programs):
    for program in programs:
        _, middle_mb, last_mb = program.calculate_rss_medians()
        if last_mb - middle_mb > MAX_GROWTH_MB:
            yield f"{program.name} grows: {program.describe_memory()}"

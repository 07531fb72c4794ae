"""Helpers that create documents and shops in each state."""

from uuid import UUID

from domain.edge_protocol import HEARTBEAT_PATH, UPLOAD_PATH
from tests.support.samples import ISSUED_AT, make_sale


async def create_failed_invoice(harness, request):
    harness.zatca.inject("status", status=413)
    return (await harness.post_invoice(request))["id"]


async def create_rejected_invoice(harness, request):
    harness.zatca.inject("reject")
    return (await harness.post_invoice(request))["id"]


async def create_in_doubt_invoice(harness, request):
    """Return the ID of a new invoice that is in doubt. This advances the clock by 24 hours."""
    harness.zatca.inject("drop")
    id = (await harness.post_invoice(request))["id"]
    await harness.run_due_work(hours=24)
    return id


async def send_heartbeat(harness, key, installation=1, **changes):
    heartbeat = {"installation": str(UUID(int=installation)), "sent_at": ISSUED_AT, "last_sequence": 0}
    heartbeat |= {
        "synced_through": 0,
        "backlog": 0,
        "dead_letters": 0,
        "health": "healthy",
        "register": "Ready.",
    }
    assert (await harness.send_request("POST", HEARTBEAT_PATH, heartbeat | changes, key)).status == 200


async def upload_receipt(harness, key, number=1, installation=1, **changes):
    receipt = {"receipt_id": str(UUID(int=number)), "sequence": number, "sold_at": ISSUED_AT, "hlc": "1"}
    receipt |= {"signer": "register", "sale": make_sale()} | changes
    batch = {"installation": str(UUID(int=installation)), "receipts": [receipt]}
    assert (await harness.send_request("POST", UPLOAD_PATH, batch, key))["results"] == [{"result": "stored"}]
    await harness.run_due_work()
    return (await harness.send_request("GET", f"/api/v1/receipts/{receipt['receipt_id']}"))["id"]


def make_fiscal_doc(**changes):
    fiscal_doc = {
        "fiscal_doc_number": 401,
        "fiscal_sign": "2840555001",
        "fiscal_datetime": "2026-03-01T11:59:00",
    }
    fiscal_doc |= {"fn_number": "9999078900000001", "rn_kkt": "0000000001012345", "inn": "1234567894"}
    qr = "t=20260301T1159&s=240.00&fn=9999078900000001&i=401&fp=2840555001&n=1"
    return (
        fiscal_doc | {"shift_number": 1, "receipt_number": 1, "total": "240.00", "qr_code_data": qr} | changes
    )

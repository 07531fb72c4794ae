"""Receipts that a shop uploads with a device key, its register signs and the OFD confirms."""

import asyncio
from uuid import UUID

import pytest

from domain.edge_protocol import HEARTBEAT_PATH, UPLOAD_PATH
from services.accounts import OfdAccount
from tests.support.harness import TENANT
from tests.support.samples import ISSUED_AT, make_sale

INSTALLATION_ID = str(UUID(int=7))


def make_fiscal_doc(number=1, **changes):
    return {
        "fiscal_doc_number": 400 + number,
        "fiscal_sign": str(2840555000 + number),
        "fiscal_datetime": "2026-03-01T11:59:00",
        "fn_number": "9999078900000001",
        "rn_kkt": "0000000001012345",
        "inn": "1234567894",
        "shift_number": 1,
        "receipt_number": number,
        "total": "240.00",
    } | changes


def make_upload(number=1, signature=None, **changes):
    fiscal_doc = signature and signature | {"qr_code_data": "t=20260301T1159"}
    origin = {
        "receipt_id": str(UUID(int=number)),
        "sequence": number,
        "sold_at": ISSUED_AT,
        "hlc": str(number),
    }
    return origin | {"signer": "register", "sale": make_sale(), "fiscal_doc": fiscal_doc} | changes


class ShopClient:
    def __init__(self, harness, key):
        self.harness, self.key = harness, key

    async def send_uploads(self, *uploads):
        body = {"installation": INSTALLATION_ID, "receipts": uploads}
        return (await self.harness.send_request("POST", UPLOAD_PATH, body, self.key))["results"]

    async def send_and_get_outcomes(self, *uploads):
        return [result["result"] for result in await self.send_uploads(*uploads)]

    async def get_receipt(self, number=1):
        return await self.harness.send_request("GET", f"/api/v1/receipts/{UUID(int=number)}")


@pytest.fixture
async def shop(harness):
    await harness.add_atol_account()
    return ShopClient(harness, await harness.add_device())


@pytest.fixture
async def ofd(harness):
    await harness.services.accounts.save_account(TENANT, "SANDBOX", OfdAccount("sandbox-ofd-key"))
    return harness.authorities.ofd


async def test_a_sale_waits_for_its_signature_and_then_for_the_registers_acknowledgement(harness, shop):
    await shop.send_uploads(make_upload())
    await harness.run_due_work(days=3)
    assert ((await shop.get_receipt())["status"], (await shop.get_receipt())["fiscal_doc"]) == (
        "CREATED",
        None,
    )

    await shop.send_uploads(make_upload(1, make_fiscal_doc()))
    await harness.run_due_work()
    (listed_receipt,) = (await harness.send_request("GET", "/api/v1/receipts"))["receipts"]
    assert (listed_receipt["status"], listed_receipt["fiscal_doc"]["fiscal_doc_number"]) == (
        "PROCESSING",
        401,
    )

    await shop.send_uploads(make_upload(1, make_fiscal_doc(), ofd_acknowledged=True))
    await harness.run_due_work()
    receipt = await shop.get_receipt()
    assert (receipt["status"], receipt["confirmed_by"]) == ("CLEARED", "register")
    assert ((await harness.get_intake_row(receipt["id"])).status, harness.authorities.atol.calls()) == (
        "Pass",
        [],
    )


async def test_concurrent_and_repeated_uploads_record_each_input_once(harness, shop):
    versions = [
        make_upload(),
        make_upload(1, make_fiscal_doc()),
        make_upload(1, make_fiscal_doc(), ofd_acknowledged=True),
    ]
    results = await asyncio.gather(
        *(shop.send_and_get_outcomes(version) for version in versions * 2), harness.run_due_work()
    )
    assert results[:6] == [["stored"]] * 6
    await harness.run_due_work(seconds=91)

    assert await shop.send_and_get_outcomes(*versions) == ["stored"] * 3
    receipt = await shop.get_receipt()
    events = await harness.get_event_types(receipt["id"])
    assert (receipt["status"], events.count("received") <= 2, events[-1]) == ("CLEARED", True, "completed")


async def test_one_call_to_the_ofd_confirms_a_shifts_receipts(harness, shop, ofd):
    for number in range(1, 9):
        ofd.receive(make_fiscal_doc(number, operation=1))
    await shop.send_uploads(*(make_upload(number, make_fiscal_doc(number)) for number in range(1, 10)))
    await harness.run_due_work()

    assert [(await shop.get_receipt(number))["confirmed_by"] for number in range(1, 10)] == ["ofd"] * 8 + [
        None
    ]
    assert [call["call"] for call in ofd.calls()] == ["token", "documents"]
    ofd.receive(make_fiscal_doc(9, operation=1))
    ofd.inject("down")
    for _ in range(2):
        await harness.run_due_work(minutes=6)
    assert (await shop.get_receipt(9))["status"] == "CLEARED"


@pytest.mark.parametrize("ofd_changes", [{"fiscal_sign": "1"}, {"total": "240.01"}, {"operation": 2}])
async def test_a_receipt_that_the_ofd_holds_differently_is_rejected_and_never_registered(
    harness, shop, ofd, ofd_changes
):
    ofd.receive(make_fiscal_doc(operation=1) | ofd_changes)
    await shop.send_uploads(make_upload(1, make_fiscal_doc()))
    await harness.run_due_work()
    retry_response = await harness.send_request("POST", f"/api/v1/receipts/{UUID(int=1)}/retry")

    assert (retry_response["status"], retry_response["errors"][0]["code"]) == ("REJECTED", "OFD_DIFFERS")
    assert harness.authorities.atol.calls() == []


@pytest.mark.parametrize(
    ("fns_status", "status"), [("WAITING", "PROCESSING"), ("WARNING", "CLEARED"), ("ERROR", "REJECTED")]
)
async def test_the_fns_status_determines_the_receipt_status(harness, shop, ofd, fns_status, status):
    ofd.receive(make_fiscal_doc(operation=1))
    ofd.inject("fns_status", code=fns_status, times=None)
    await shop.send_uploads(make_upload(1, make_fiscal_doc()))
    await harness.run_due_work()

    assert (await shop.get_receipt())["status"] == status


async def test_a_sale_that_the_register_refused_is_rejected_until_it_signs_after_all(harness, shop):
    await shop.send_uploads(make_upload(refusal="The register does not know 22% VAT."))
    await harness.run_due_work()
    assert "22% VAT" in (await shop.get_receipt())["error_message"]

    await shop.send_uploads(make_upload(1, make_fiscal_doc(), ofd_acknowledged=True))
    await harness.run_due_work()
    assert (await shop.get_receipt())["status"] == "CLEARED"


async def test_a_sale_that_a_register_may_have_signed_cannot_be_registered_through_any_endpoint(
    harness, shop
):
    await shop.send_uploads(make_upload())
    online_response = await harness.send_request(
        "POST", "/api/v1/receipts", make_sale(), headers={"Idempotency-Key": str(UUID(int=1))}
    )

    assert online_response.status == 409
    invalid_uploads = (
        make_upload(2, make_fiscal_doc(), ofd_acknowledged=True),
        make_upload(3, make_fiscal_doc(total="1.00")),
    )
    assert (
        await shop.send_and_get_outcomes(
            *(receipt_upload | {"signer": "cloud"} for receipt_upload in (make_upload(), *invalid_uploads))
        )
        == ["refused"] * 3
    )
    await harness.run_due_work(days=1)
    assert harness.authorities.atol.calls() == []


async def test_a_shop_without_a_register_gets_the_cloud_registers_signature_back(harness, shop):
    assert await shop.send_uploads(make_upload(signer="cloud")) == [{"result": "stored"}]
    await harness.run_due_work()

    ((result,), (booking,)) = (
        await shop.send_uploads(make_upload(signer="cloud")),
        harness.authorities.atol.ledger(),
    )
    assert result["fiscal_doc"]["fiscal_sign"] == booking["fiscal_sign"]


async def test_a_bad_receipt_blocks_no_other(harness, shop):
    await shop.send_uploads(make_upload(1, make_fiscal_doc()))
    harness.store.intake.inject_fault("add_row", lambda row: b"POS-DOWN" in row.command)
    results = await shop.send_uploads(
        make_upload(1, make_fiscal_doc(fiscal_doc_number=999)),
        make_upload(1, sale=make_sale(pos_id="POS-002")),
        make_upload(2, sale=make_sale(items=[])),
        {"receipt_id": "nonsense"},
        make_upload(3, sale=make_sale(pos_id="POS-DOWN")),
        make_upload(4),
    )

    assert [result["result"] for result in results] == ["refused"] * 4 + ["unavailable", "stored"]
    assert "items" in results[2]["detail"]


async def test_a_device_key_accesses_only_its_own_receipts_and_can_be_revoked(harness, shop):
    await shop.send_uploads(make_upload())
    other_shop = ShopClient(harness, await harness.add_device("shop-2"))
    assert await other_shop.send_and_get_outcomes(make_upload(1, make_fiscal_doc())) == ["refused"]
    assert (await shop.get_receipt())["fiscal_doc"] is None
    for path in ("receipts", "invoices", "shops"):
        assert (await harness.send_request("GET", f"/api/v1/{path}", key=shop.key)).status == 403
    assert (await harness.send_request("POST", UPLOAD_PATH, {})).status == 403

    accounts = harness.services.accounts
    await accounts.keys.revoke_key(await accounts.keys.authenticate(shop.key))
    assert (await harness.send_request("POST", UPLOAD_PATH, {}, shop.key)).status == 401


async def test_a_heartbeat_shows_the_gaps(harness, shop):
    counts = {"last_sequence": 9, "synced_through": 7, "backlog": 2, "dead_letters": 0}
    heartbeat = {
        "installation": INSTALLATION_ID,
        "sent_at": ISSUED_AT,
        "health": "healthy",
        "register": "Ready",
    } | counts
    await shop.send_uploads(make_upload(2), make_upload(5), make_upload(3), make_upload(9))

    assert (await harness.send_request("POST", HEARTBEAT_PATH, heartbeat, shop.key))["missing"] == [
        [1, 1],
        [4, 4],
        [6, 7],
    ]
    await shop.send_uploads(*map(make_upload, (1, 4, 6, 7)))
    assert (await harness.send_request("POST", HEARTBEAT_PATH, heartbeat, shop.key))["missing"] == []
    (listed_shop,) = (await harness.send_request("GET", "/api/v1/shops"))["shops"]
    assert (listed_shop["device"], listed_shop["heartbeat"]["backlog"]) == ("shop-1", 2)

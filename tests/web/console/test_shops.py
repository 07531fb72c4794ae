"""The Shops page: late heartbeats, the agent's alerts, reinstalled and closed shops."""

import pytest

from adapters.transport import HttpResponse
from tests.edge_agent.shop.harness import ShopHarness
from tests.web.console import scenarios

pytestmark = pytest.mark.parametrize("store", ["sqlite"], indirect=True)

REMOVAL_PATH, AUDIT_FIELDS = "/console/shops/remove", {"by": "on call", "reason": "Closed"}


async def get_shops_text(console):
    return (await console.get("/console/shops")).text


async def test_a_shop_is_unknown_once_its_heartbeat_is_late(harness, console):
    await scenarios.send_heartbeat(harness, await harness.add_device("Default"))
    await scenarios.send_heartbeat(harness, await harness.add_device("Rare"), interval_seconds=3600)
    harness.clock.advance(seconds=80)

    rows = (await console.get("/console/shops")).tree.xpath("//tbody/tr")
    assert [row.find_class("badge")[0].text for row in rows] == ["Unknown", "Healthy"]
    assert "Unknown since" in rows[0].text_content()
    assert rows[0].xpath("td[@data-label='Unsent']")[0].text == "Unknown"
    assert (await console.get("/console")).text.startswith("Operating with warnings 1 shop with a late")
    harness.clock.advance(minutes=10)
    assert "1 silent1 healthy" in (await console.get("/console")).text


async def test_an_agent_reports_its_backlog_and_alerts_while_its_uploads_fail(harness, console, tmp_path):
    async def fail_uploads(message, forward_request):
        return HttpResponse(503, {}, b"") if "receipts" in message else await forward_request()

    (tmp_path / "shop").mkdir()
    shop = ShopHarness(tmp_path / "shop")
    await shop.connect(harness.transport, harness.url, await harness.add_device())
    try:
        shop.transport.fault = fail_uploads
        for _ in range(12):
            await shop.enqueue_sale()
        shop.has_register = False
        await shop.restart()
        await shop.agent.sync_worker.run_cycle()
    finally:
        await shop.close()

    [row] = (await console.get("/console/shops")).tree.xpath("//tbody/tr")
    counts = [row.xpath(f"td[@data-label='{label}']")[0].text.strip() for label in ("Unsent", "Unsigned")]
    assert (row.find_class("badge")[0].text, counts) == ("Degraded", ["12", "12"])
    assert "Queued sales need a register" in row.text_content()


async def test_a_reinstalled_shop_is_listed_once_and_its_old_dead_letters_raise_no_alert(harness, console):
    key = await harness.add_device()
    await scenarios.send_heartbeat(harness, key, installation=1, dead_letters=3)
    harness.clock.advance(minutes=2)
    assert (await console.get("/console")).text.startswith("1 item needs attention")

    await scenarios.send_heartbeat(harness, key, installation=2)
    page = await console.get("/console/shops")
    assert (await console.get("/console")).text.startswith("No issues")
    assert (len(page.tree.xpath("//tbody/tr")), "3 dead-lettered" in page.text) == (1, True)

    await console.post(REMOVAL_PATH, **page.get_form_values(REMOVAL_PATH) | AUDIT_FIELDS)
    text = await get_shops_text(console)
    assert ("Shops 1" in text, "dead-lettered" in text) == (True, False)


async def test_a_closed_shop_is_removed_until_it_sends_another_heartbeat(harness, console):
    key = await harness.add_device()
    await scenarios.send_heartbeat(harness, key, dead_letters=1)
    harness.clock.advance(minutes=11)
    form = (await console.get("/console/shops")).get_form_values(REMOVAL_PATH) | AUDIT_FIELDS

    assert (await console.post(REMOVAL_PATH, **form)).status == 303
    assert "Shops 0" in await get_shops_text(console)
    assert (await console.get("/console")).text.startswith("No issues")

    await scenarios.send_heartbeat(harness, key)
    assert (await console.post(REMOVAL_PATH, **form)).status == 409
    assert "Shops 1" in await get_shops_text(console)


async def test_the_registers_of_one_shop_are_grouped(harness, console):
    for device in ("till-1", "till-2"):
        await scenarios.send_heartbeat(harness, await harness.add_device(device), shop_name="Магазин 12")

    text = await get_shops_text(console)
    assert ("Shops 1" in text, text.count("Магазин 12")) == (True, 1)

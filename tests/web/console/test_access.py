"""Console sessions, key scopes and cross-origin protection."""

import json

import pytest

from tests.support.harness import OTHER_TENANT, TENANT
from tests.support.samples import make_simplified_invoice, make_standard_invoice
from tests.web.console import scenarios
from tests.web.console.browser import ConsoleClient

pytestmark = pytest.mark.parametrize("store", ["sqlite"], indirect=True)

DOCUMENT_PATH_SUFFIXES = (
    "",
    "/xml",
    "/pdf",
    "/qr.svg",
    "/request",
    "/correct",
    "/exchanges/1/request",
    "/exchanges/1/answer",
)
LIST_PATHS = (
    "",
    "/attention",
    "/documents",
    "/shops",
    "/bulk?verb=retry",
    "/upload",
    "/reports?date_from=2020-01-01",
    "/reports/report",
    "/reports/vat-return?format=csv",
    "/reports/sales-register?format=csv",
)


async def test_without_a_session_every_page_asks_for_a_key(harness):
    id, anonymous_client = (
        await scenarios.create_failed_invoice(harness, make_simplified_invoice()),
        ConsoleClient(harness),
    )
    for anonymous_client.cookie in ("", "fiscalflow_session=é", f"fiscalflow_session={harness.api_key}"):
        for path in (
            *LIST_PATHS,
            *(f"/documents/{id}{path_suffix}" for path_suffix in DOCUMENT_PATH_SUFFIXES),
        ):
            assert (
                (await anonymous_client.get(f"/console{path}"))
                .headers["Location"]
                .startswith("/console/sign-in")
            )
        action_response = await anonymous_client.submit_action(id, "retry")
        assert (action_response.status, "Your session has ended" in action_response.text) == (403, True)
    assert "retried" not in await harness.get_event_types(id)


async def test_the_cookie_is_hidden_from_scripts_and_does_not_hold_the_key(harness):
    console = ConsoleClient(harness)
    cookie = (await console.sign_in(f" {harness.api_key}\n")).headers["Set-Cookie"]

    assert {"HttpOnly", "SameSite=lax", "Path=/console"} <= set(cookie.split("; "))
    assert (harness.api_key in cookie, "Secure" in cookie) == (False, False)
    assert (await harness.list_invoices(key=console.cookie.partition("=")[2])).status == 401
    policy = (await console.get("/console")).headers["Content-Security-Policy"]
    assert (policy.startswith("default-src 'none'"), "unsafe" in policy) == (True, False)
    proxy_headers = {"Origin": "https://fiscal.example.com", "Sec-Fetch-Site": "same-origin"}
    assert "Secure" in (await console.sign_in(headers=proxy_headers)).headers["Set-Cookie"]


async def test_sign_in_redirects_to_the_requested_page_and_never_outside_the_console(harness):
    console = ConsoleClient(harness)
    sign_in_page = await console.get(
        (await console.get("/console/documents?state=failed")).headers["Location"]
    )
    form = sign_in_page.get_form_values("/console/sign-in") | {"key": harness.api_key}

    assert (await console.sign_in(**form)).headers["Location"] == "/console/documents?state=failed"
    for unsafe_url in ("https://example.com/console", "//example.com", "/console/\r\nX: y"):
        assert (await console.sign_in(next=unsafe_url)).headers["Location"] == "/console"


async def test_a_devices_key_and_an_unknown_one_cannot_sign_in(harness):
    for key, cause in ((await harness.add_device(), "a device's key"), ("ff_wrong", "unknown")):
        page = await ConsoleClient(harness).sign_in(key)
        assert (page.status, cause in page.text, "Set-Cookie" in page.headers) == (403, True, False)
        assert key not in page.body


async def test_a_session_is_valid_on_any_instance_until_it_expires_or_its_key_is_revoked(harness, console):
    harness.services = harness.create_worker()
    harness.clock.advance(hours=11)
    assert (await console.get("/console")).status == 200
    harness.clock.advance(hours=1, seconds=2)
    assert (await console.get("/console")).status == 303

    await console.sign_in()
    assert "Max-Age=0" in (await console.post("/console/sign-out")).headers["Set-Cookie"]
    await console.sign_in()
    accounts = harness.services.accounts
    await accounts.keys.revoke_key(await accounts.keys.authenticate(harness.api_key))
    assert (await console.get("/console")).status == 303


async def test_a_read_only_key_can_view_pages_but_not_submit_actions(harness, console):
    id = await scenarios.create_failed_invoice(harness, make_standard_invoice())
    form = (await console.get("/console/bulk?verb=retry")).get_form_values("/console/bulk") | {
        "by": "x",
        "reason": "x",
    }
    await console.sign_in(await harness.services.accounts.keys.issue_key(TENANT, "SANDBOX", read_only=True))

    for path in ("", "/attention", "/documents", f"/documents/{id}"):
        page = await console.get(f"/console{path}")
        assert "INV-1" in page.text
        assert not page.tree.xpath("//main//form[@method] | //a[contains(@href, 'bulk')]")
    assert (
        (await console.submit_action(id, "retry")).status
        == (await console.post("/console/bulk", **form)).status
        == 403
    )
    assert "retried" not in await harness.get_event_types(id)
    for path in ("/upload/send", "/shops/remove", f"/documents/{id}/correct"):
        assert (await console.post(f"/console{path}", **form)).status == 403


async def test_a_key_sees_only_its_own_tenant_and_environment(harness, console):
    id = await scenarios.create_failed_invoice(harness, make_simplified_invoice("OURS"))
    await scenarios.send_heartbeat(harness, await harness.add_device("OURS"), dead_letters=1)
    foreign_keys = (
        await harness.add_tenant(OTHER_TENANT),
        await harness.services.accounts.keys.issue_key(TENANT, "PRODUCTION"),
    )

    for key in foreign_keys:
        await console.sign_in(key)
        for path in (*LIST_PATHS, "/documents?q=OUR", f"/documents?q={id}"):
            page = await console.get(f"/console{path}")
            assert (page.status, "OURS" in page.body) == (200, False)
        assert {
            (await console.get(f"/console/documents/{id}{path_suffix}")).status
            for path_suffix in DOCUMENT_PATH_SUFFIXES
        } == {404}
        assert (await console.submit_action(id, "retry")).status == 404


async def test_a_form_is_accepted_only_from_the_same_origin(harness, console):
    id = await scenarios.create_failed_invoice(harness, make_standard_invoice())
    cross_origin_headers = [
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
    ]

    for headers in cross_origin_headers:
        assert (await console.submit_action(id, "retry", headers)).status == 403
        assert (await ConsoleClient(harness).sign_in(headers=headers)).status == 403
    assert "retried" not in await harness.get_event_types(id)
    assert (await console.submit_action(id, "retry", {"Origin": harness.url})).status == 303


async def test_the_upload_and_bulk_routes_refuse_other_scopes_and_read_only_keys(harness, console):
    id = await scenarios.create_rejected_invoice(harness, make_standard_invoice())
    request = json.dumps(make_standard_invoice(buyer_name="Another buyer"))
    body = {"entries": [{"id": id, "request": request, "version": 1}]}
    keys = harness.services.accounts.keys

    async def post_upload_step(step):
        headers = {"Cookie": console.cookie, "X-Key-Id": console.key_id}
        url = f"{harness.url}/console/upload/{step}"
        async with harness.session.post(url, json=body, headers=headers) as response:
            return response.status, await response.text()

    assert id in (await post_upload_step("check"))[1]
    for key in (await harness.add_tenant(OTHER_TENANT), await keys.issue_key(TENANT, "PRODUCTION")):
        await console.sign_in(key)
        assert (await post_upload_step("status"))[0] == 404
        assert id not in (await post_upload_step("check"))[1]
        assert "NOT_FOUND" in (await post_upload_step("send"))[1]
        form = {"key_id": console.key_id, "verb": "dismiss", "by": "x", "reason": "x"}
        result_page = await console.post("/console/bulk", versions=json.dumps({id: 1}), **form)
        assert (result_page.text.startswith("No change was made"), "INV-1" in result_page.body) == (
            True,
            False,
        )

    await console.sign_in(await keys.issue_key(TENANT, "SANDBOX", read_only=True))
    for step in ("read", "errors", "check", "send", "status"):
        assert (await post_upload_step(step))[0] == 403
    assert (await harness.get_invoice(id))["revision"] == 1

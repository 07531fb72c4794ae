"""Console clients for tests: Chromium, and plain HTTP with the session cookie."""

import hashlib
import shutil
from contextlib import asynccontextmanager
from dataclasses import dataclass

import lxml.html
from playwright.async_api import async_playwright

from tests.support.shared_data import skip_or_fail

LOOPBACK_ONLY_FLAGS = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]


@asynccontextmanager
async def launch_chromium():
    if not (executable := shutil.which("chromium")):
        skip_or_fail("needs chromium on PATH")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=executable, args=LOOPBACK_ONLY_FLAGS)
        try:
            yield browser
        finally:
            await browser.close()


async def sign_in(page, url, key):
    await page.goto(url)
    await page.get_by_label("API key").fill(key)
    await page.get_by_role("button", name="Sign in").click()
    await page.get_by_role("button", name="Sign out").wait_for()


@dataclass
class HtmlResponse:
    status: int
    headers: dict
    body: str

    @property
    def tree(self):
        return lxml.html.fromstring(self.body)

    @property
    def text(self):
        return " ".join(self.tree.find(".//main").text_content().split())

    def get_form_values(self, action):
        return next(dict(form.form_values()) for form in self.tree.forms if form.action == action)


class ConsoleClient:
    def __init__(self, harness):
        self.harness, self.cookie, self.key_id = harness, "", "none"

    async def sign_in(self, key=None, headers=None, **form):
        page = await self.post("/console/sign-in", headers, key=key or self.harness.api_key, **form)
        self.cookie = page.headers.get("Set-Cookie", "").partition(";")[0]
        if self.cookie:
            self.key_id = hashlib.sha256((key or self.harness.api_key).strip().encode()).hexdigest()[:12]
        return page

    async def get(self, path):
        return await self._send_request("GET", path, None, None)

    async def post(self, path, headers=None, **form):
        return await self._send_request("POST", path, headers, form)

    async def submit_action(self, id, verb, headers=None, **changes):
        """Submit the document page's form, or a placeholder if this session is not offered one."""
        path = f"/console/documents/{id}"
        page = await self.get(path)
        form = (
            page.get_form_values(path)
            if f'action="{path}"' in page.body
            else {"key_id": self.key_id, "version": 1}
        )
        form |= {"verb": verb, "by": "on call", "reason": "checked"} | changes
        return await self.post(path, headers, **form)

    async def review_correction(self, id, changes):
        """Submit the correction form with the values of `changes`, by field path."""
        path = f"/console/documents/{id}/correct"
        form = (await self.get(path)).get_form_values(path)
        return await self.post(path, **form | {f"field.{name}": value for name, value in changes.items()})

    async def _send_request(self, method, path, headers, form):
        options = {
            "headers": {"Cookie": self.cookie} | (headers or {}),
            "data": form,
            "allow_redirects": False,
        }
        async with self.harness.session.request(method, self.harness.url + path, **options) as response:
            return HtmlResponse(response.status, response.headers, await response.text(errors="replace"))

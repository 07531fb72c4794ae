"""Fixtures for the console tests."""

import pytest

from tests.web.console.browser import ConsoleClient, launch_chromium, sign_in


@pytest.fixture
async def console(harness):
    client = ConsoleClient(harness)
    await client.sign_in()
    return client


@pytest.fixture
async def page(harness):
    """Yield a signed-in page, and fail on any script error or Content Security Policy violation."""
    async with launch_chromium() as browser:
        page, errors = await browser.new_page(), []
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
        await sign_in(page, harness.url, harness.api_key)
        yield page
    assert errors == []

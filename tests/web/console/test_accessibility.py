"""axe-core finds no serious violation on any page, and no page is wider than its viewport."""

import shutil
from pathlib import Path

import pytest

from simulators.npm_packages import install_npm_packages
from tests.support.shared_data import skip_or_fail
from tests.web.console import showcase
from tests.web.console.browser import sign_in

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(600),
    pytest.mark.parametrize("store", ["sqlite"], indirect=True),
]

NPM_DIRECTORY = Path(__file__).with_name("axe_npm")
LIST_VIOLATIONS_SCRIPT = """async () => (await axe.run({resultTypes: ["violations"]})).violations
    .filter(violation => ["serious", "critical"].includes(violation.impact))
    .flatMap(violation => violation.nodes.map(node => `${violation.id}: ${node.html}`))"""


@pytest.fixture
def axe_source():
    if not (npm := shutil.which("npm")):
        skip_or_fail("needs npm on PATH")
    install_npm_packages(npm, NPM_DIRECTORY)
    return (NPM_DIRECTORY / "node_modules/axe-core/axe.min.js").read_text()


async def test_every_page_is_accessible_at_both_widths_in_both_color_schemes(harness, page, axe_source):
    ids, violations = await showcase.create_documents(harness), []
    await sign_in(page, harness.url, harness.api_key)
    async for name in showcase.visit_pages(harness, page, ids):
        await page.evaluate(axe_source)
        for width in (360, 1280):
            await page.set_viewport_size({"width": width, "height": 800})
            assert await page.evaluate("document.documentElement.scrollWidth") == width, name
            for color_scheme in ("light", "dark"):
                await page.emulate_media(color_scheme=color_scheme)
                violations += [
                    (name, width, color_scheme, text) for text in await page.evaluate(LIST_VIOLATIONS_SCRIPT)
                ]
    assert violations == []

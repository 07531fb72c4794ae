"""The generated pages in docs/reference/ are current and complete."""

import re

import pytest

from docgen.markdown import MISSING_DESCRIPTION
from docgen.pages import REFERENCE_DIRECTORY, render_pages
from docgen.source import list_source_files, read_file, read_section
from fiscalflow.runtime.wiring import KINDS
from projections.document_kind import list_sale_kinds
from web.app import create_api

CODE_SECTIONS = (
    "Invoice errors",
    "Invoice warnings",
    "Receipt errors",
    "Receipt warnings",
    "Document codes",
    "Spreadsheet errors",
    "Alerts",
)
RAISED_CODE = re.compile(
    r'(?:(?:Diagnostic|RowError|_rejection)\(|add_(?:error|warning)\((?=\s*"[A-Z]))\s*"([\w-]+)",'
)


@pytest.fixture(scope="module")
def pages():
    return render_pages()


def test_pages_match_the_code(pages):
    stale_names = [
        name for name, text in pages.items() if (REFERENCE_DIRECTORY / name).read_text("utf-8") != text
    ]
    assert not stale_names, f"Run `make docs`, and commit {stale_names} in docs/reference/."


def test_everything_has_a_description(pages):
    undescribed = [
        f"{name}, under {section.splitlines()[0]!r}: {line}"
        for name, text in pages.items()
        for section in re.split(r"\n(?=#+ )", text)
        for line in section.splitlines()
        if MISSING_DESCRIPTION in line
    ]
    assert not undescribed, "\n".join(["Add a help text, a description or a docstring for:", *undescribed])


def test_described_codes_are_those_in_the_source():
    sources = [read_file(path) for path in list_source_files() if "simulators" not in path.parts]
    described_codes = {
        code
        for title in CODE_SECTIONS
        for names, _ in read_section(title)
        for code in re.findall("`(.+?)`", names)
    }
    raised_codes = {code for source in sources for code in RAISED_CODE.findall(source)}
    string_literals = {text for source in sources for text in re.findall(r'"([\w-]+)"', source)}

    assert len(raised_codes) > 100
    # The two exceptions are results of a batch, which `outcome` describes.
    assert raised_codes - described_codes == {"CONFLICT", "json_invalid"}, "See docgen/source.py."
    assert described_codes - string_literals == {"ATOL-TYPE-CODE"}


@pytest.mark.parametrize(
    ("path", "pattern"),
    [
        ("infra/alerts.yml", r"alert: (\w+)"),
        ("infra/alerts.bicep", r"(?m)(?:^  |\$\{name\}-)([A-Z]\w+)"),
    ],
)
def test_every_alert_rule_is_listed(pages, path, pattern):
    section = pages["metrics.md"].partition(f"`{path}`")[2].partition("\n## ")[0]
    assert re.findall(r"(?m)^\| `(\w+)`", section) == re.findall(pattern, read_file(path)) != []


def test_openapi_lists_the_kinds_of_a_report():
    parameters = create_api(None).openapi()["paths"]["/api/v1/report"]["get"]["parameters"]
    schema = next(parameter["schema"] for parameter in parameters if parameter["name"] == "kind")
    assert schema["anyOf"][0]["enum"] == list(list_sale_kinds(KINDS))

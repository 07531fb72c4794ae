"""Validates every kind of PDF as PDF/A-3b with veraPDF, which `make pdf-tools` installs."""

import json
import os
import subprocess

import pytest

from services.printing.branding import Branding
from services.printing.logo import normalize_logo
from tests.domain.zatca.invoices import build_line, build_request
from tests.services.printing.samples import COMPLETE_REQUEST, LAYOUTS, REQUESTS, build_image, render_request
from tests.support.paths import PROJECT_ROOT
from tests.support.shared_data import skip_or_fail

VERAPDF_PREFIX = PROJECT_ROOT / ".venv-verapdf"


def iter_pdfs(layout):
    for title, request in REQUESTS.items():
        yield title, render_request(request, layout=layout)
    yield "phase 1", render_request(COMPLETE_REQUEST, layout=layout, attachment_name=None, is_test=True)
    for image in (("PNG", "RGBA"), ("JPEG", "CMYK")):
        branding = Branding(normalize_logo(build_image(*image)), "شكراً\nThank you")
        yield image[0], render_request(COMPLETE_REQUEST, layout=layout, branding=branding)
    text = "中😀\ue000 \u20c1 ≥ ✓ e\u0301 ب\u0301 لا\u200dَ \u202e\ufeff\xad\u200f " + "W" * 40
    request = build_request(*[build_line(name=text)] * 300, invoice_number=text)
    yield "long", render_request(request, layout=layout, attachment_name="فاتورة.xml")


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_verapdf_passes_every_kind_of_pdf_and_fails_a_plain_one(tmp_path):
    if not (VERAPDF_PREFIX / "bin/verapdf").exists():
        skip_or_fail("needs veraPDF: run `make pdf-tools`")
    pdfs = {f"{name} {layout}.pdf": pdf for layout in LAYOUTS for name, pdf in iter_pdfs(layout)}
    for name, pdf in (pdfs | {"plain.pdf": build_image("PDF", "RGB")}).items():
        (tmp_path / name).write_bytes(pdf)
    report = subprocess.run(
        [VERAPDF_PREFIX / "bin/verapdf", "--flavour", "3b", "--format", "json", *tmp_path.iterdir()],
        env=os.environ | {"JAVA_HOME": str(VERAPDF_PREFIX / "lib/jvm")},
        stdout=subprocess.PIPE,
    ).stdout
    failed_rules = {
        job["itemDetails"]["name"].rpartition("/")[2]: [
            rule["description"] for rule in job["validationResult"][0]["details"]["ruleSummaries"]
        ]
        for job in json.loads(report)["report"]["jobs"]
    }
    assert failed_rules.pop("plain.pdf")
    assert failed_rules == {name: [] for name in pdfs}

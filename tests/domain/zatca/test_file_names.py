"""ZATCA's file names."""

from datetime import UTC, datetime

import pytest

from domain.zatca.file_names import build_file_stem
from tests.domain.zatca.invoices import build_request, sign_invoice
from tests.support.samples import BUYER


@pytest.mark.parametrize(
    ("number", "expected"),
    [
        ("S/31_4", "S-31-4"),
        ('../a "b"', "---a--b-"),
        ("فاتورة 1", "فاتورة-1"),
        ("x" + "ف" * 126, "x" + "ف" * 83),
    ],
)
def test_the_stem_has_the_sellers_vat_number_riyadh_time_and_a_safe_number(number, expected):
    request = build_request(note="<cbc:CompanyID>311111111111113</cbc:CompanyID>", **BUYER)
    stem = build_file_stem(sign_invoice(request).xml, datetime(2026, 12, 30, 22, 0, 5, tzinfo=UTC), number)
    assert stem == f"399999999900003_20261231T010005_{expected}"

"""Tests each validation rule, and compares its code with the independent checker's."""

import re
from datetime import UTC, datetime, timedelta

import pytest

from domain.zatca.rules import validate_invoice
from domain.zatca.validation_result import MAX_DIAGNOSTICS
from tests.domain.zatca.invoices import (
    ADDRESS,
    BUYER,
    CITIZEN_BUYER,
    FOREIGN_BUYER,
    NOTE_FIELDS,
    NOW,
    SELLER,
    build_charge,
    build_exemption,
    build_line,
    build_prepayment,
    build_request,
    run_checker,
    sign_invoice,
    validate_request,
)
from tests.support.paths import PROJECT_ROOT


def build_single_line_fields(**fields):
    return {"line_items": [build_line(**fields)]}


def build_buyer_with_id(scheme, value):
    return {**BUYER, "buyer_id": {"scheme": scheme, "value": value}}


def build_buyer_with_address(**fields):
    return BUYER | {"buyer_address": ADDRESS | fields}


USD = {"currency": "USD"}
EXPORT_LINE = build_single_line_fields(**build_exemption("Z", "VATEX-SA-32"))
CREDIT_NOTE = {"invoice_type": 381, **NOTE_FIELDS}

# ZATCA rejects these with the same code.
ZATCA_ERRORS = [
    ("BR-KSA-04", "invoice_date", {"invoice_date": (NOW + timedelta(days=2)).isoformat()}),
    ("BR-KSA-44", "buyer_tax_number", BUYER | {"buyer_tax_number": "123"}),
    ("BR-KSA-44", "buyer_tax_number", {"buyer_tax_number": "DE123456789"}),
    ("BR-CUSTOM-VALIDATION-01", "buyer_tax_number", BUYER | {"buyer_tax_number": SELLER.vat_number}),
    ("BR-KSA-84", "line_items.0.tax_rate", build_single_line_fields(tax_rate=14)),
    ("BR-KSA-84", "line_items.0.tax_rate", build_single_line_fields(tax_rate=0)),
    ("BR-KSA-84", "charges.0.tax_rate", {"charges": [build_charge(tax_rate="0.15")]}),
    (
        "BR-Z-05",
        "line_items.0.tax_rate",
        build_single_line_fields(tax_category="Z", exemption_code="VATEX-SA-35"),
    ),
    (
        "BR-E-05",
        "line_items.0.tax_rate",
        build_single_line_fields(tax_category="E", exemption_code="VATEX-SA-29"),
    ),
    (
        "BR-KSA-11",
        "line_items.0.tax_rate",
        build_single_line_fields(tax_category="O", exemption_code="VATEX-SA-OOS"),
    ),
    ("BR-KSA-F-04", "line_items.0.quantity", build_single_line_fields(quantity=-1)),
    ("BR-KSA-F-04", "line_items.0.unit_price", build_single_line_fields(unit_price=-1)),
    ("BR-KSA-F-04", "line_items.0.discount", build_single_line_fields(discount="100.01")),
    ("BR-KSA-F-04", "line_items.0.discount", build_single_line_fields(discount=-1)),
    ("BR-KSA-F-04", "discount", {"discount": "100.01"}),
    ("BR-KSA-F-04", "discount", {"discount": "100.01", "prices_include_tax": True}),
    ("BR-KSA-17", "reason", {"invoice_type": 381, "original_invoice_number": "INV-0"}),
    ("BR-KSA-31", "self_billed", {"self_billed": True}),
    ("BR-KSA-07", "self_billed", {**BUYER, "self_billed": True, "export": True}),
    (
        "BR-KSA-49",
        "buyer_id",
        build_single_line_fields(**build_exemption("Z", "VATEX-SA-EDU")) | {"buyer_name": "Sample Pupil"},
    ),
    ("BR-CL-04", "currency", {"currency": "ABC", "exchange_rate": 2}),
    ("BR-KSA-90", "exchange_rate", USD | {"exchange_rate": "3.7500000000001"}),
]

# The checker accepts these or reports another rule, but the invoice would be incorrect.
LOCAL_ERRORS = [
    ("BR-KSA-F-04", "prepayments", {"prepayments": [build_prepayment("100.02")]}),
    ("BR-KSA-F-04", "prepayments", {"prepayments": [build_prepayment("100.02")], "payable_rounding": "0.02"}),
    ("BR-KSA-F-04", "payable_rounding", {"prepayments": [build_prepayment("100.01")]}),
    ("BR-KSA-F-04", "discount", {"discount": {"amount": 1, "tax_rate": 5}}),
    ("BR-KSA-F-04", "discount", {"discount": {"amount": 101, **build_exemption("O", "VATEX-SA-OOS")}}),
    ("BR-KSA-F-04", "discount.amount", {"discount": {"amount": -1, "tax_rate": 15}}),
    ("BR-KSA-24", "discount.exemption_code", {"discount": {"amount": 1, **build_exemption("O", None)}}),
    ("INVALID_IBAN", "iban", {"iban": "SA0380000000608010167591"}),
    ("INVALID_IBAN", "iban", {"iban": "608010167519"}),
    ("DATE_BEFORE_VAT", "invoice_date", {"invoice_date": "2006-01-05T12:00:00"}),
    ("SIMPLIFIED_EXPORT", "subtype", EXPORT_LINE | {"subtype": "simplified"}),
    ("SIMPLIFIED_EXPORT", "subtype", EXPORT_LINE | {"subtype": "simplified", "export": False}),
    ("SIMPLIFIED_EXPORT", "subtype", {"subtype": "simplified", "export": True}),
    ("WRONG_EXCHANGE_RATE", "exchange_rate", USD | {"exchange_rate": "0.2667"}),
    ("WRONG_EXCHANGE_RATE", "exchange_rate", USD | {"exchange_rate": "37.5"}),
    ("WRONG_EXCHANGE_RATE", "exchange_rate", USD | {"exchange_rate": 1}),
    ("WRONG_EXCHANGE_RATE", "exchange_rate", {"currency": "AED", "exchange_rate": "0.9793"}),
    ("WRONG_EXCHANGE_RATE", "exchange_rate", {"currency": "BHD", "exchange_rate": "2.6596"}),
    ("WRONG_EXCHANGE_RATE", "exchange_rate", {"currency": "EUR", "exchange_rate": "0.2456"}),
    ("WRONG_EXCHANGE_RATE", "exchange_rate", {"currency": "INR", "exchange_rate": "23.5"}),
    ("BR-KSA-F-04", "payable_rounding", {"payable_rounding": "-115.01"}),
    ("BR-KSA-72", "supply_end_date", {"summary": True, "buyer_name": "Sample Stores"}),
    ("PREPAYMENT", "prepayments.0.taxable_amount", {"prepayments": [build_prepayment(0)]}),
    ("BR-KSA-56", "original_invoice_number", {"invoice_type": 383, "reason": "Underbilled"}),
    ("NOTE_WITHOUT_TYPE", "invoice_type", NOTE_FIELDS),
    ("SELLER_MISMATCH", "seller_tax_number", {"seller_tax_number": "399999999700003"}),
    ("BR-KSA-14", "buyer_id.value", build_buyer_with_id("PAS", "A-1")),
    ("BR-KSA-14", "buyer_tax_number", FOREIGN_BUYER | {"buyer_tax_number": "№ 5"}),
    ("BR-CL-14", "buyer_address.country", build_buyer_with_address(country="KSA")),
    ("BR-KSA-16", "payment_means", {"payment_means": "cash"}),
    ("BR-KSA-36", "supply_end_date", {"supply_end_date": "2020-01-01"}),
    ("BR-KSA-69", "line_items.0.exemption_code", build_single_line_fields(**build_exemption("Z", None))),
    ("BR-KSA-23", "line_items.0.exemption_code", build_single_line_fields(**build_exemption("E", None))),
    ("BR-KSA-24", "line_items.0.exemption_code", build_single_line_fields(**build_exemption("O", None))),
    (
        "BR-KSA-CL-04",
        "line_items.0.exemption_code",
        build_single_line_fields(**build_exemption("E", "VATEX-SA-35")),
    ),
    ("BR-S-10", "line_items.0.tax_category", build_single_line_fields(exemption_code="VATEX-SA-35")),
    (
        "BR-KSA-84",
        "line_items.0.tax_rate",
        build_single_line_fields(tax_rate=-100) | {"prices_include_tax": True},
    ),
    ("BR-DEC-01", "discount", {"discount": "1.005"}),
    ("BR-DEC-05", "charges.0.amount", {"charges": [build_charge("1.005", tax_rate=15)]}),
    ("BR-DEC-17", "payable_rounding", {"payable_rounding": "-0.005"}),
    ("BR-DEC-24", "line_items.0.discount", build_single_line_fields(discount="1.005")),
    ("BR-DEC-27", "line_items.0.charge.amount", build_single_line_fields(charge=build_charge("1.005"))),
    ("BR-KSA-DEC-06", "prepayments.0.taxable_amount", {"prepayments": [build_prepayment("1.005")]}),
    ("BR-KSA-79", "prepayments.0.tax_amount", {"prepayments": [build_prepayment(tax_amount="1.52")]}),
    ("PREPAYMENT", "prepayments.0", {"invoice_type": 386, "prepayments": [build_prepayment()]}),
    (
        "PREPAYMENT",
        "prepayments.0.invoice_date",
        {"prepayments": [build_prepayment(invoice_date="2999-01-01 10:00")]},
    ),
    ("EXCHANGE_RATE", "exchange_rate", USD),
    ("EXCHANGE_RATE", "exchange_rate", USD | {"exchange_rate": 0}),
    ("EXCHANGE_RATE", "exchange_rate", {"exchange_rate": "3.75"}),
    (
        "AMOUNT_TOO_LARGE",
        "line_items",
        build_single_line_fields(unit_price="999999999999", quantity="999999999999"),
    ),
    ("BR-CO-13", "total_tax_exclusive", {"total_tax_exclusive": "100.01"}),
    ("BR-CO-14", "total_tax_amount", {"total_tax_amount": 0}),
    ("BR-CO-15", "total_amount", {"total_amount": "114.99"}),
]

# ZATCA returns a warning with the same code for these.
ZATCA_WARNINGS = [
    ("BR-KSA-98", "invoice_date", {"invoice_date": (NOW - timedelta(hours=30)).isoformat()}),
    ("BR-KSA-42", "buyer_name", BUYER | {"buyer_name": None}),
    ("BR-KSA-81", "buyer_id", BUYER | {"buyer_tax_number": None, "subtype": "standard"}),
    ("BR-KSA-10", "buyer_address", BUYER | {"buyer_address": None}),
    ("BR-KSA-10", "buyer_address.city", build_buyer_with_address(country="DE", city=None)),
    ("BR-KSA-63", "buyer_address.district", build_buyer_with_address(district="")),
    ("BR-KSA-67", "buyer_address.postal_code", build_buyer_with_address(postal_code="122")),
    ("BR-KSA-71", "buyer_name", {"summary": True, "supply_end_date": str(NOW.date())}),
    (
        "BR-KSA-25",
        "buyer_name",
        build_single_line_fields(**build_exemption("Z", "VATEX-SA-HEA"))
        | CITIZEN_BUYER
        | {"subtype": "simplified", "buyer_name": None},
    ),
    ("BR-KSA-F-07", "buyer_id.value", build_buyer_with_id("TIN", "1083920475")),
    ("BR-KSA-F-08", "buyer_id.value", build_buyer_with_id("CRN", "108392047")),
    ("BR-KSA-F-09", "buyer_id.value", build_buyer_with_id("700", "1083920475")),
    ("BR-KSA-F-10", "buyer_id.value", build_buyer_with_id("NAT", "2083920475")),
    ("BR-KSA-F-11", "buyer_id.value", build_buyer_with_id("IQA", "1083920475")),
    ("BR-KSA-F-13", "buyer_id.value", build_buyer_with_id("NAT", "1234567890")),
    ("BR-KSA-F-13", "buyer_id.value", build_buyer_with_id("NAT", "1098765432")),
    ("BR-KSA-F-13", "buyer_id.value", build_buyer_with_id("NAT", "1000000005")),
    ("BR-KSA-F-06-C19", "line_items.0.name", build_single_line_fields(name="TV")),
    ("BR-KSA-F-C-01", "line_items.0.name", build_single_line_fields(name="628100")),
    (
        "BR-KSA-CL-06",
        "line_items.0.charge.reason_code",
        build_single_line_fields(charge=build_charge(reason_code="QQ")),
    ),
    ("BR-KSA-97", "exchange_rate", {"currency": "MYR", "exchange_rate": 1}),
]

LOCAL_WARNINGS = [
    ("DATE_BEFORE_PHASE_2", "invoice_date", BUYER | {"invoice_date": "2021-01-05T12:00:00"}),
    ("FORMER_RATE", "line_items.0.tax_rate", build_single_line_fields(tax_rate=5)),
    ("FORMER_RATE", "charges.0.tax_rate", {"charges": [build_charge(tax_rate=5)]}),
    (
        "SIMPLIFIED_TO_BUSINESS",
        "subtype",
        BUYER | build_single_line_fields(unit_price=50_000) | {"subtype": "simplified"},
    ),
    ("SIMPLIFIED_EXPORT", "subtype", CREDIT_NOTE | EXPORT_LINE | {"subtype": "simplified"}),
    ("EXPORT_TO_SAUDI_BUYER", "buyer_address.country", BUYER | EXPORT_LINE),
    ("UNUSUAL_EXCHANGE_RATE", "exchange_rate", USD | {"exchange_rate": "3.57"}),
    ("UNUSUAL_EXCHANGE_RATE", "exchange_rate", {"currency": "EUR", "exchange_rate": "40.7"}),
    ("UNUSUAL_EXCHANGE_RATE", "exchange_rate", {"currency": "BHD", "exchange_rate": "7.5"}),
    ("LATE_INVOICE", "supply_date", {"supply_date": "2006-01-05"}),
    ("WRONG_EXCHANGE_RATE", "exchange_rate", CREDIT_NOTE | USD | {"exchange_rate": "0.2667"}),
    ("DUE_BEFORE_ISSUE", "due_date", {"due_date": "2020-01-01"}),
    (
        "ADDITIONAL_NUMBER",
        "buyer_address.additional_number",
        build_buyer_with_address(additional_number="72"),
    ),
    ("LARGE_ROUNDING", "payable_rounding", {"payable_rounding": -15}),
    (
        "FOREIGN_TAX_NUMBER_OMITTED",
        "buyer_tax_number",
        FOREIGN_BUYER | {"buyer_id": {"scheme": "PAS", "value": "C01X"}},
    ),
    (
        "MIXED_EXEMPTIONS",
        "line_items",
        {
            "line_items": [
                build_line(**build_exemption("Z", "VATEX-SA-35")),
                build_line(**build_exemption("Z", "VATEX-SA-36")),
            ]
        },
    ),
]


def parametrize_cases(table):
    return pytest.mark.parametrize(("code", "field", "fields"), table, ids=[row[0] for row in table])


def list_codes_and_fields(diagnostics):
    return [(diagnostic.code, diagnostic.field) for diagnostic in diagnostics]


@parametrize_cases(ZATCA_ERRORS + LOCAL_ERRORS)
@pytest.mark.parametrize("mode", ["PHASE_1", "PHASE_2"])
def test_a_rule_violation_is_one_error_on_its_field(code, field, fields, mode):
    assert list_codes_and_fields(validate_request(build_request(**fields, mode=mode)).errors) == [
        (code, field)
    ]


@parametrize_cases(ZATCA_ERRORS)
def test_the_checker_reports_the_same_error_code(code, field, fields):
    errors, _ = run_checker(sign_invoice(build_request(**fields)))
    assert code in errors


@parametrize_cases(ZATCA_WARNINGS + LOCAL_WARNINGS)
def test_an_invoice_with_a_warning_is_accepted(code, field, fields):
    invoice = build_request(**fields)
    result = validate_request(invoice)
    assert (result.errors, list_codes_and_fields(result.warnings)) == ([], [(code, field)])
    errors, warnings = run_checker(sign_invoice(invoice))
    assert errors == []
    assert (code in warnings) == ((code, field, fields) in ZATCA_WARNINGS)


def test_a_prepayment_with_an_unlisted_exemption_code_gets_a_warning():
    invoice = build_request(prepayments=[build_prepayment(**build_exemption("Z", "VATEX-SA-ROYALDECREE"))])
    _, warnings = run_checker(sign_invoice(invoice))
    assert (
        {warning.code for warning in validate_request(invoice).warnings} == set(warnings) == {"BR-KSA-CL-07"}
    )


def test_today_is_the_day_in_riyadh():
    after_midnight = build_request(invoice_date="2026-03-02T00:30:00")
    assert not validate_invoice(after_midnight, SELLER, datetime(2026, 3, 1, 21, 0, tzinfo=UTC)).errors
    assert validate_invoice(after_midnight, SELLER, datetime(2026, 3, 1, 20, 59, tzinfo=UTC)).errors


@pytest.mark.parametrize(
    ("fields", "expected_codes"),
    [
        ({"invoice_date": "2026-01-15T23:59:59", "supply_date": "2025-12-01"}, []),
        ({"invoice_date": "2026-01-16T00:00:00", "supply_date": "2025-12-31"}, ["LATE_INVOICE"]),
        ({"invoice_date": "2026-01-01T00:00:00", "supply_date": "2025-11-30"}, ["LATE_INVOICE"]),
        ({"supply_date": "2025-01-01", "supply_end_date": "2999-12-31"}, []),
        ({"supply_date": "2025-01-01", **CREDIT_NOTE}, []),
    ],
)
def test_an_invoice_is_due_by_the_15th_of_the_month_after_its_supply(fields, expected_codes):
    warnings = validate_request(build_request(**BUYER | fields)).warnings
    assert [warning.code for warning in warnings] == expected_codes


def test_a_phase_1_invoice_is_never_late():
    assert validate_request(build_request(invoice_date="2022-01-01T10:00:00", mode="PHASE_1")).warnings == []


def test_correct_totals_pass_despite_float_rounding_error():
    declared_totals = {
        "total_tax_exclusive": 30.299999999999997,
        "total_tax_amount": "4.55",
        "total_amount": 34.85,
    }
    assert (
        validate_request(
            build_request(build_line("10.10", 3), **declared_totals, seller_tax_number=SELLER.vat_number)
        ).errors
        == []
    )


def test_diagnostics_are_bounded():
    result = validate_request(build_request(*[build_line(name="x", tax_rate=14)] * 500))
    assert len(result.errors) == len(result.warnings) == MAX_DIAGNOSTICS


def test_every_code_is_documented():
    manual = "".join(path.read_text("utf-8") for path in (PROJECT_ROOT / "docs/reference").glob("*.md"))
    documented = set(re.findall("`([A-Z0-9_-]+)`", manual))
    assert {
        code for code, _, _ in ZATCA_ERRORS + LOCAL_ERRORS + ZATCA_WARNINGS + LOCAL_WARNINGS
    } - documented == set()

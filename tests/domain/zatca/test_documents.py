"""Tests every kind of document against ZATCA's schema and rules."""

from decimal import Decimal

import pytest

from domain.zatca import qr
from domain.zatca.amounts import calculate_totals
from domain.zatca.codes import (
    CHARGE_REASONS,
    COUNTRIES,
    CURRENCIES,
    EXEMPTIONS,
    EXPORT_EXEMPTIONS,
    PAYMENT_MEANS,
)
from domain.zatca.compliance import build_compliance_samples
from domain.zatca.parties import Seller
from domain.zatca.rules import validate_invoice
from domain.zatca.verification import verify_invoice
from tests.domain.zatca.invoices import (
    ADDRESS,
    BUYER,
    CITIZEN_BUYER,
    FOREIGN_BUYER,
    NOTE_FIELDS,
    NOW,
    SELLER,
    SELLER_FIELDS,
    UUID,
    build_charge,
    build_exemption,
    build_line,
    build_prepayment,
    build_request,
    find_texts,
    run_checker,
    sign_invoice,
    validate_request,
)

MIXED_LINES = [
    build_line("19.99", 3, discount="2.50"),
    build_line("7.333", "1.25", tax_rate=5, unit_code="KGM", charge=build_charge("1.10")),
    build_line("12.40", **build_exemption("Z", "VATEX-SA-35")),
    build_line("80", **build_exemption("E", "VATEX-SA-29")),
    build_line(
        "33.33", **build_exemption("O", "VATEX-SA-OOS"), exemption_reason="Government fee paid for the buyer"
    ),
]
ADJUSTED_FIELDS = {
    "line_items": MIXED_LINES,
    "discount": "10.01",
    "charges": [build_charge("25", tax_rate=15), build_charge("3", **build_exemption("Z", "VATEX-SA-35"))],
}
ERP_FIELDS = {
    "due_date": "2999-02-01",
    "iban": "sa03 8000 0000 6080 1016 7519",
    "buyer_alternate_name": "متاجر <المثال>",
    "buyer_address": ADDRESS | {"additional_number": "7291"},
    "line_items": [build_line(sku="CH&01", alternate_name="كرسي مكتب")],
}
IDENTIFIERS = {
    "TIN": "3083920475",
    "CRN": "4030928471",
    "700": "7083920475",
    "NAT": "1083920475",
    "IQA": "2083920475",
    "MOM": "M4471",
    "MLS": "L9034",
    "SAG": "S1182",
    "GCC": "784199",
    "PAS": "C01X00T47",
    "OTH": "X77",
}
KINDS = {
    "invoice": {},
    "credit note": {"invoice_type": 381, **NOTE_FIELDS},
    "debit note": {"invoice_type": 383, **NOTE_FIELDS},
    "prepayment": {"invoice_type": 386},
    "settlement": {"prepayments": [build_prepayment(uuid=UUID), build_prepayment("20", tax_rate=5)]},
    "settlement in full": {"prepayments": [build_prepayment("100")]},
    "settlement of a gross advance": {
        "line_items": [build_line(2000)],
        "prepayments": [build_prepayment("869.57", tax_amount="130.43")],
    },
    "zero-rated settlement": {
        "line_items": MIXED_LINES,
        "prepayments": [build_prepayment(**build_exemption("Z", "VATEX-SA-35"))],
    },
    "discounts and charges": ADJUSTED_FIELDS,
    "prices with VAT": ADJUSTED_FIELDS | {"prices_include_tax": True},
    "charge at a rate of its own": {"charges": [build_charge(tax_rate=5)]},
    "extreme quantities with VAT": {
        "line_items": [build_line("0.0000007", "999999999999"), build_line("999999999999", "0.0000007")],
        "prices_include_tax": True,
    },
    "many lines with VAT": {"line_items": MIXED_LINES * 60, "prices_include_tax": True, "discount": "0.07"},
    "largest total": {"line_items": [build_line("869565217391.29")]},
    "all discounted": {"discount": 100},
    "free and undelivered goods": {"line_items": [build_line(0), build_line(5, 0), build_line()]},
    "foreign currency": ADJUSTED_FIELDS | {"currency": "EUR", "exchange_rate": "4.0712"},
    "rounded down": {"line_items": [build_line("9.99")], "payable_rounding": "-0.49"},
    "rounded up": {"line_items": [build_line("9.99")], "payable_rounding": "0.01"},
    "third party": {"third_party": True},
    "nominal": {"nominal": True},
    "summary": {"summary": True, "supply_date": "2026-01-01", "supply_end_date": "2026-01-31"},
    "export": {"line_items": [build_line(**build_exemption("Z", "VATEX-SA-32"))], **FOREIGN_BUYER},
    "references": {"note": "شكراً", "payment_means": 48, "purchase_order": "PO-7", "contract_id": "C/9"},
    "ERP fields": ERP_FIELDS,
    "discount at one rate": {"line_items": MIXED_LINES, "discount": {"amount": "5", "tax_rate": 5}},
    "discount at one rate, with VAT": {
        "line_items": MIXED_LINES,
        "discount": {"amount": "10.01", "tax_rate": 15},
        "prices_include_tax": True,
    },
    "out-of-scope discount": {"discount": {"amount": 30, **build_exemption("O", "VATEX-SA-OOS")}},
    "settlement in another category": {
        "prepayments": [build_prepayment(**build_exemption("E", "VATEX-SA-29"))]
    },
    "awkward number": {"invoice_number": "فاتورة/2027\\#1?&<"},
    "longest texts": {
        "invoice_number": "ف" * 127,
        "note": "ش" * 1000,
        "line_items": [build_line(name="&" * 1000)],
    },
    **{
        code: {"line_items": [build_line(**build_exemption(exemption.category, code))], **CITIZEN_BUYER}
        for code, exemption in EXEMPTIONS.items()
    },
    **{
        f"buyer by {scheme}": {"buyer_tax_number": None, "buyer_id": {"scheme": scheme, "value": value}}
        for scheme, value in IDENTIFIERS.items()
    },
}


SIGNABLE_KINDS = [
    (kind, subtype)
    for kind in KINDS
    for subtype in ("standard", "simplified")
    if subtype == "standard" or kind not in {"export", *EXPORT_EXEMPTIONS}
]
# These concern the sale, not its XML. test_rules.py covers them.
ADVISORY_CODES = {"FORMER_RATE", "SIMPLIFIED_TO_BUSINESS", "EXPORT_TO_SAUDI_BUYER", "LATE_INVOICE"}


def sign_and_assert_valid(invoice):
    result, signed = validate_request(invoice), sign_invoice(invoice)
    assert (
        result.errors,
        [warning for warning in result.warnings if warning.code not in ADVISORY_CODES],
    ) == ([], [])
    assert run_checker(signed) == ([], [])
    assert verify_invoice(signed.xml.encode()) == []
    return signed


@pytest.mark.parametrize(("kind", "subtype"), SIGNABLE_KINDS)
def test_every_kind_passes_without_a_warning(kind, subtype):
    sign_and_assert_valid(build_request(**BUYER | KINDS[kind], subtype=subtype))


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({}, "0200000"),
        (BUYER, "0100000"),
        ({"third_party": True}, "0210000"),
        ({"nominal": True}, "0201000"),
        (KINDS["export"], "0100100"),
        (KINDS["export"] | {"export": False}, "0100000"),
        (BUYER | KINDS["summary"], "0100010"),
        (BUYER | {"self_billed": True}, "0100001"),
    ],
)
def test_each_flag_has_its_index_in_the_transaction_code(fields, code):
    assert find_texts(sign_and_assert_valid(build_request(**fields)).xml, "cbc:InvoiceTypeCode/@name") == [
        code
    ]


def test_erp_fields_are_rendered_in_their_elements():
    seller = Seller.model_validate(
        SELLER_FIELDS | {"alternate_name": "Example & Co", "address": ADDRESS | {"additional_number": "6140"}}
    )
    signed = sign_invoice(build_request(**BUYER | ERP_FIELDS), seller)
    assert run_checker(signed) == ([], [])
    expected = {
        "cbc:DueDate": ["2999-02-01"],
        "cac:PaymentMeans/cac:PayeeFinancialAccount/cbc:ID": ["SA0380000000608010167519"],
        "//cac:PartyName/cbc:Name": ["Example & Co", "متاجر <المثال>"],
        "//cbc:PlotIdentification": ["6140", "7291"],
        "//cac:Item/cbc:Description": ["كرسي مكتب"],
        "//cac:SellersItemIdentification/cbc:ID": ["CH&01"],
    }
    assert {path: find_texts(signed.xml, path) for path in expected} == expected


def test_a_seller_without_the_optional_fields_serialises_without_them():
    assert SELLER.model_dump(mode="json") == SELLER_FIELDS


def test_an_out_of_scope_discount_reduces_the_total_but_not_the_vat():
    invoice = build_request(build_line(30, 2), **KINDS["out-of-scope discount"])
    xml = sign_and_assert_valid(invoice).xml
    assert find_texts(xml, "//cac:TaxSubtotal/cbc:*") == ["60.00", "9.00", "-30.00", "0.00"]
    assert find_texts(xml, "//cbc:PayableAmount") == ["39.00"]


def test_zatca_accepts_every_charge_reason():
    sign_and_assert_valid(
        build_request(*[build_line(charge=build_charge(reason_code=code)) for code in sorted(CHARGE_REASONS)])
    )


def test_zatca_accepts_every_country_currency_and_payment_means():
    currencies, payment_means = sorted(CURRENCIES - {"SAR"}), sorted(PAYMENT_MEANS)
    for i, country in enumerate(sorted(COUNTRIES)):
        fields = {
            "currency": currencies[i % len(currencies)],
            "payment_means": payment_means[i % len(payment_means)],
        }
        buyer = BUYER | {"buyer_address": ADDRESS | {"country": country}}
        assert run_checker(sign_invoice(build_request(**buyer, **fields, exchange_rate=2))) == ([], []), (
            country,
            fields,
        )


def test_several_exemptions_in_a_category_keep_every_reason():
    xml = sign_invoice(
        build_request(
            build_line(**build_exemption("Z", "VATEX-SA-36")),
            build_line(**build_exemption("Z", "VATEX-SA-35")),
        )
    ).xml
    assert find_texts(xml, "//cbc:TaxExemptionReasonCode") == ["VATEX-SA-36"]
    assert find_texts(xml, "//cbc:TaxExemptionReason") == [
        "Qualifying metals; Medicines and medical equipment"
    ]


@pytest.mark.parametrize("vat_number", [SELLER.vat_number, "399999999800003"])
def test_the_onboarding_checks_cover_both_flows(vat_number):
    seller = SELLER.model_copy(update={"vat_number": vat_number})
    samples = build_compliance_samples(seller, NOW)
    assert [(sample.is_simplified, sample.invoice_type) for sample in samples] == [
        (simplified, kind) for simplified in (False, True) for kind in ("388", "381", "383")
    ]
    for sample in samples:
        assert validate_invoice(sample, seller, NOW).errors == []
        assert run_checker(sign_invoice(sample, seller)) == ([], [])


def test_vat_is_rounded_once_for_the_rate_and_not_summed_from_lines():
    xml = sign_and_assert_valid(build_request(*[build_line("10.10")] * 3)).xml
    assert find_texts(xml, "cac:TaxTotal//cbc:TaxAmount") == ["4.55"] * 3
    assert find_texts(xml, "//cbc:TaxInclusiveAmount") == ["34.85"]


def test_a_half_rounds_up():
    assert calculate_totals(build_request(build_line("1.005"))).tax_exclusive == Decimal("1.01")
    assert calculate_totals(build_request(build_line("0.30"))).tax == Decimal("0.05")


def test_a_product_is_not_rounded_to_28_digits_first():
    assert calculate_totals(
        build_request(build_line("1.00499999999999999999999999999"))
    ).tax_exclusive == Decimal("1.00")


def test_a_price_with_vat_keeps_enough_decimals_for_its_quantity():
    xml = sign_and_assert_valid(
        build_request(build_line("2.00", 46), build_line("1.00"), prices_include_tax=True)
    ).xml
    assert find_texts(xml, "//cbc:PriceAmount") == ["1.739130", "0.869565"]
    assert find_texts(xml, "cac:LegalMonetaryTotal/*") == ["80.87", "80.87", "93.00", "93.00"]
    assert find_texts(xml, "cac:TaxTotal/cbc:TaxAmount") == ["12.13"] * 2


def test_a_gross_total_is_preserved_when_no_taxable_amount_rounds_to_it():
    totals = calculate_totals(build_request(build_line(1000), prices_include_tax=True))
    assert list(map(str, (totals.tax_exclusive, totals.tax, totals.payable))) == [
        "869.57",
        "130.43",
        "1000.00",
    ]


def test_a_discount_is_shared_among_the_rates():
    invoice = build_request(
        build_line(100),
        build_line(100, tax_rate=5),
        build_line(100, **build_exemption("E", "VATEX-SA-29")),
        discount=10,
    )
    assert find_texts(sign_and_assert_valid(invoice).xml, "cac:AllowanceCharge/cbc:Amount") == [
        "3.34",
        "3.33",
        "3.33",
    ]


def test_the_qr_total_excludes_prepayments():
    assert (
        qr.decode(sign_and_assert_valid(build_request(prepayments=[build_prepayment("10")])).qr)[4]
        == b"103.50"
    )


def test_a_foreign_buyer_needs_no_district_and_no_saudi_vat_number():
    xml = sign_and_assert_valid(
        build_request(build_line(1000, **build_exemption("Z", "VATEX-SA-32")), **FOREIGN_BUYER)
    ).xml
    assert find_texts(xml, "cbc:InvoiceTypeCode/@name") == ["0100100"]
    assert find_texts(xml, "cac:AccountingCustomerParty//cbc:ID[@schemeID='OTH']") == ["DE123456789"]
    assert find_texts(xml, "cac:AccountingCustomerParty//cbc:CompanyID") == []


def test_punctuation_is_removed_from_a_foreign_tax_number():
    xml = sign_and_assert_valid(build_request(**FOREIGN_BUYER | {"buyer_tax_number": "CHE-116.281.710"})).xml
    assert find_texts(xml, "//cbc:ID[@schemeID='OTH']") == ["CHE116281710"]


def test_the_largest_invoice_is_signed_and_verified():
    invoice = build_request(*[build_line("0.07", 3)] * 10_000, prices_include_tax=True, discount="0.01")
    assert validate_request(invoice).errors == []
    xml = sign_invoice(invoice).xml
    assert verify_invoice(xml.encode()) == []
    assert find_texts(xml, "cac:LegalMonetaryTotal/cbc:PayableAmount") == ["2099.99"]

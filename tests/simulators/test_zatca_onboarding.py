"""Tests of CSR validation, compliance checks and renewal in the ZATCA simulator."""

import base64

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding

from tests.simulators.saudi_unit import (
    PRIVATE_KEY,
    UnitClient,
    build_body,
    build_csr,
    build_unsigned_xml,
    encode_base64,
    get_codes,
)

UID_OID = "0.9.2342.19200300.100.1.1"


def build_tampered_csr():
    der = x509.load_pem_x509_csr(base64.b64decode(build_csr())).public_bytes(Encoding.DER)
    return encode_base64(x509.load_der_x509_csr(der.replace(b"till-1", b"till-2")).public_bytes(Encoding.PEM))


def test_the_certificate_is_for_the_requests_key_and_signed_by_the_ca(authorities, unit):
    certificate = x509.load_der_x509_certificate(base64.b64decode(unit.certificate.text))
    assert certificate.public_key() == PRIVATE_KEY.public_key()
    assert certificate.not_valid_after_utc.year == 2031
    authorities.zatca.ca.public_key.verify(
        certificate.signature, certificate.tbs_certificate_bytes, ec.ECDSA(hashes.SHA256())
    )
    assert authorities.zatca.ledger() == authorities.zatca.calls() == []


@pytest.mark.parametrize(("otp", "code"), [(None, "Missing-OTP"), ("111111", "Invalid-OTP")])
def test_the_otp_is_checked(authorities, otp, code):
    assert get_codes(UnitClient(authorities).send_request("/compliance", {"csr": build_csr()}, otp=otp)) == [
        code
    ]


@pytest.mark.parametrize(
    ("csr_factory", "expected_text"),
    [
        (lambda: base64.b64decode(build_csr()).decode(), "base64"),
        (lambda: build_csr(key=ec.generate_private_key(ec.SECP256R1())), "secp256k1"),
        (lambda: build_csr(digest=hashes.SHA384), "ECDSA-SHA256"),
        (build_tampered_csr, "signature"),
        (lambda: build_csr(template=b"\x0c\x03abc"), "template"),
        (lambda: build_csr(country="AE"), "C "),
        (lambda: build_csr(unit={"2.5.4.4": None, "2.5.4.5": "1-a 2-b 3-c"}), "SN"),
        (lambda: build_csr(unit={UID_OID: "123"}), "UID"),
        (lambda: build_csr(unit={UID_OID: "399999999910003"}), "TIN"),
        (lambda: build_csr(unit={"2.5.4.12": "0000"}), "title"),
        (lambda: build_csr(unit={"2.5.4.26": None}), "registeredAddress"),
    ],
)
def test_an_invalid_csr_is_rejected_with_its_cause(authorities, csr_factory, expected_text):
    response = UnitClient(authorities).send_request("/compliance", {"csr": csr_factory()}, otp="123345")
    assert (response.status, get_codes(response)) == (400, ["Invalid-CSR"])
    assert expected_text in response.json()["errors"][0]["message"]


def test_production_needs_every_check_and_a_failed_one_does_not_count(authorities):
    unit = UnitClient(authorities).submit_csr("0100")
    assert [unit.submit_compliance_check("02", type_code).status for type_code in ("388", "381")] == [
        200,
        200,
    ]
    assert (
        unit.send_request("/compliance/invoices", build_body(build_unsigned_xml("CHECK", "02", "383"))).status
        == 400
    )
    rejection = unit.request_production_credentials()
    assert get_codes(rejection) == ["Missing-ComplianceSteps"]
    assert "[simplified-debit-note-compliant]" in rejection.json()["errors"][0]["message"]
    unit.submit_compliance_check("02", "383")
    numeric_id_response = unit.send_request(
        "/production/csids", {"compliance_request_id": unit.credentials["requestID"]}
    )
    assert get_codes(numeric_id_response) == ["Incorrect-ComplianceRequestId"]
    assert unit.request_production_credentials().json()["dispositionMessage"] == "ISSUED"


def test_a_repeated_check_is_406(authorities):
    unit = UnitClient(authorities).submit_csr()
    unit.submit_compliance_check("01", "388")
    duplicate_response = unit.submit_compliance_check("01", "388")
    assert (duplicate_response.status, get_codes(duplicate_response)) == (406, ["Submitted before"])


def test_credentials_work_only_for_their_own_stage_and_subtypes(authorities):
    unit = UnitClient(authorities).submit_csr("0100")
    assert unit.report_invoice(unit.build_simplified()).status == 401
    unit.obtain_production_credentials(["02"])
    assert unit.submit_compliance_check("02", "388").status == 401
    assert get_codes(unit.clear_invoice(unit.build_standard())) == ["certificate-permissions"]


def test_a_wrong_secret_or_an_expired_certificate_is_401(authorities, unit):
    assert unit.clear_invoice(unit.build_standard(), authorization="Basic YTpi").status == 401
    authorities.clock.advance(6 * 365 * 86_400)
    assert unit.clear_invoice(unit.build_standard()).status == 401


def test_renewal_gives_production_credentials_for_the_same_taxpayer(unit):
    other_taxpayer_response = unit.send_request(
        "/production/csids", {"csr": build_csr(unit={UID_OID: "300000000000003"})}, "PATCH", otp="123345"
    )
    assert get_codes(other_taxpayer_response) == ["Invalid-CSR"]
    old_serial = unit.certificate.serial
    unit.credentials = unit.send_request(
        "/production/csids", {"csr": build_csr()}, "PATCH", otp="123345"
    ).json()
    assert unit.certificate.serial != old_serial
    assert unit.report_invoice(unit.build_simplified()).status == 200


@pytest.mark.parametrize("wrapped", [False, True])
def test_renewal_can_require_new_compliance_checks(authorities, unit, wrapped):
    authorities.zatca.inject("renewal_checks", wrapped=wrapped)
    response = unit.send_request("/production/csids", {"csr": build_csr()}, "PATCH", otp="123345")
    assert response.status == 428
    unit.credentials = response.json()["value"] if wrapped else response.json()
    assert unit.report_invoice(unit.build_simplified()).status == 401
    assert unit.obtain_production_credentials().report_invoice(unit.build_simplified()).status == 200

"""Tests key generation and the certificate signing request."""

import pytest
from cryptography import x509
from cryptography.x509.oid import NameOID

from domain.zatca.csr import build_csr, generate_private_key, load_private_key
from domain.zatca.parties import Seller
from tests.domain.zatca.invoices import KEY, SELLER, SELLER_FIELDS

VAT_GROUP_SELLER = Seller.model_validate(SELLER_FIELDS | {"vat_number": "399999999910003"})


def create_csr(seller=SELLER, **options):
    options = {"unit_name": "Riyadh Branch", "serial": "till-7", "environment": "PRODUCTION"} | options
    return x509.load_pem_x509_csr(build_csr(KEY, seller, **options).encode())


def get_attributes(name):
    return {attribute.oid: attribute.value for attribute in name}


def get_unit_attributes(request):
    (name,) = request.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    return {oid.dotted_string: value for oid, value in get_attributes(name.value).items()}


def test_generated_keys_differ():
    assert generate_private_key() != generate_private_key()


def test_a_request_names_the_seller_the_unit_and_both_flows():
    request = create_csr()
    assert request.is_signature_valid
    assert request.public_key() == load_private_key(KEY).public_key()
    assert request.subject.rfc4514_string() == (
        f"CN=Riyadh-Branch-399999999900003,O={SELLER.name},OU=Riyadh Branch,C=SA"
    )
    assert get_unit_attributes(request) == {
        "2.5.4.4": "1-fiscalflow|2-EGS|3-till-7",
        "0.9.2342.19200300.100.1.1": "399999999900003",
        "2.5.4.12": "1100",
        "2.5.4.26": "2322 King Fahd Road, Riyadh",
        "2.5.4.15": "Supply activities",
    }


@pytest.mark.parametrize(
    ("environment", "template"),
    [
        ("SANDBOX", b"\x0c\x15TSTZATCA-Code-Signing"),
        ("SIMULATION", b"\x0c\x15PREZATCA-Code-Signing"),
        ("PRODUCTION", b"\x0c\x12ZATCA-Code-Signing"),
    ],
)
def test_each_environment_has_its_template(environment, template):
    extensions = create_csr(environment=environment).extensions
    assert (
        extensions.get_extension_for_oid(x509.ObjectIdentifier("1.3.6.1.4.1.311.20.2")).value.value
        == template
    )


@pytest.mark.parametrize("unit_name", ["ش" * 33, "x" * 64])
def test_a_long_arabic_name_is_not_truncated_and_the_common_name_fits_64_bytes(unit_name):
    seller = Seller.model_validate(SELLER_FIELDS | {"name": "ش" * 63})
    subject = get_attributes(create_csr(seller, unit_name=unit_name).subject)
    assert subject[NameOID.ORGANIZATION_NAME] == seller.name
    assert subject[NameOID.ORGANIZATIONAL_UNIT_NAME] == unit_name
    assert len(subject[NameOID.COMMON_NAME].encode("ascii")) <= 64


@pytest.mark.parametrize("options", [{"member_tin": "3083920475"}, {"unit_name": "3083920475"}])
def test_a_vat_groups_unit_names_its_member(options):
    assert (
        get_attributes(create_csr(VAT_GROUP_SELLER, **options).subject)[NameOID.ORGANIZATIONAL_UNIT_NAME]
        == "3083920475"
    )


def test_a_serial_in_zatcas_format_is_unchanged():
    assert get_unit_attributes(create_csr(serial="1-Acme|2-POS 3|3-77"))["2.5.4.4"] == "1-Acme|2-POS 3|3-77"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"seller": VAT_GROUP_SELLER}, "VAT group"),
        ({"unit_name": " "}, "unit's name"),
        ({"unit_name": "a\nb"}, "unit's name"),
        ({"serial": "a|b"}, "unit's serial"),
    ],
)
def test_an_invalid_csr_field_raises_an_error_that_names_it(options, cause):
    with pytest.raises(ValueError, match=cause):
        create_csr(**options)

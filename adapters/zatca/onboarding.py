"""Obtains a unit's production certificate: the CSR, the compliance certificate, then the compliance checks.

These calls store nothing and never send the private key. certifier.py makes them resumable.
Only `submit_csr` consumes the OTP. With its grant, `obtain_production_credentials` can be retried.
"""

import re
from collections.abc import Awaitable, Iterator
from datetime import datetime
from uuid import uuid4

from adapters.authority_urls import NoAuthorityUrlError
from adapters.transport import HttpResponse, TransportError
from adapters.zatca.client import ZatcaClient, build_document_body
from adapters.zatca.responses import extract_diagnostics, is_zatca_error, read_body
from domain.zatca.compliance import build_compliance_samples
from domain.zatca.csr import build_csr, generate_private_key
from domain.zatca.onboarding import CertificateGrant, OnboardingError
from domain.zatca.signing import FIRST_PIH, UnsignedInvoice, get_signer
from domain.zatca.unit import Credentials, Unit

_CHECKS_REQUIRED_STATUS = 428
_MAX_REASON_DEPTH = 6
_MAX_DETAIL_LENGTH = 2000
_REASON_NAME_PATTERNS = (
    re.compile("(error_?)?(code|category)|errors?|title", re.IGNORECASE),
    re.compile("(error_?|disposition)?(message|description|details?|reason)", re.IGNORECASE),
)


async def onboard_unit(client: ZatcaClient, unit: Unit, otp: str, now: datetime) -> Credentials:
    return await obtain_production_credentials(client, unit, await submit_csr(client, unit, otp), now)


async def submit_csr(
    client: ZatcaClient, unit: Unit, otp: str, current_credentials: Credentials | None = None
) -> CertificateGrant:
    """Generate a private key and submit its CSR. With `current_credentials`, request a renewal."""
    if not re.fullmatch("[0-9]{6}", otp := otp.strip()):
        raise OnboardingError("An OTP has six digits, 0 to 9.")
    key, profile = generate_private_key(), unit.profile
    try:
        csr = build_csr(
            key,
            unit.seller,
            unit_name=unit.name,
            serial=profile.serial or unit.id,
            environment=unit.environment,
            member_tin=profile.member_tin,
            business_category=profile.business_category,
            subtypes=profile.subtypes,
        )
    except ValueError as error:
        raise OnboardingError(str(error)) from None
    body, headers = {"csr": csr.encode()}, {"OTP": otp}
    if current_credentials is None:
        response = await _await_response(client.post(unit.environment, "/compliance", body, None, headers))
        return _parse_grant(response, unit, key, "the compliance certificate", for_production=False)
    response = await _await_response(
        client.post(unit.environment, "/production/csids", body, current_credentials, headers, method="PATCH")
    )
    return _parse_grant(
        response, unit, key, "the renewal", for_production=response.status != _CHECKS_REQUIRED_STATUS
    )


async def obtain_production_credentials(
    client: ZatcaClient, unit: Unit, grant: CertificateGrant, now: datetime
) -> Credentials:
    """Return the production credentials, first running the compliance checks if `grant` requires them."""
    if grant.for_production:
        return grant.credentials
    await _run_compliance_checks(client, unit, grant.credentials, now)
    body = {"compliance_request_id": grant.request_id}
    response = await _await_response(
        client.post(unit.environment, "/production/csids", body, grant.credentials)
    )
    key = grant.credentials.private_key
    return _parse_grant(response, unit, key, "the production certificate", for_production=True).credentials


async def _run_compliance_checks(
    client: ZatcaClient, unit: Unit, credentials: Credentials, now: datetime
) -> None:
    """Sign and submit the samples on a separate chain, so that the unit's real chain starts at ICV 1."""
    signer, previous_hash = get_signer(credentials), FIRST_PIH
    samples = [
        sample for sample in build_compliance_samples(unit.seller, now) if unit.profile.allows_subtype(sample)
    ]
    for icv, sample in enumerate(samples, 1):
        uuid = str(uuid4())
        signed = UnsignedInvoice(sample, unit.seller).sign(
            signer, uuid=uuid, icv=icv, previous_hash=previous_hash, now=now
        )
        body = build_document_body(signed.xml, signed.hash, uuid)
        response = await _await_response(
            client.post(unit.environment, "/compliance/invoices", body, credentials)
        )
        if not _is_check_passed(response):
            raise _build_rejection_error(response, f"compliance check {icv} of {len(samples)}")
        previous_hash = signed.hash


def _is_check_passed(response: HttpResponse) -> bool:
    match response.status, read_body(response):
        case 200 | 202, {"clearanceStatus": "CLEARED"} | {"reportingStatus": "REPORTED"}:
            return True
        case 406, dict():
            return b"Submitted before" in response.body
    return False


async def _await_response(call: Awaitable[HttpResponse]) -> HttpResponse:
    try:
        return await call
    except TransportError as error:
        raise OnboardingError(f"No response from ZATCA: {error}.") from None
    except NoAuthorityUrlError as error:
        raise OnboardingError(str(error)) from None


def _parse_grant(
    response: HttpResponse, unit: Unit, private_key: str, step_name: str, *, for_production: bool
) -> CertificateGrant:
    body = read_body(response)
    match body.get("value") or body if isinstance(body, dict) else None:
        case {"binarySecurityToken": str(token), "secret": str(secret), "requestID": request_id}:
            credentials = Credentials(private_key, token, secret)
        case _:
            raise _build_rejection_error(response, step_name)
    try:
        signer = get_signer(credentials)
    except ValueError:
        raise OnboardingError(f"ZATCA's response for {step_name} has no readable certificate.") from None
    # ZATCA's sandbox issues the same sample certificate to every unit.
    if not signer.key_matches and unit.environment != "SANDBOX":
        raise OnboardingError(f"ZATCA's response for {step_name} certifies another key.")
    return CertificateGrant(credentials, str(request_id), for_production)


def _iter_reasons(value: object, max_depth: int) -> Iterator[str]:
    """Yield `code: message` for each error in a JSON body. ZATCA's errors have no fixed structure."""
    if not max_depth:
        return
    if isinstance(value, list):
        for item in value:
            yield from [item] if isinstance(item, str) else _iter_reasons(item, max_depth - 1)
    elif isinstance(value, dict):
        # Only known names are quoted, as another field may hold a token or a secret.
        texts = [
            text
            for pattern in _REASON_NAME_PATTERNS
            for name, text in value.items()
            if isinstance(text, str) and text.strip() and not text.isdigit() and pattern.fullmatch(name)
        ]
        if texts:
            yield ": ".join(dict.fromkeys(texts))
        for name, child in value.items():
            if name not in ("infoMessages", "warningMessages"):
                yield from _iter_reasons(child, max_depth - 1)


def _build_rejection_error(response: HttpResponse, step_name: str) -> OnboardingError:
    status, body = response.status, read_body(response)
    validation_errors = extract_diagnostics(body, "errorMessages")
    if status in (401, 403):
        reasons = []  # An authentication error may contain the credentials.
    elif validation_errors:
        reasons = [f"{diagnostic.code}: {diagnostic.message}" for diagnostic in validation_errors]
    elif isinstance(body, str):
        reasons = [] if "<" in body or status < 400 else [body.strip()]  # An HTML page is a proxy's.
    else:
        reasons = list(_iter_reasons(body, _MAX_REASON_DEPTH))
    detail = "".join(c if c.isprintable() else " " for c in "; ".join(reasons)[:_MAX_DETAIL_LENGTH]).rstrip(
        "."
    )
    has_error_field = isinstance(body, dict) and any(
        map(body.get, ("errors", "errorMessage", "errorCategory"))
    )
    if validation_errors or has_error_field or is_zatca_error(status, body):
        return OnboardingError(
            f"ZATCA refused {step_name} with HTTP {status}{': ' if detail else ''}{detail}."
        )
    quote = f"ZATCA or a proxy responded: {detail}. " if detail else ""
    return OnboardingError(
        f"The response to the request for {step_name} has no ZATCA body that is recognised (HTTP {status}). "
        f"{quote}Check any proxy, and try again."
    )

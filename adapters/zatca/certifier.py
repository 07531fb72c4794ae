"""The resumable onboarding procedure, for both a tenant's unit and an edge unit."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import datetime

from msgspec.structs import replace

from adapters.zatca.client import ZatcaClient
from adapters.zatca.onboarding import obtain_production_credentials, submit_csr
from domain.errors import ServiceUnavailableError
from domain.zatca.onboarding import (
    AttemptStore,
    CertificateGrant,
    OnboardingAttempt,
    OnboardingError,
    OnboardingInterruptedError,
    OtpRequiredError,
)
from domain.zatca.unit import Credentials, Unit


@dataclass(frozen=True)
class ZatcaCertifier:
    """Implements `UnitCertifier`."""

    client: ZatcaClient
    clock: Callable[[], datetime]
    report_progress: Callable[[str], None] = lambda message: None

    async def certify_unit[T](
        self,
        unit: Unit,
        otp: str | None,
        attempts: AttemptStore,
        store_unit: Callable[[Unit], Awaitable[T]],
        *,
        restart: bool,
        current_credentials: Credentials | None = None,
    ) -> T:
        attempt = None if restart else await attempts.load_attempt()
        if attempt and attempt.can_certify(unit):
            unit, grant = replace(unit, id=attempt.unit.id, created_at=attempt.unit.created_at), attempt.grant
            self.report_progress(
                f"Resuming the attempt of {unit.created_at:%Y-%m-%d %H:%M} UTC, which needs no OTP."
            )
        elif otp is None:
            raise OtpRequiredError
        else:
            grant = await submit_csr(self.client, unit, otp, current_credentials)
            await attempts.save_attempt(OnboardingAttempt(unit, grant))
            self.report_progress("ZATCA accepted the OTP.")

        try:
            credentials = await obtain_production_credentials(self.client, unit, grant, self.clock())
            # If `store_unit` fails, resuming must not request a second production certificate.
            production_grant = CertificateGrant(credentials, "", for_production=True)
            await attempts.save_attempt(OnboardingAttempt(unit, production_grant))
            return await store_unit(replace(unit, credentials=credentials))
        except (OnboardingError, ServiceUnavailableError) as error:
            raise OnboardingInterruptedError(str(error)) from None

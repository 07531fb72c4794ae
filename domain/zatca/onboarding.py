"""An onboarding attempt, and the ports through which it is stored and completed.

ZATCA accepts an OTP once, so the attempt is stored as soon as it has a grant, and resumes without an OTP.
"""

from collections.abc import Awaitable, Callable
from typing import Protocol

from msgspec import Struct

from domain.errors import CommandError
from domain.zatca.unit import Credentials, Unit


class OnboardingError(CommandError):
    pass


class OtpRequiredError(CommandError):
    def __init__(self) -> None:
        super().__init__("Give --otp: there is no unfinished attempt to resume with these details.")


class OnboardingInterruptedError(OnboardingError):
    """A step failed after the attempt was stored, so it can be resumed without an OTP."""


class CertificateGrant(Struct, frozen=True):
    """The credentials and request ID that ZATCA issued in exchange for an OTP."""

    credentials: Credentials
    request_id: str
    for_production: bool


class OnboardingAttempt(Struct, frozen=True):
    unit: Unit
    """Has no credentials. Its `created_at` is the start of the attempt."""
    grant: CertificateGrant

    def can_certify(self, unit: Unit) -> bool:
        """Return whether `unit` has the name, profile, VAT number and seller name that were in the CSR.

        The seller's address and identifier are not compared, as they may have been corrected since.
        """
        return _get_csr_fields(unit) == _get_csr_fields(self.unit)


class AttemptStore(Protocol):
    """Stores the one unfinished attempt of a unit, apart from the unit, which stays valid meanwhile."""

    async def load_attempt(self) -> OnboardingAttempt | None: ...

    async def save_attempt(self, attempt: OnboardingAttempt) -> None: ...


class UnitCertifier(Protocol):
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
        """Obtain production credentials for `unit`, and return `store_unit(unit with those credentials)`.

        Resumes the stored attempt if it can certify `unit`, unless `restart` is set. Otherwise starts one
        with `otp`, as a renewal if `current_credentials` are given, or raises OtpRequiredError.
        """


def _get_csr_fields(unit: Unit) -> tuple[object, ...]:
    return unit.name, unit.profile, unit.seller.vat_number, unit.seller.name

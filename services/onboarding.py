"""Stores a tenant's units: onboarded, renewed, or for Phase 1 only."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any
from uuid import uuid4

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from domain.environment import Environment
from domain.errors import CommandError
from domain.zatca.onboarding import (
    CertificateGrant,
    OnboardingAttempt,
    OnboardingError,
    OnboardingInterruptedError,
    UnitCertifier,
)
from domain.zatca.parties import Seller
from domain.zatca.unit import Credentials, Unit, UnitProfile, find_certified_change
from handlers.ports import Clock
from services.accounts import AccountRepository

_RECORD_KIND = "onboarding"
_RESUME_HINT = (
    "Run the command again to resume: it needs no new OTP. To start again, add --restart and a new OTP."
)

_Precondition = Callable[[Unit], None]
"""Raises CommandError if the given unit, the latest of its name, must not be replaced."""


class StoredAttempt(Struct, frozen=True):
    id: str
    name: str
    seller: dict[str, Any]
    profile: UnitProfile
    began_at: datetime
    grant: CertificateGrant

    def to_unit(self, tenant: str, environment: Environment) -> Unit:
        seller = Seller.model_validate(self.seller)
        return Unit(self.id, tenant, environment, self.name, seller, self.began_at, None, self.profile)


async def list_unfinished_attempts(
    accounts: AccountRepository, tenant: str, environment: Environment
) -> list[StoredAttempt]:
    """Return the attempts that have no stored unit, so finishing an attempt takes only one write."""
    finished_ids = {unit.id for unit in await accounts.list_units(tenant, environment, bypass_cache=True)}
    records = await accounts.scan_encrypted(_RECORD_KIND, f"{tenant}:{environment}:")
    attempts = (msgspec.json.decode(record, type=StoredAttempt) for record in records)
    return [attempt for attempt in attempts if attempt.id not in finished_ids]


@dataclass(frozen=True)
class _AttemptRecord:
    """The `AttemptStore` for the name of `unit`: one encrypted record."""

    accounts: AccountRepository
    unit: Unit

    async def load_attempt(self) -> OnboardingAttempt | None:
        tenant, environment = self.unit.tenant, self.unit.environment
        for stored in await list_unfinished_attempts(self.accounts, tenant, environment):
            if stored.name == self.unit.name:
                return OnboardingAttempt(stored.to_unit(tenant, environment), stored.grant)
        return None

    async def save_attempt(self, attempt: OnboardingAttempt) -> None:
        unit, seller = attempt.unit, attempt.unit.seller.model_dump(mode="json")
        stored = StoredAttempt(unit.id, unit.name, seller, unit.profile, unit.created_at, attempt.grant)
        key = f"{unit.tenant}:{unit.environment}:{hashlib.sha256(unit.name.encode()).hexdigest()}"
        await self.accounts.put_encrypted(_RECORD_KIND, key, msgspec.json.encode(stored))


@dataclass(frozen=True)
class Enrolment:
    """Adds, onboards, renews or updates the unit called `name`."""

    accounts: AccountRepository
    certifier: UnitCertifier
    clock: Clock
    tenant: str
    environment: Environment
    name: str

    async def add_phase1_unit(self, seller: Seller) -> Unit:
        def require_no_certificate(current: Unit) -> None:
            if current.credentials:
                raise CommandError(
                    f"The unit {self.name!r} has a certificate, and issues Phase 1 invoices too."
                    " Give a new unit another --name."
                )

        return await self._store_unit(self._build_unit(seller, UnitProfile()), require_no_certificate)

    async def onboard_unit(
        self,
        seller: Seller,
        profile: UnitProfile,
        otp: str | None,
        *,
        allow_seller_change: bool = False,
        restart: bool = False,
    ) -> Unit:
        def require_same_seller(current: Unit) -> None:
            if current.seller.vat_number != seller.vat_number and not allow_seller_change:
                raise CommandError(
                    f"The unit {self.name!r} sells under VAT number {current.seller.vat_number}."
                    " Give the new unit another --name, or add --replace."
                )

        if current_unit := await self._load_current_unit():
            require_same_seller(current_unit)  # Before the OTP is used, and again when the unit is stored.
        return await self._certify_unit(
            self._build_unit(seller, profile), otp, None, restart, require_same_seller
        )

    async def renew_certificate(self, otp: str | None, *, restart: bool = False) -> Unit:
        """Store a successor unit with a new certificate and chain. Signed invoices keep their old unit."""
        old_unit = await self._load_current_unit()
        if old_unit is None or old_unit.credentials is None:
            raise CommandError(
                f"No unit named {self.name!r} has a certificate in {self.environment}."
                " See `fiscalflow unit list`."
            )

        def require_unchanged(current: Unit) -> None:
            if current.id != old_unit.id:
                raise CommandError(
                    f"Another command replaced the unit {self.name!r} during this renewal,"
                    " so the renewed certificate was not stored. See `fiscalflow unit list`."
                )
            if current.seller != old_unit.seller:
                raise CommandError(f"Another command updated the seller during this renewal. {_RESUME_HINT}")

        new_unit = self._build_unit(
            old_unit.seller, replace(old_unit.profile, serial=old_unit.profile.serial or old_unit.id)
        )
        try:
            return await self._certify_unit(new_unit, otp, old_unit.credentials, restart, require_unchanged)
        except OnboardingError as error:
            if old_unit.expires_at and old_unit.expires_at <= self.clock():
                hint = "The certificate has expired, so use `fiscalflow unit onboard`."
                raise OnboardingError(f"{error} {hint}") from None
            raise

    async def update_seller(self, seller: Seller) -> Unit:
        """Change the seller on invoices that are not signed yet. The certificate and the chain stay."""
        while unit := await self._load_current_unit():
            if unit.seller == seller:
                return unit
            if unit.credentials and (error := find_certified_change(unit.seller, seller)):
                raise CommandError(f"{error} Use `fiscalflow unit onboard`.")
            if unit.seller.vat_number != seller.vat_number:
                raise CommandError("Another vat_number is another seller. Use `fiscalflow unit add`.")
            # The loop reads again, as a concurrent renewal may have replaced `unit`.
            await self.accounts.update_seller(unit, seller)
        raise CommandError(
            f"There is no unit named {self.name!r} in {self.environment}. See `fiscalflow unit list`."
        )

    async def _certify_unit(
        self,
        unit: Unit,
        otp: str | None,
        current_credentials: Credentials | None,
        restart: bool,
        precondition: _Precondition,
    ) -> Unit:
        try:
            return await self.certifier.certify_unit(
                unit,
                otp,
                _AttemptRecord(self.accounts, unit),
                partial(self._store_unit, precondition=precondition),
                restart=restart,
                current_credentials=current_credentials,
            )
        except OnboardingInterruptedError as error:
            raise OnboardingError(f"{error}\n{_RESUME_HINT}") from None

    def _build_unit(self, seller: Seller, profile: UnitProfile) -> Unit:
        return Unit(
            uuid4().hex, self.tenant, self.environment, self.name, seller, self.clock(), None, profile
        )

    async def _store_unit(self, unit: Unit, precondition: _Precondition) -> Unit:
        async def check_predecessors(predecessors: list[Unit]) -> None:
            if current := self._select_current_unit(predecessors):
                precondition(current)

        return await self.accounts.append_unit(replace(unit, created_at=self.clock()), check_predecessors)

    async def _load_current_unit(self) -> Unit | None:
        return self._select_current_unit(
            await self.accounts.list_units(self.tenant, self.environment, bypass_cache=True)
        )

    def _select_current_unit(self, units: list[Unit]) -> Unit | None:
        if any(unit.device and unit.name == self.name for unit in units):
            raise CommandError(
                f"The unit {self.name!r} is an edge unit's. Run `fiscalflow edge onboard` there."
            )
        return {unit.name: unit for unit in units}.get(self.name)

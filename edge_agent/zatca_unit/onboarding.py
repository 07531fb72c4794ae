"""Makes an agent a ZATCA unit: obtains a certificate, registers it with the cloud and writes unit.json."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from uuid import uuid4

from msgspec import Struct
from msgspec.structs import replace

from domain.edge_protocol import BufferOwner
from domain.errors import CommandError
from domain.zatca.onboarding import (
    CertificateGrant,
    OnboardingAttempt,
    OnboardingError,
    OnboardingInterruptedError,
    OtpRequiredError,
    UnitCertifier,
)
from domain.zatca.parties import Seller
from domain.zatca.signing import get_signer
from domain.zatca.unit import Unit, find_certified_change
from domain.zatca.unit_protocol import DeviceIdentity, UnitRegistration
from edge_agent.cloud_client import CloudClient, CloudError
from edge_agent.settings import UNIT_FILE
from edge_agent.storage.buffer import Buffer
from edge_agent.zatca_unit.identity import EdgeUnitIdentity
from edge_agent.zatca_unit.state_file import encode_state, read_state_file

ATTEMPT_FILE = "onboarding.json"

type WriteFile = Callable[[Path, bytes], None]
"""Writes a file atomically and durably, readable only by its owner."""


class _StoredAttempt(Struct, frozen=True):
    identity: EdgeUnitIdentity
    grant: CertificateGrant


@dataclass(frozen=True)
class _AttemptFile:
    """The `AttemptStore` for the onboarding of `identity`."""

    path: Path
    write_file: WriteFile
    identity: EdgeUnitIdentity

    async def load_attempt(self) -> OnboardingAttempt | None:
        stored = read_state_file(self.path, _StoredAttempt)
        return OnboardingAttempt(stored.identity.build_unit(), stored.grant) if stored else None

    async def save_attempt(self, attempt: OnboardingAttempt) -> None:
        self.write_file(self.path, encode_state(_StoredAttempt(self.identity, attempt.grant)))


@dataclass(frozen=True)
class EdgeUnitOnboarding:
    directory: Path
    buffer: Buffer
    device: DeviceIdentity
    cloud: CloudClient
    certifier: UnitCertifier
    write_file: WriteFile

    async def onboard_unit(
        self, seller: Seller | None, otp: str | None, profile: Mapping[str, str | None]
    ) -> EdgeUnitIdentity:
        """Start an attempt with `otp`. `profile` overrides fields of the certificate's `UnitProfile`.

        Without `otp`, resume the stored attempt, or else register the unit with a cloud that has lost it
        and store `seller`, if it is given.
        """
        current_identity = read_state_file(self.directory / UNIT_FILE, EdgeUnitIdentity)
        self._check_directory(current_identity)
        if otp is not None:
            return await self._start_attempt(seller, otp, profile)
        if attempt := read_state_file(self.directory / ATTEMPT_FILE, _StoredAttempt):
            return await self._resume_attempt(attempt.identity, seller)
        if current_identity:
            return await self._update_identity(current_identity, seller)
        raise CommandError("Give --seller and --otp: there is no unfinished attempt to resume.")

    async def _update_identity(self, identity: EdgeUnitIdentity, seller: Seller | None) -> EdgeUnitIdentity:
        if seller is None:
            return await self._register_unit(identity)
        if error := find_certified_change(identity.build_unit().seller, seller):
            raise CommandError(f"{error} Give --otp.")
        updated = replace(identity, seller=seller.model_dump(mode="json"))
        registered = await self._register_unit(updated)
        self.write_file(self.directory / UNIT_FILE, encode_state(updated))
        return registered

    def _check_directory(self, current_identity: EdgeUnitIdentity | None) -> None:
        if self.buffer.has_russian_sales():
            raise CommandError(
                f"{self.directory} holds a Russian shop's sales. Give the edge unit another --data."
            )
        if current_identity and _build_owner(current_identity.device) != _build_owner(self.device):
            raise CommandError(
                f"This edge unit is {_describe_device(current_identity.device)}, "
                f"and the key is for {_describe_device(self.device)}. "
                "Give this edge unit's key, or another --data."
            )

    async def _start_attempt(
        self, seller: Seller | None, otp: str, profile: Mapping[str, str | None]
    ) -> EdgeUnitIdentity:
        if seller is None:
            raise CommandError("Give --seller, a file like examples/seller.json.")
        identity = EdgeUnitIdentity(
            id=uuid4().hex,
            device=self.device,
            installation=self.buffer.installation,
            seller=seller.model_dump(mode="json"),
            created_at=self.buffer.timing.now(),
        )
        unit = identity.build_unit()
        csr_profile = replace(unit.profile, **{name: value for name, value in profile.items() if value})
        return await self._certify_unit(identity, replace(unit, profile=csr_profile), otp)

    async def _resume_attempt(self, stored: EdgeUnitIdentity, seller: Seller | None) -> EdgeUnitIdentity:
        identity = replace(stored, seller=seller.model_dump(mode="json")) if seller else stored
        try:
            return await self._certify_unit(identity, identity.build_unit(), None)
        except OtpRequiredError:
            name, vat_number = stored.seller["name"], stored.seller["vat_number"]
            raise OnboardingInterruptedError(
                f"The unfinished attempt is for {name}, VAT number {vat_number}."
            ) from None

    async def _certify_unit(
        self, identity: EdgeUnitIdentity, unit: Unit, otp: str | None
    ) -> EdgeUnitIdentity:
        attempts = _AttemptFile(self.directory / ATTEMPT_FILE, self.write_file, identity)
        return await self.certifier.certify_unit(
            unit, otp, attempts, partial(self._store_unit, identity), restart=otp is not None
        )

    async def _store_unit(self, identity: EdgeUnitIdentity, certified: Unit) -> EdgeUnitIdentity:
        if certified.credentials and not get_signer(certified.credentials).key_matches:
            raise OnboardingError(
                "ZATCA's sandbox gave its sample certificate, with which no signature of this unit could be "
                "verified. Use a device key for the SIMULATION environment."
            )
        try:
            identity = await self._register_unit(replace(identity, credentials=certified.credentials))
            await self.buffer.bind_owner(_build_owner(identity.device))
        except (CloudError, CommandError) as error:
            raise OnboardingError(str(error)) from None
        self.write_file(self.directory / UNIT_FILE, encode_state(identity))
        (self.directory / ATTEMPT_FILE).unlink()
        return identity

    async def _register_unit(self, identity: EdgeUnitIdentity) -> EdgeUnitIdentity:
        """Send the token and secret, but not the private key. Return `identity` with the cloud's unit ID."""
        if (credentials := identity.credentials) is None:
            raise CommandError(f"{UNIT_FILE} holds no certificate. Give --seller and --otp.")
        registered = await self.cloud.register_unit(
            UnitRegistration(identity.seller, credentials.token, credentials.secret)
        )
        return replace(identity, id=registered.unit)


def _build_owner(device: DeviceIdentity) -> BufferOwner:
    return BufferOwner(device.tenant, device.environment, device.name)


def _describe_device(device: DeviceIdentity) -> str:
    return f"{device.name!r} of {device.tenant} in {device.environment}"

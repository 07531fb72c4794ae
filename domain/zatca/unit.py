"""A ZATCA signing unit, with its credentials and certificate profile."""

import hashlib
from base64 import b64decode
from datetime import datetime
from functools import lru_cache

from msgspec import Struct

from domain.environment import Environment
from domain.zatca.parties import Seller
from domain.zatca.request import InvoiceRequest
from domain.zatca.xades import SigningCertificate


class Credentials(Struct, frozen=True):
    """The token and secret that ZATCA issued to a unit, and the private key that they were issued for."""

    private_key: str
    token: str
    secret: str

    def __repr__(self) -> str:
        return "Credentials(…)"


class UnitProfile(Struct, frozen=True):
    """The attributes of a unit's certificate other than the seller. A renewal keeps them."""

    subtypes: tuple[str, ...] = ("standard", "simplified")
    member_tin: str | None = None
    business_category: str = "Supply activities"
    serial: str | None = None
    """Defaults to the unit's ID."""

    def allows_subtype(self, request: InvoiceRequest) -> bool:
        return request.effective_subtype in self.subtypes


EDGE_UNIT_PROFILE = UnitProfile(subtypes=("simplified",))


class Unit(Struct, frozen=True):
    """A signing unit. `id` is also its chain ID, so onboarding again creates a new unit of the same name."""

    id: str
    tenant: str
    environment: Environment
    name: str
    seller: Seller
    created_at: datetime
    credentials: Credentials | None = None
    profile: UnitProfile = UnitProfile()
    device: str | None = None
    """The edge device that owns the unit and its private key, which is empty in the cloud's record."""
    retired: bool = False
    """True after a restore: the chain may have entries newer than the backup, so a new one would fork it."""
    generation: int | None = None
    """The 1-based index among the units of this name. None unless `append_unit` stored the unit."""

    @property
    def record_name(self) -> str:
        """Concurrent successors of one unit get the same record name, so only one of them is stored."""
        if self.generation is None:
            return self.id
        return f"{hashlib.sha256(self.name.encode()).hexdigest()}-{self.generation}"

    @property
    def expires_at(self) -> datetime | None:
        """None for a Phase 1 unit, which has no certificate."""
        return _read_expiry(self.credentials.token) if self.credentials else None


def find_certified_change(current: Seller, updated: Seller) -> str | None:
    """Return an error message if `updated` changes a field that the unit's certificate fixes, else None."""
    for name in ("name", "vat_number"):
        if getattr(current, name) != getattr(updated, name):
            return f"Changing the seller's {name}, {getattr(current, name)}, needs a new OTP."
    return None


@lru_cache(maxsize=4096)
def _read_expiry(token: str) -> datetime:
    return SigningCertificate(b64decode(token).decode()).x509.not_valid_after_utc

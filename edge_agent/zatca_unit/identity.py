"""An edge unit's identity. It includes the private key, so it has its own file outside the buffer."""

from datetime import datetime
from typing import Any
from uuid import UUID

from msgspec import Struct, field

from domain.zatca.parties import Seller
from domain.zatca.unit import EDGE_UNIT_PROFILE, Credentials, Unit
from domain.zatca.unit_protocol import DeviceIdentity


class EdgeUnitIdentity(Struct, frozen=True):
    id: str
    device: DeviceIdentity = field(name="posting")
    installation: UUID
    """The ID of the buffer in which the unit's chain began. Any other buffer must download the chain."""
    seller: dict[str, Any]
    created_at: datetime
    credentials: Credentials | None = None

    def build_unit(self) -> Unit:
        tenant, environment, name = self.device.tenant, self.device.environment, self.device.name
        seller = Seller.model_validate(self.seller)
        return Unit(
            self.id, tenant, environment, name, seller, self.created_at, self.credentials, EDGE_UNIT_PROFILE
        )

"""Opens an onboarded edge unit when its agent starts."""

from pathlib import Path

from domain.errors import CommandError
from edge_agent.settings import UNIT_FILE
from edge_agent.storage.buffer import Buffer
from edge_agent.zatca_unit.health import EdgeUnitHealth
from edge_agent.zatca_unit.identity import EdgeUnitIdentity
from edge_agent.zatca_unit.signing import InvoiceSigningService
from edge_agent.zatca_unit.state_file import read_state_file


async def open_edge_unit(buffer: Buffer, directory: Path) -> tuple[InvoiceSigningService, EdgeUnitHealth]:
    if (identity := read_state_file(directory / UNIT_FILE, EdgeUnitIdentity)) is None:
        raise CommandError(f"{directory} holds no unit. Run `fiscalflow edge onboard`.")
    edge_unit = InvoiceSigningService(buffer, identity)
    if identity.installation != buffer.installation:
        await edge_unit.chain.adopt_chain(identity.id)
    return edge_unit, EdgeUnitHealth(edge_unit, buffer)

"""Fixtures that provide onboarded edge units."""

import pytest

from tests.edge_agent.shop.conftest import isolate_settings  # noqa: F401
from tests.edge_agent.zatca_unit.harness import EdgeUnitHarness


@pytest.fixture
async def open_edge_unit(harness, tmp_path):
    """Yield a factory that onboards an edge unit or, with `copy_of`, starts a copy of its data directory."""
    edge_units = []

    async def open_edge_unit(name="till-1", copy_of=None, **policy):
        directory = tmp_path / f"till-{len(edge_units)}"
        if copy_of:
            edge_units.append(unit_harness := copy_of.copy_to(directory))
        else:
            edge_units.append(
                unit_harness := EdgeUnitHarness(harness, directory, await harness.add_device(name), **policy)
            )
            await unit_harness.onboard()
        await unit_harness.start()
        return unit_harness

    yield open_edge_unit
    for unit_harness in edge_units:
        await unit_harness.stop()


@pytest.fixture
async def edge_unit(open_edge_unit):
    return await open_edge_unit()

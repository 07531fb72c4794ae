"""Fixtures for the simulated authorities and an onboarded unit."""

import pytest

from simulators.authorities import Authorities
from tests.simulators.saudi_unit import NOW, UnitClient


@pytest.fixture
def authorities():
    instance = Authorities(clock=lambda: NOW)
    yield instance
    instance.close()


@pytest.fixture
def unit(authorities):
    return UnitClient(authorities).submit_csr().obtain_production_credentials()

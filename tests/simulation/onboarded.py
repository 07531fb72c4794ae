"""A deterministic snapshot of two tenants with keys and certificates, built once and copied by each seed."""

import asyncio
from base64 import b64encode, urlsafe_b64encode
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from msgspec.structs import replace

from adapters.authority_urls import AuthorityUrls
from adapters.zatca.client import ZatcaClient
from adapters.zatca.onboarding import onboard_unit
from domain.zatca.unit import Unit
from domain.zatca.unit_protocol import DeviceIdentity
from edge_agent.zatca_unit.identity import EdgeUnitIdentity
from fiscalflow.sandbox.tenants import ATOL_ACCOUNT, OTP, SELLERS
from services.accounts import AccountRepository, Tenant
from simulators.authorities import Authorities
from simulators.store import FILE_NAME
from tests.simulation.loop import EPOCH, VirtualLoop
from tests.simulation.network import AUTHORITIES_URL, call_authorities

TENANTS = tuple(SELLERS)
DEVICES = ("shop-1", "shop-2")
EDGE_UNIT_DEVICE = "till-1"
MASTER_KEY = urlsafe_b64encode(bytes(32))

_ONBOARDED_AT = EPOCH - timedelta(days=30)


def create_temporary_directory():
    """Create the directory in /dev/shm if that exists, as fsync on a disk would dominate the run time."""
    return TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None)


class _InMemoryRecords(dict):
    async def put_record(self, kind, key, value):
        self[kind, key] = value


class _DirectTransport:
    def __init__(self, authorities):
        self._authorities = authorities

    async def send_request(self, method, url, headers, body, timeout_seconds):
        return call_authorities(self._authorities, method, url, headers, body)


@dataclass
class OnboardingSnapshot:
    records: dict
    keys: dict
    """API keys by (tenant, device). The device is None for the tenant's own key."""
    tenant_by_authorization: dict
    """The tenant for each Authorization header that is sent to ZATCA."""
    edge_identity: EdgeUnitIdentity
    authorities_file: bytes

    def open_authorities(self, directory, clock):
        (directory / FILE_NAME).write_bytes(self.authorities_file)
        return Authorities(directory, clock)


@cache
def get_onboarding_snapshot():
    with create_temporary_directory() as directory, asyncio.Runner(loop_factory=VirtualLoop) as runner:
        with closing(Authorities(Path(directory), lambda: _ONBOARDED_AT, seed=1)) as authorities:
            snapshot_fields = runner.run(_onboard_tenants(authorities))
        return OnboardingSnapshot(*snapshot_fields, (Path(directory) / FILE_NAME).read_bytes())


async def _onboard_tenants(authorities):
    records, keys, logins = _InMemoryRecords(), {}, {}
    accounts = AccountRepository(records, MASTER_KEY, lambda: _ONBOARDED_AT)
    client = ZatcaClient(_DirectTransport(authorities), AuthorityUrls(AUTHORITIES_URL), 60)

    async def obtain_credentials(unit):
        with patch(
            "adapters.zatca.onboarding.generate_private_key", return_value=_derive_private_key(len(logins))
        ):
            credentials = await onboard_unit(client, unit, OTP, _ONBOARDED_AT)
        login = b64encode(f"{credentials.token}:{credentials.secret}".encode()).decode()
        logins[f"Basic {login}"] = unit.tenant
        return credentials

    for tenant, seller in SELLERS.items():
        await accounts.add_tenant(Tenant(tenant, seller.name))
        await accounts.save_account(
            tenant, "SANDBOX", replace(ATOL_ACCOUNT, group=tenant, reports_per_second=1)
        )
        unit = Unit(get_unit_id(tenant), tenant, "SANDBOX", "main", seller, _ONBOARDED_AT)
        await accounts.save_unit(replace(unit, credentials=await obtain_credentials(unit)))
        for device in (None, EDGE_UNIT_DEVICE, *DEVICES):
            with patch("secrets.token_urlsafe", return_value=f"{tenant}-{device}"):
                keys[tenant, device] = await accounts.keys.issue_key(tenant, "SANDBOX", device=device)

    edge_identity = EdgeUnitIdentity(
        "f" * 32,
        DeviceIdentity(tenant, "SANDBOX", EDGE_UNIT_DEVICE),
        None,
        seller.model_dump(mode="json"),
        _ONBOARDED_AT,
    )
    edge_identity = replace(edge_identity, credentials=await obtain_credentials(edge_identity.build_unit()))
    public_credentials = replace(edge_identity.credentials, private_key="")
    await accounts.save_unit(
        replace(edge_identity.build_unit(), credentials=public_credentials, device=EDGE_UNIT_DEVICE)
    )
    return records, keys, logins, edge_identity


def get_unit_id(tenant):
    return f"{TENANTS.index(tenant):032x}"


def _derive_private_key(index):
    key = ec.derive_private_key(2**200 + index, ec.SECP256K1())
    pem_options = (
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.NoEncryption(),
    )
    return key.private_bytes(*pem_options).decode()

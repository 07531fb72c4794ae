"""Creates two sandbox tenants, and onboards their units through the simulator's ZATCA API."""

import json
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any
from uuid import uuid4

from msgspec.structs import replace

from adapters.transport import Transport, TransportError
from adapters.zatca.client import ZatcaClient
from adapters.zatca.onboarding import onboard_unit
from domain.russia import ShopSettings, TaxSystem
from domain.zatca.parties import Seller
from domain.zatca.unit import Unit
from fiscalflow.runtime.data_directory import write_private_file
from fiscalflow.runtime.settings import Settings
from fiscalflow.runtime.wiring import create_zatca_client
from handlers.ports import KeyValueStore
from services.accounts import AccountRepository, AtolAccount, Tenant
from services.container import Services

OTP = "123345"


def _build_seller(name: str, vat_number: str, crn: str) -> Seller:
    address = {
        "street": "طريق الملك عبد العزيز",
        "building_number": "7421",
        "district": "الملز",
        "city": "الرياض",
        "postal_code": "12641",
        "country": "SA",
    }
    identifier = {"scheme": "CRN", "value": crn}
    return Seller.model_validate(
        {"name": name, "vat_number": vat_number, "identifier": identifier, "address": address}
    )


SELLERS = {
    "sandbox-1": _build_seller("شركة المثال للتجارة", "399999999900003", "1010528374"),
    "sandbox-2": _build_seller("Second Example Trading", "399999999700003", "1010639485"),
}


ATOL_ACCOUNT = AtolAccount(
    login="sandbox",
    password="sandbox-password",
    group="sandbox",
    inn="1234567894",
    email="shop@example.com",
    payment_address="https://shop.example.com",
    defaults=ShopSettings(tax_system=TaxSystem.GENERAL),
    first_poll_seconds=0,
    reports_per_second=None,
)


async def is_sandbox(records: KeyValueStore) -> bool:
    return await records.get_record("store", "sandbox") is not None


async def add_sandbox_unit(
    accounts: AccountRepository, client: ZatcaClient, tenant: str, now: datetime
) -> None:
    unit = Unit(uuid4().hex, tenant, "SANDBOX", "main", SELLERS[tenant], now)
    await accounts.save_unit(replace(unit, credentials=await onboard_unit(client, unit, OTP, now)))


async def prepare_sandbox(services: Services, settings: Settings, transport: Transport, file: Path) -> None:
    """Create the sandbox tenants. This is idempotent and safe to interrupt, and issued keys stay valid."""
    accounts, context = services.accounts, services.documents.context
    records, client = context.store.records, create_zatca_client(settings, transport)
    stored_simulator_id = await records.get_record("store", "sandbox")
    if stored_simulator_id is None:
        await records.put_record("store", "sandbox", b"")
    simulator_id = await _fetch_simulator_id(transport, settings.simulator) or stored_simulator_id or b""

    for tenant, seller in SELLERS.items():
        await accounts.add_tenant(Tenant(tenant, seller.name))
        await _add_atol_account_if_absent(accounts, tenant)
        # Another simulator has another CA, and would refuse the old certificates.
        if simulator_id != stored_simulator_id or not await accounts.list_units(tenant, "SANDBOX"):
            await add_sandbox_unit(accounts, client, tenant, context.clock())
    await records.put_record("store", "sandbox", simulator_id)

    tenants: list[dict[str, Any]] = json.loads(file.read_bytes())["tenants"] if file.exists() else []
    if not tenants or not await accounts.keys.authenticate(tenants[0]["api_key"]):
        tenants = [
            {
                "id": id,
                "api_key": await accounts.keys.issue_key(id, "SANDBOX"),
                "edge_key": await accounts.keys.issue_key(id, "SANDBOX", device="shop-1"),
            }
            for id in SELLERS
        ]
    write_private_file(
        file, json.dumps({"tenants": tenants, "simulator": settings.simulator}, indent=2).encode()
    )


async def _add_atol_account_if_absent(accounts: AccountRepository, tenant: str) -> None:
    default = replace(ATOL_ACCOUNT, group=tenant)
    await accounts.update_account(AtolAccount, tenant, "SANDBOX", lambda stored: stored or default)


async def _fetch_simulator_id(transport: Transport, simulator: str | None) -> bytes | None:
    """Return the simulator's ID, or None if it is down, which must not prevent a restart."""
    with suppress(TransportError, ValueError, LookupError, TypeError):
        response = await transport.send_request("GET", f"{str(simulator).rstrip('/')}/health", {}, None, 5)
        return str(json.loads(response.body)["id"]).encode()
    return None

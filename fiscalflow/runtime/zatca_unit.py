"""Connects an edge unit's onboarding to the cloud, ZATCA and its data directory."""

from contextlib import aclosing

from adapters.authority_urls import AuthorityUrls
from adapters.transport import HttpTransport
from adapters.zatca.certifier import ZatcaCertifier
from adapters.zatca.client import ZatcaClient
from domain.errors import CommandError
from domain.zatca.onboarding import OnboardingInterruptedError
from domain.zatca.parties import Seller
from domain.zatca.unit_protocol import DeviceIdentity
from edge_agent.cloud_client import CloudClient, CloudError
from edge_agent.settings import EdgeSettings
from edge_agent.zatca_unit.identity import EdgeUnitIdentity
from edge_agent.zatca_unit.onboarding import EdgeUnitOnboarding
from fiscalflow.escaping import escape_control_characters
from fiscalflow.runtime.data_directory import write_private_file
from fiscalflow.runtime.edge_buffer import open_locked_buffer

_ZATCA_TIMEOUT_SECONDS = 60
_RESUME_HINT = "Run the command again without --otp to resume, or with a new OTP to restart."


async def onboard_edge_unit(
    settings: EdgeSettings, seller: Seller | None, otp: str | None, *, sandbox: bool, **profile: str | None
) -> EdgeUnitIdentity:
    if not (settings.cloud and settings.key):
        raise CommandError(
            "Give both --cloud and --key: the cloud reports the invoices that this edge unit signs."
        )
    key = settings.key.get_secret_value()
    try:
        async with aclosing(HttpTransport()) as transport:
            cloud = CloudClient(transport, settings.cloud, key, settings.cloud_timeout_seconds)
            device = await cloud.get_device_identity()
            client = ZatcaClient(transport, _resolve_authority_urls(device, sandbox), _ZATCA_TIMEOUT_SECONDS)
            async with open_locked_buffer(settings, sandbox=sandbox) as buffer:
                certifier = ZatcaCertifier(client, buffer.timing.now)
                onboarding = EdgeUnitOnboarding(
                    settings.data, buffer, device, cloud, certifier, write_private_file
                )
                return await onboarding.onboard_unit(seller, otp, profile)
    except OnboardingInterruptedError as error:
        raise CommandError(f"{escape_control_characters(error)}\n{_RESUME_HINT}") from None
    except CloudError as error:
        raise CommandError(escape_control_characters(error)) from None


def _resolve_authority_urls(device: DeviceIdentity, sandbox: bool) -> AuthorityUrls:
    """Return the cloud's ZATCA URLs. `sandbox` must match, so a simulator is never used implicitly."""
    if device.simulator and not sandbox:
        raise CommandError("This cloud's ZATCA is simulated. Add --sandbox.")
    if sandbox and not device.simulator:
        raise CommandError("This cloud reports to the real ZATCA. Drop --sandbox.")
    return AuthorityUrls(device.simulator)

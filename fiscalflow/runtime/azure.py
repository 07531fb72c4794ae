"""Runs the workflow on Azure: settings, credentials and the per-process SDK clients."""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import replace
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp
from azure.core.credentials import AzureKeyCredential, AzureNamedKeyCredential
from azure.core.credentials_async import AsyncTokenCredential
from azure.core.pipeline.transport import AioHttpTransport
from azure.cosmos.aio import CosmosClient
from azure.data.tables.aio import TableServiceClient
from azure.eventgrid.aio import EventGridPublisherClient
from azure.identity.aio import AzureCliCredential, ManagedIdentityCredential
from azure.storage.blob.aio import BlobServiceClient
from pydantic import Field, SecretStr, field_validator, model_validator

from adapters.azure.calls import SOCKET_TIMEOUT_SECONDS, call_azure
from adapters.azure.chain_checkpoint import CheckpointedChainStore
from adapters.azure.store import create_azure_store
from adapters.azure.topic import EventGridPublisher
from adapters.transport import HttpTransport
from domain.errors import CommandError
from fiscalflow.runtime.settings import Settings
from fiscalflow.runtime.wiring import KINDS, build_services
from fiscalflow.telemetry.request_charge import record_request_charge
from handlers.ports import Store
from services.accounts.encryption import parse_master_keys
from services.container import Services

log = logging.getLogger(__name__)

MAX_CONNECTIONS_PER_HOST = 100
DRAIN_TIMEOUT_SECONDS = 5

_LOOPBACK_HOSTS = ("127.0.0.1", "::1", "localhost")
_EMULATOR_KEYS = {
    "tables_url": ("storage_account", "storage_key"),
    "blobs_url": ("storage_account", "storage_key"),
    "cosmos_url": ("cosmos_key",),
    "topic_url": ("topic_key",),
}


class AzureSettings(Settings):
    """The further settings of the function app, and of commands that work on its store.

    Each has a variable, such as `FISCALFLOW_TABLES_URL`. The host's settings apply too.

    The deployment sets the endpoints and the master key. `FISCALFLOW_DISCOVERY_SCHEDULE`, from the parameter
    `discoverySchedule`, replaces `discovery_period_seconds`. The app signs in as the managed identity that
    `AZURE_CLIENT_ID` names, and a command uses your `az login`.
    """

    tables_url: str
    """The Table Storage endpoint of the data account."""
    blobs_url: str
    """The Blob Storage endpoint of the data account."""
    cosmos_url: str
    """The Cosmos DB account's endpoint."""
    cosmos_database: str = "fiscalflow"
    """The Cosmos DB database's name."""
    topic_url: str | None = None
    """The Event Grid topic's endpoint. The workflow requires it, but a command that only reads does not."""
    master_key: SecretStr | None = None
    """Fernet keys, newest first. The app gets a Key Vault reference, and a command the keys themselves. It is
    required wherever `topic_url` is.
    """
    event_acknowledgement_seconds: float = Field(20, gt=0, le=25)
    """How long a function waits for its step. Event Grid's timeout of 30 s also covers a cold start."""

    storage_account: str | None = None
    """The storage emulator's account name. Refused unless the endpoints are on loopback."""
    storage_key: SecretStr | None = None
    """The storage emulator's key."""
    cosmos_key: SecretStr | None = None
    """The Cosmos DB emulator's key."""
    topic_key: SecretStr | None = None
    """The Event Grid emulator's key."""

    @field_validator("master_key")
    @classmethod
    def _validate_master_key(cls, key: SecretStr | None) -> SecretStr | None:
        if key is None:
            return None
        # Azure passes the unresolved reference when it cannot fetch the secret.
        if key.get_secret_value().startswith("@Microsoft.KeyVault"):
            raise ValueError(
                "the Key Vault reference was not resolved. An app needs the role Key Vault Secrets User;"
                " an operator sets the key itself, which `az keyvault secret show` gives"
            )
        parse_master_keys(key.get_secret_value().encode())
        return key

    @model_validator(mode="after")
    def _validate_endpoints(self) -> Self:
        for name, keys in _EMULATOR_KEYS.items():
            if (url := getattr(self, name)) is None:
                continue
            parts, configured_keys = urlsplit(url), [key for key in keys if getattr(self, key)]
            if parts.query or parts.username:
                raise ValueError(f"{name} must be a plain address, with no signature or password in it")
            if parts.hostname in _LOOPBACK_HOSTS:
                if len(configured_keys) < len(keys):
                    raise ValueError(f"{name} names an emulator, which needs {' and '.join(keys)}")
            elif configured_keys:
                raise ValueError(
                    f"{configured_keys[-1]} is only for emulators, and {name} is not on loopback"
                )
            elif parts.scheme != "https" or not parts.hostname:
                raise ValueError(f"{name} must begin with https://")
        return self


def create_credential() -> AsyncTokenCredential:
    """Return the managed identity if Azure Functions set its two variables, or else the Azure CLI login."""
    if os.environ.get("IDENTITY_ENDPOINT") and os.environ.get("IDENTITY_HEADER"):
        return ManagedIdentityCredential(client_id=os.environ.get("AZURE_CLIENT_ID"))
    return AzureCliCredential()


@asynccontextmanager
async def open_azure_store(settings: AzureSettings) -> AsyncIterator[Store]:
    async with AsyncExitStack() as stack:
        yield await _AzureClients(settings, stack).open_store()


@asynccontextmanager
async def open_azure_services(settings: AzureSettings) -> AsyncIterator[Services]:
    if settings.topic_url is None or settings.master_key is None:
        raise CommandError("The workflow on Azure needs FISCALFLOW_TOPIC_URL and FISCALFLOW_MASTER_KEY.")
    if settings.simulator:
        log.warning("The authorities are simulated at %s. Nothing is really fiscalised.", settings.simulator)
    async with AsyncExitStack() as stack:
        clients = _AzureClients(settings, stack)
        store, topic = await clients.open_store(), await clients.open_topic(settings.topic_url)
        chains = CheckpointedChainStore(store.chains, store.records)
        store = replace(store, chains=await stack.enter_async_context(aclosing(chains)))
        transport = await stack.enter_async_context(aclosing(HttpTransport()))
        key = settings.master_key.get_secret_value().encode()
        services = build_services(settings, store, topic, transport, key, is_single_worker=False)
        stack.push_async_callback(services.documents.background_tasks.drain, DRAIN_TIMEOUT_SECONDS)
        await services.accounts.check_master_key()
        yield services


class _AzureClients:
    """SDK clients that share one connection pool and one credential, and close with `stack`."""

    def __init__(self, settings: AzureSettings, stack: AsyncExitStack) -> None:
        # At INFO the SDKs log every request, and Application Insights charges by the byte.
        logging.getLogger("azure").setLevel(logging.WARNING)
        self._settings = settings
        self._stack = stack
        self._credential = create_credential()
        stack.push_async_callback(self._credential.close)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, limit_per_host=MAX_CONNECTIONS_PER_HOST),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            trust_env=settings.storage_key is None,
        )
        stack.push_async_callback(self._session.close)

    async def open_store(self) -> Store:
        settings, enter = self._settings, self._stack.enter_async_context
        credential: AzureNamedKeyCredential | AsyncTokenCredential = self._credential
        if settings.storage_account and settings.storage_key:
            credential = AzureNamedKeyCredential(
                settings.storage_account, settings.storage_key.get_secret_value()
            )
        tables = await enter(
            TableServiceClient(settings.tables_url, credential=credential, **self._build_client_options())
        )
        blobs = await enter(BlobServiceClient(settings.blobs_url, credential, **self._build_client_options()))
        cosmos = CosmosClient(
            settings.cosmos_url,
            settings.cosmos_key.get_secret_value() if settings.cosmos_key else self._credential,
            # With one write region there is no other to discover.
            enable_endpoint_discovery=False,
            # This SDK treats 0 as "use the default".
            retry_throttle_total=1,
            retry_backoff_max=1,
            raw_response_hook=record_request_charge,
            **self._build_client_options(),
        )
        self._stack.push_async_callback(cosmos.close)
        await call_azure("Cosmos DB", cosmos.__aenter__)
        return create_azure_store(tables, blobs, cosmos.get_database_client(settings.cosmos_database), KINDS)

    async def open_topic(self, url: str) -> EventGridPublisher:
        key = self._settings.topic_key
        credential = AzureKeyCredential(key.get_secret_value()) if key else self._credential
        client = EventGridPublisherClient(url, credential, **self._build_client_options())
        return EventGridPublisher(await self._stack.enter_async_context(client))

    def _build_client_options(self) -> dict[str, Any]:
        timeouts: dict[str, Any] = {
            "connection_timeout": SOCKET_TIMEOUT_SECONDS,
            "read_timeout": SOCKET_TIMEOUT_SECONDS,
        }
        transport = AioHttpTransport(session=self._session, session_owner=False, **timeouts)
        return {"transport": transport, "retry_total": 0, **timeouts}

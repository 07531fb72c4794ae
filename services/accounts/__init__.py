"""Stores tenants, API keys, signing units and the accounts for other authorities and for webhooks."""

from services.accounts.account_types import AtolAccount, OfdAccount, WebhookConfig, WebhookEndpoint
from services.accounts.encryption import WrongMasterKeyError
from services.accounts.keys import SESSION_TTL, ApiKey
from services.accounts.repository import LOCAL_CACHE_TTL, AccountRepository, Tenant, list_tenants

__all__ = [
    "LOCAL_CACHE_TTL",
    "SESSION_TTL",
    "AccountRepository",
    "ApiKey",
    "AtolAccount",
    "OfdAccount",
    "Tenant",
    "WebhookConfig",
    "WebhookEndpoint",
    "WrongMasterKeyError",
    "list_tenants",
]

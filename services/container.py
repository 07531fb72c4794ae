"""The container of the services that entry points use."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime

from domain.environment import Environment
from domain.rate_limiter import RateLimiter
from services.accounts import AccountRepository
from services.documents import DocumentService
from services.spreadsheets import SpreadsheetReader


@dataclass(frozen=True, slots=True)
class Services:
    documents: DocumentService
    accounts: AccountRepository
    simulator: str | None = None
    rate_limiter: RateLimiter = field(default_factory=RateLimiter)
    spreadsheets: SpreadsheetReader | None = None
    authority_clocks: Mapping[str, Callable[[Environment], Awaitable[datetime | None]]] = field(
        default_factory=dict
    )
    """By authority, a function that returns the time on its clock, or None if that is unavailable."""

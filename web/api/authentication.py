"""Authenticates API keys, and restricts each key to the documents of its tenant and environment.

Send the API key in the header `X-API-Key`. A key belongs to one tenant and one environment, and any other
document is a 404 to it. The routes under `/api/v1/edge` are for edge agents, and take only a device's key.
`GET /health` and `GET /openapi.json` need no key.
"""

import re
from dataclasses import dataclass
from time import monotonic
from typing import Annotated

from fastapi import Depends, HTTPException, Request

from domain.errors import QuotaExceededError
from handlers.unit_of_work import UnitOfWork
from services import scan_pacing
from services.accounts import AccountRepository, ApiKey
from services.container import Services
from services.documents import DocumentService
from web.common.reservations import TENANT_KEY, try_reserve

_DOCUMENT_ID_PATTERN = re.compile(r"[0-9a-f-]{36}")


@dataclass(frozen=True, slots=True)
class ApiPrincipal:
    key: ApiKey
    documents: DocumentService
    accounts: AccountRepository

    @property
    def name(self) -> str:
        return f"key {self.key.id}"

    async def load_document(self, kind: str, id: str, display_id: str | None = None) -> UnitOfWork:
        """Load the document `id`, or raise 404, also if it has another tenant, environment or kind."""
        uow = (
            await self.documents.read_document(self.key.tenant, id)
            if _DOCUMENT_ID_PATTERN.fullmatch(id)
            else None
        )
        if not uow or (uow.document.origin.kind, uow.document.origin.environment) != (
            kind,
            self.key.environment,
        ):
            raise HTTPException(404, f"{kind.capitalize()} {display_id or id} not found or access denied")
        return uow


async def authenticate_client(request: Request) -> ApiPrincipal:
    return await _authenticate_key(request, is_device_route=False)


async def authenticate_device(request: Request) -> ApiPrincipal:
    return await _authenticate_key(request, is_device_route=True)


# FastAPI runs dependencies before it validates parameters, so 401 and 403 come before 422.
ClientPrincipal = Annotated[ApiPrincipal, Depends(authenticate_client)]
DevicePrincipal = Annotated[ApiPrincipal, Depends(authenticate_device)]


async def _authenticate_key(request: Request, *, is_device_route: bool) -> ApiPrincipal:
    scan_pacing.count_request()
    state = request.app.state
    services: Services = await state.services()
    secret = request.headers.get("x-api-key")
    key = await services.accounts.keys.authenticate(secret) if secret else None
    if key is None:
        raise HTTPException(
            401, "Send a valid API key in the X-API-Key header.", {"WWW-Authenticate": "APIKey"}
        )
    if is_device_route != (key.device is not None):
        required_key = "a device's key" if is_device_route else "an API key, not a device's"
        raise HTTPException(403, f"This route needs {required_key}.")
    if key.read_only and request.method != "GET":
        raise HTTPException(403, "This key is read-only.")
    services.rate_limiter.count_request(
        key.id, services.documents.context.policy.requests_per_minute, monotonic()
    )
    request.scope[TENANT_KEY] = key.tenant
    if not try_reserve(request.scope, state.request_quota):
        capacity = state.request_quota.capacity
        raise QuotaExceededError(
            f"The tenant is at its share of the limit of {capacity:,} concurrent requests."
        )
    return ApiPrincipal(key, services.documents, services.accounts)

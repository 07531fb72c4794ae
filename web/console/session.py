"""Console sign-in and sessions. The cookie holds the session's state, so any instance can serve it."""

import re
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Annotated
from urllib.parse import quote, unquote

from fastapi import Depends, HTTPException, Request, Response
from pydantic import BaseModel

from domain.parsing import validate_request
from handlers.ports import Store
from services import console_sessions, scan_pacing
from services.accounts import SESSION_TTL, ApiKey
from services.container import Services
from services.queries.sale_pages import TimeZoneCache
from web.api.authentication import ApiPrincipal
from web.console.filters import build_url
from web.console.rendering import build_redirect, create_router, parse_query, read_form_fields, render_page

SESSION_COOKIE, OPERATOR_NAME_COOKIE = "fiscalflow_session", "fiscalflow_name"

_CONSOLE_PATH_PATTERN = re.compile(r"/console([/?][!-~]*)?")
_RESUME_PREFIX = "resume."
"""Marks the fields of a form that was submitted after its session ended, while they pass through sign-in."""

router = create_router()


@dataclass(frozen=True, slots=True)
class ConsoleSession(ApiPrincipal):
    tenant_name: str
    operator_name: str
    """The name submitted with the last action, which prefills the next form."""
    now: datetime
    zone: timezone

    @property
    def store(self) -> Store:
        return self.documents.context.store


class SignInForm(BaseModel):
    key: str = ""
    next: str = ""


async def require_session(request: Request) -> ConsoleSession:
    services: Services = await request.app.state.services()
    context, token = services.documents.context, request.cookies.get(SESSION_COOKIE, "")
    scan_pacing.count_request()
    key = await console_sessions.find_session_key(context.store.records, services.accounts.keys, token)
    if key is None:
        if request.method != "GET":
            # A redirect would discard the submitted text, which the error page keeps.
            raise HTTPException(403, "Your session has ended, so nothing was done. Sign in to continue.")
        requested_url = f"{request.url.path}?{request.url.query}".rstrip("?")
        raise HTTPException(303, "Sign in first.", {"Location": build_url("/sign-in", next=requested_url)})
    if not hasattr(request.app.state, "time_zones"):
        request.app.state.time_zones = TimeZoneCache()
    now = context.clock()
    request.state.session = session = ConsoleSession(
        key,
        services.documents,
        services.accounts,
        await services.accounts.get_tenant_name(key.tenant),
        unquote(request.cookies.get(OPERATOR_NAME_COOKIE, "")),
        now,
        await request.app.state.time_zones.get_zone(context.store, key.tenant, key.environment, now),
    )
    return session


ReadSession = Annotated[ConsoleSession, Depends(require_session)]


async def require_write_access(session: ReadSession) -> ConsoleSession:
    if session.key.read_only:
        raise HTTPException(403, "This key is read-only, so nothing was done.")
    return session


WriteSession = Annotated[ConsoleSession, Depends(require_write_access)]


@router.get("/sign-in")
async def show_sign_in_form(request: Request) -> Response:
    return render_page(request, "sign_in", next=parse_query(request, SignInForm).next, error_message=None)


@router.post("/sign-in")
async def sign_in(request: Request) -> Response:
    services: Services = await request.app.state.services()
    fields = await read_form_fields(request)
    form = validate_request(SignInForm, fields)
    next_url = form.next if _CONSOLE_PATH_PATTERN.fullmatch(form.next) else "/console"
    request.state.submitted = {
        name.removeprefix(_RESUME_PREFIX): value
        for name, value in fields.items()
        if name.startswith(_RESUME_PREFIX)
    }
    key = await services.accounts.keys.authenticate(form.key.strip())
    if key is None or key.device is not None:
        return render_page(
            request, "sign_in", 403, next=form.next, error_message=_describe_sign_in_error(key)
        )
    response = (
        render_page(request, "resume", next=next_url) if request.state.submitted else build_redirect(next_url)
    )
    _set_cookie(request, response, SESSION_COOKIE, services.accounts.keys.open_session(key))
    return response


@router.post("/sign-out")
async def sign_out(request: Request) -> Response:
    services: Services = await request.app.state.services()
    context, token = services.documents.context, request.cookies.get(SESSION_COOKIE, "")
    await console_sessions.end_session(context.store.records, services.accounts.keys, token, context.clock())
    response = build_redirect("/console/sign-in")
    response.delete_cookie(SESSION_COOKIE, "/console")
    return response


def require_same_key(session: ConsoleSession, key_id: str) -> None:
    """Refuse a form of another key. All tabs share the cookie, which may belong to a later sign-in."""
    if key_id != session.key.id:
        raise HTTPException(
            409,
            "This form was opened with a different API key from the one that is now signed in,"
            " so nothing was done. Sign in with the intended key, and open the form again.",
        )


def store_operator_name(request: Request, response: Response, operator_name: str) -> Response:
    _set_cookie(request, response, OPERATOR_NAME_COOKIE, quote(operator_name[:100]))
    return response


def _describe_sign_in_error(key: ApiKey | None) -> str:
    if key:
        return "This is a device's key, which only uploads receipts. Sign in with an API key."
    return "This key is unknown, or has been revoked."


def _set_cookie(request: Request, response: Response, name: str, value: str) -> None:
    # Behind a TLS-terminating proxy, only the Origin header shows that the browser used https.
    is_secure = request.headers.get("origin", request.url.scheme).startswith("https")
    max_age_seconds = int(SESSION_TTL.total_seconds())
    response.set_cookie(
        name, value, max_age_seconds, path="/console", secure=is_secure, httponly=True, samesite="lax"
    )

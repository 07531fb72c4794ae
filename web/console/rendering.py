"""Template rendering, security headers, origin checks and error pages for all console routes."""

import hashlib
import logging
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, override
from urllib.parse import parse_qsl

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.routing import APIRoute
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup
from pydantic import BaseModel

from domain.errors import QuotaExceededError, ServiceUnavailableError
from domain.parsing import MalformedRequestError, validate_request
from web.common.bodies import build_json_response, read_body_text
from web.console import filters

log = logging.getLogger(__name__)


CONSOLE_DIRECTORY = Path(__file__).parent
MAX_FORM_BYTES = 2 * 1024 * 1024

_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; img-src 'self'; script-src 'self'; connect-src 'self';"
        " form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    # With no-referrer, a browser would send `Origin: null` with the console's own forms.
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}

_templates = Environment(
    loader=FileSystemLoader(CONSOLE_DIRECTORY / "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= filters.FILTERS
_templates.globals |= {
    "build_url": filters.build_url,
    # With its digest in the URL, a static file can be cached forever.
    "static_urls": {
        path.name: f"/console/static/{path.name}?{hashlib.sha256(path.read_bytes()).hexdigest()[:10]}"
        for path in (CONSOLE_DIRECTORY / "static").iterdir()
    },
}


def render_page(request: Request, template: str, status: int = 200, **variables: Any) -> Response:
    session = getattr(request.state, "session", None)
    page = _templates.get_template(f"{template}.html").render(
        session=session,
        kinds=session and session.store.kinds,
        now=session and session.now,
        path=request.url.path,
        status=status,
        query_parameters=dict(request.query_params),
        submitted=getattr(request.state, "submitted", {}),
        **variables,
    )
    return Response(page.encode(errors="replace"), status, media_type="text/html")


def render_fragment(template: str, variables: dict[str, Any]) -> Markup:
    return Markup(_templates.get_template(f"{template}.html").render(variables))


def build_redirect(location: str) -> Response:
    return Response(status_code=303, headers={"Location": location})


def parse_query[Model: BaseModel](request: Request, model: type[Model]) -> Model:
    return validate_request(
        model, {name: value for name, value in request.query_params.items() if value.strip()}
    )


async def read_form_fields(request: Request) -> dict[str, str]:
    return dict(parse_qsl(await read_body_text(request, MAX_FORM_BYTES)))


async def store_submitted_fields(request: Request) -> None:
    """Read the form before the session is checked, so that every error page can keep the submitted text."""
    request.state.submitted = await read_form_fields(request)


def _render_error(request: Request, status: int, message: str) -> Response:
    if request.headers.get("accept") == "application/json":
        return build_json_response({"detail": message}, status)
    return render_page(request, "error", status, message=message)


def create_router() -> APIRouter:
    return APIRouter(prefix="/console", route_class=_ConsoleRoute)


class _ConsoleRoute(APIRoute):
    @override
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        route_handler = super().get_route_handler()

        async def handle_request(request: Request) -> Response:
            try:
                if request.method != "GET" and _is_cross_origin(request):
                    raise HTTPException(403, "This form was sent from another site, so nothing was done.")
                response = await route_handler(request)
            except HTTPException as error:
                response = _render_error(request, error.status_code, error.detail)
                response.headers.update(error.headers or {})
            except MalformedRequestError as error:
                response = _render_error(request, 422, " ".join(filters.format_field_errors(error)))
            except QuotaExceededError as error:
                response = _render_error(request, 429, f"{error} Try again in a moment.")
            except ServiceUnavailableError as error:
                log.error("Responding with 503: %s", error)
                message = f"{str(error).removesuffix('.')}. Try again in a moment."
                response = _render_error(request, 503, message)
            for name, value in _SECURITY_HEADERS.items():
                response.headers.setdefault(name, value)
            return response

        return handle_request


def _is_cross_origin(request: Request) -> bool:
    """Return whether `request` was sent from another origin.

    A SameSite cookie is not enough, as another port or subdomain is the same site.
    Browsers send Sec-Fetch-Site only to https and loopback, and Origin with every form.
    """
    if fetch_site := request.headers.get("sec-fetch-site"):
        return fetch_site != "same-origin"
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")

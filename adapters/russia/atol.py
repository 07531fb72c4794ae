"""Client for ATOL Online v5, a cloud register: registers a receipt and polls its report."""

from typing import Any
from urllib.parse import quote

from adapters.russia.session import TokenSession, encode_json
from domain.environment import Environment
from domain.workflow.events import AuthorityResponse
from services.accounts import AtolAccount


def get_error(response: AuthorityResponse) -> dict[str, Any]:
    """Return ATOL's `error` object, or {} if there is none. A gateway's `error.code` is ignored."""
    match response.body.get("error"):
        case {"code": int(), "text": _} as error:
            return dict(error)
    return {}


class AtolClient(TokenSession):
    async def register_receipt(
        self, environment: Environment, account: AtolAccount, operation: str, body: str
    ) -> AuthorityResponse:
        return await self._call_api(environment, account, operation, body.encode())

    async def fetch_report(
        self, environment: Environment, account: AtolAccount, uuid: str
    ) -> AuthorityResponse:
        return await self._call_api(environment, account, f"report/{quote(uuid, safe='')}", None)

    def _is_safe_to_repeat(self, response: AuthorityResponse) -> bool:
        """Return True for ATOL's own 401, the only one that proves the receipt was not registered."""
        return bool(get_error(response))

    def _redact_body(self, response: AuthorityResponse) -> AuthorityResponse:
        error = get_error(response)
        redacted = {"code": error.get("code"), "text": "Unauthorized", "type": "system"}
        return AuthorityResponse(401, {"error": redacted} if error else {})

    async def _call_api(
        self, environment: Environment, account: AtolAccount, path: str, body: bytes | None
    ) -> AuthorityResponse:
        base_url = self.authority_urls.get_url("atol", environment)
        url = f"{base_url}/{quote(account.group, safe='')}/{path}"
        login_body = encode_json({"login": account.login, "pass": account.password})
        return await self.call_with_token(
            f"{base_url}/getToken", login_body, lambda token: self.send_request(url, {"Token": token}, body)
        )

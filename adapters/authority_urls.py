"""Resolves the base URL of each authority. A configured simulator replaces all of them."""

from dataclasses import dataclass
from typing import Literal

from domain.environment import Environment

Authority = Literal["zatca", "atol", "ofd"]

_ZATCA = "https://gw-fatoora.zatca.gov.sa/e-invoicing"
_ATOL_TEST = "https://testonline.atol.ru/possystem/v5"

_SERVICE_URLS: dict[tuple[Authority, Environment], str] = {
    ("zatca", "SANDBOX"): f"{_ZATCA}/developer-portal",
    ("zatca", "SIMULATION"): f"{_ZATCA}/simulation",
    ("zatca", "PRODUCTION"): f"{_ZATCA}/core",
    ("atol", "SANDBOX"): _ATOL_TEST,
    ("atol", "SIMULATION"): _ATOL_TEST,
    ("atol", "PRODUCTION"): "https://online.atol.ru/possystem/v5",
    ("ofd", "PRODUCTION"): "https://universal-api.1-ofd.ru",
}


class NoAuthorityUrlError(Exception):
    pass


@dataclass(frozen=True)
class AuthorityUrls:
    simulator_url: str | None

    def get_url(self, authority: Authority, environment: Environment) -> str:
        if self.simulator_url is None:
            if (authority, environment) not in _SERVICE_URLS:
                raise NoAuthorityUrlError(f"{authority.upper()} has no {environment} service.")
            return _SERVICE_URLS[authority, environment]
        # Production documents must not go to the simulator, or unexpectedly to the real service.
        if environment == "PRODUCTION":
            raise NoAuthorityUrlError("A simulator is configured, so nothing is sent for PRODUCTION.")
        return f"{self.simulator_url.rstrip('/')}/{authority}"

"""The settings that a tenant stores for each environment. They hold secrets, so are stored encrypted."""

from msgspec import Struct

from domain.russia import ShopSettings


class AtolAccount(Struct, frozen=True, kw_only=True):
    login: str
    password: str
    group: str
    inn: str
    email: str
    payment_address: str
    defaults: ShopSettings = ShopSettings()
    first_poll_seconds: float = 2
    reports_per_second: float | None = 1
    """ATOL allows one request per second for each register in the group."""

    def __repr__(self) -> str:
        return f"AtolAccount({self.group})"


class OfdAccount(Struct, frozen=True):
    api_key: str

    def __repr__(self) -> str:
        return "OfdAccount(…)"


class WebhookEndpoint(Struct, frozen=True):
    id: str
    url: str
    secret: str

    def __repr__(self) -> str:
        return f"Endpoint({self.id})"


class WebhookConfig(Struct, frozen=True):
    endpoints: tuple[WebhookEndpoint, ...] = ()
    removed_ids: tuple[str, ...] = ()
    """The endpoints that were removed last. Any other that is missing may return with a restore."""


type Account = AtolAccount | OfdAccount | WebhookConfig

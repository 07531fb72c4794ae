"""The edge agent's settings, read from flags, then FISCALFLOW_EDGE_* variables, then the settings file."""

import re
from pathlib import Path
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, Field, PositiveInt, SecretStr
from pydantic_settings import SettingsConfigDict

from adapters.settings_file import FileSettings, ListSetting
from domain.russia import PaymentType, ShopSettings, TaxSystem
from domain.russia.fields import Inn, PosId, VatRate
from edge_agent.messages import Language
from edge_agent.policy import EdgePolicy
from edge_agent.register import RegisterSettings
from edge_agent.storage.buffer import BUFFER_FILE

UNIT_FILE = "unit.json"
"""The file in an edge unit's data directory that holds its identity and private key."""


def _normalize_origin(text: str) -> str:
    """Return the origin `text` in the form that a browser sends in the Origin header."""
    origin = text.strip().lower().removesuffix("/")
    if not re.fullmatch(r"https?://([a-z0-9.-]+|\[[0-9a-f:]+\])(:\d+)?", origin):
        raise ValueError("name each origin in full and without a path, such as https://pos.example.com")
    return origin.removesuffix(":443" if origin.startswith("https") else ":80")


def _validate_cloud_url(url: str) -> str:
    if not re.fullmatch(r"https?://[^\s/@]+(/\S*)?", url):
        raise ValueError("use an absolute URL without credentials, such as https://fiscal.example.com")
    return url


def _validate_register_url(url: str) -> str:
    if not (match := re.fullmatch(r"(https?://[^\s/@?#]+)(/api/v2(/requests)?)?/?", url.strip())):
        raise ValueError("use the server's address without a path, such as http://127.0.0.1:16732")
    return match[1]


def _validate_header_secret(secret: SecretStr) -> SecretStr:
    text = secret.get_secret_value().strip()
    if not re.fullmatch(r"[!-~]+", text):
        raise ValueError("use Latin letters, digits and punctuation, with no spaces")
    return SecretStr(text)


_Secret = Annotated[SecretStr, AfterValidator(_validate_header_secret)]


class EdgeSettings(FileSettings, EdgePolicy):
    """The settings of `fiscalflow edge`.

    Each has a variable, such as `FISCALFLOW_EDGE_TOKEN`. The file is `fiscalflow-edge.toml` in the working
    directory, or the one that `FISCALFLOW_EDGE_SETTINGS` names.
    """

    model_config = SettingsConfigDict(env_prefix="FISCALFLOW_EDGE_", env_nested_delimiter="__")
    default_file = "fiscalflow-edge.toml"
    database_file = BUFFER_FILE

    data: Path = Path("edge-data")
    """The directory of the buffer. It must be on a local disk."""
    checkpoint_directory: Path | None = None
    """Holds the checkpoint, which detects a restored buffer. It must be outside `data`. Default:
    `$XDG_STATE_HOME/fiscalflow`.
    """
    host: str = "127.0.0.1"
    """The address to listen on, with plain HTTP. Any but loopback needs a `token`."""
    port: int = Field(8000, ge=0, le=65535)
    """The port to listen on."""
    token: Annotated[_Secret, Field(min_length=16)] | None = None
    """At least 16 characters. A POS sends it as `Authorization: Bearer TOKEN`."""
    allowed_origins: ListSetting[tuple[Annotated[str, AfterValidator(_normalize_origin)], ...]] = ()
    """Web pages that may call the agent, such as `["https://pos.example.com"]`."""
    time_zone: ZoneInfo | None = None
    """The shop's time zone, such as `Europe/Moscow`. Default: the computer's."""

    cloud: Annotated[str, AfterValidator(_validate_cloud_url)] | None = None
    """The address of the fiscalflow server. Without it, receipts stay in the buffer."""
    key: _Secret | None = None
    """This device's key, from `fiscalflow key issue TENANT --device NAME`."""

    signer: Literal["register", "cloud"] = "register"
    """`cloud` has the tenant's ATOL Online account sign each sale, for a shop with no register. Nothing is
    then printed, and nothing is signed while the cloud is unreachable.
    """
    register_driver: Literal["shtrih", "atol"] = "shtrih"
    """`shtrih` for Shtrih-M and POS Center, or `atol`. `--sandbox` simulates that kind."""
    register_url: Annotated[str, AfterValidator(_validate_register_url)] | None = None
    """For `atol`: the address of ATOL Web Requests, such as `http://127.0.0.1:16732`."""
    register_device_id: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None
    """For `atol`: the register's ID, unless it is that server's default register."""
    register_credentials: SecretStr | None = None
    """For `atol`: `USER:SECRET`, if that server asks for them."""
    register_port: str | None = None
    """For `shtrih`: a port such as `/dev/ttyACM0`, `COM3` or `socket://192.168.137.111:7778`."""
    baudrate: PositiveInt = 115200
    """For `shtrih`: the speed of the serial port."""
    driver: RegisterSettings = RegisterSettings()

    language: Language = "ru"
    """Of the messages and alerts in responses. Codes, logs and a Saudi edge unit stay in English."""
    inn: Inn | None = None
    """The shop's INN. A register with another is not used, and sales wait. Default: the INN of the last
    receipt, so set it to guard the first sale, or after the shop changes owner.
    """
    shop_name: PosId | None = None
    """Groups the agents of several registers as one shop in the console. Reports use device names."""
    tax_system: TaxSystem | None = None
    """The `tax_system` of a sale that names none. In a sandbox the default is `osn`."""
    default_vat_rate: VatRate | None = None
    """The `vat_rate` of an item that names none. Without it, such an item is refused."""
    other_payment: Literal["card", "prepayment", "credit", "counter_provision"] | None = None
    """What the payment type `other` means. Without it, that type is refused."""

    @property
    def shop(self) -> ShopSettings:
        return ShopSettings(
            tax_system=self.tax_system,
            default_vat_rate=self.default_vat_rate,
            other_payment=PaymentType(self.other_payment) if self.other_payment else None,
        )

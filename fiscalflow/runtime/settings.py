"""Server settings. In order of precedence: flags, FISCALFLOW_* variables, the settings file."""

from ipaddress import IPv4Network, IPv6Network
from pathlib import Path

from pydantic import Field
from pydantic_settings import SettingsConfigDict

from adapters.settings_file import FileSettings, ListSetting
from domain.workflow.policy import Policy

SQLITE_ON_AZURE_MESSAGE = (
    "SQLite is refused on Azure Functions, where an instance's disk is temporary and a file share"
    " cannot hold its locks: documents would be lost or doubled."
)

MAX_WORKERS = 16


class Settings(FileSettings, Policy):
    """The settings of `fiscalflow serve` and of the operator's commands.

    Each has a variable, such as `FISCALFLOW_MAX_ATTEMPTS`. The file is `fiscalflow.toml` in the working
    directory, or the one that `FISCALFLOW_SETTINGS` names.
    """

    model_config = SettingsConfigDict(env_prefix="FISCALFLOW_")
    default_file = "fiscalflow.toml"
    database_file = "fiscalflow.db"

    data: Path = Path("data")
    """The data directory. It must be on a local disk."""
    host: str = "127.0.0.1"
    """The address to listen on. The server speaks plain HTTP, so put a TLS proxy in front of it."""
    port: int = Field(8080, ge=0, le=65535)
    """The port to listen on."""
    workers: int | None = Field(None, ge=1, le=MAX_WORKERS)
    """The number of server processes. By default one for each usable core, at most 4; outside Linux, 1."""
    simulator: str | None = Field(None, pattern=r"^https?://[^\s]+$")
    """The address of `fiscalflow simulate`. While it is set, no real authority is called, PRODUCTION
    documents wait, and a host uses the simulator's clock.
    """
    master_key_file: Path | None = None
    """The key that encrypts the stored secrets. Default: `master.key` in the data directory."""
    checkpoint_directory: Path | None = None
    """Holds the checkpoint, which detects a restored database. Prefer another disk, and never restore it with
    the data directory. Default: `$XDG_STATE_HOME/fiscalflow`.
    """
    webhook_networks: ListSetting[tuple[IPv4Network | IPv6Network, ...]] = ()
    """Private networks that webhooks may be sent to, such as `10.1.0.0/16`, with HTTP too."""

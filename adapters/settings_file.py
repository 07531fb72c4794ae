"""Loads the host's and the edge agent's settings.

A flag overrides an environment variable, which overrides the TOML settings file. A blank value is the same as
an absent one, so the next source or the default applies. In a variable, the items of a list are separated by
commas or spaces, and a blank value is the empty list.
"""

import os
import tomllib
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar, cast, override

from pydantic import BeforeValidator
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    InitSettingsSource,
    NoDecode,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from domain.errors import CommandError

# Not a `type` alias: pydantic-settings would not see its metadata.
T = TypeVar("T")


def _split_list(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


ListSetting = Annotated[T, NoDecode, BeforeValidator(_split_list)]
"""A list in the TOML file, or items separated by commas or spaces in an environment variable."""


def _is_blank(value: object) -> bool:
    return isinstance(value, str) and not value.strip()


def _drop_blank_values(values: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _drop_blank_values(value) if isinstance(value, dict) else value
        for name, value in values.items()
        if not _is_blank(value)
    }


def check_blank_data(blank_value: str, database_file: str) -> None:
    """Raise if a database exists at the path that earlier releases derived from a blank `data`.

    Otherwise an empty store at the default path would silently replace it.
    """
    path = Path(blank_value, database_file)
    if os.access(path, os.F_OK):
        raise CommandError(
            f"The setting `data` is blank, which means its default, but {path.absolute()}"
            f" exists: earlier versions stored their data there. To keep using it, set `data` or --data to"
            f' "{path.absolute().parent}". To use the default, remove the blank setting.'
        )


class FileSettings(BaseSettings):
    model_config = SettingsConfigDict(extra="forbid", hide_input_in_errors=True)

    default_file: ClassVar[str]
    """The settings file to read unless the environment variable <env_prefix>SETTINGS names another."""
    database_file: ClassVar[str]
    """The name of the database in the `data` directory."""

    @classmethod
    @override
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        prefix = cls.model_config["env_prefix"]
        variable = f"{prefix}SETTINGS"
        explicit_path = None if _is_blank(os.environ.get(variable)) else os.environ.get(variable)
        path, file_values = Path(explicit_path or cls.default_file), {}
        # Path.exists raises if the working directory is not searchable, as can happen under `sudo -u`.
        if os.access(path, os.F_OK):
            try:
                file_values = tomllib.loads(path.read_text("utf-8-sig"))
            except UnicodeDecodeError:
                raise ValueError(f"{path} is not UTF-8. Save it with that encoding.") from None
            except tomllib.TOMLDecodeError as error:
                raise ValueError(f"{path}: {error}") from None
        elif explicit_path:
            raise FileNotFoundError(f"{variable} names {explicit_path}, which does not exist.")

        flags = cast(InitSettingsSource, init_settings).init_kwargs
        environment = cast(EnvSettingsSource, env_settings)
        data = flags.get("data", environment.env_vars.get(f"{prefix}data".lower(), file_values.get("data")))
        if _is_blank(data):
            check_blank_data(str(data), cls.database_file)

        # A blank `ListSetting` variable is the empty list, so that it can clear an allow list in the file.
        list_variables = {
            f"{prefix}{name}".lower()
            for name, field in cls.model_fields.items()
            if NoDecode in field.metadata
        }
        environment.env_vars = {
            name: value
            for name, value in environment.env_vars.items()
            if name in list_variables or not _is_blank(value)
        }
        return (
            InitSettingsSource(settings_cls, _drop_blank_values(flags)),
            environment,
            InitSettingsSource(settings_cls, _drop_blank_values(file_values)),
        )

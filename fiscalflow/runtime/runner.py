"""Loads a command's settings, runs its event loop, and prints expected errors without a traceback."""

import asyncio
import gc
import logging
import sqlite3
import sys
from collections.abc import Coroutine
from typing import Any

import typer
from pydantic import ValidationError
from pydantic_settings import BaseSettings

from adapters.sqlite.suspension import SUSPENSION_GUARD
from domain.errors import CommandError, ServiceUnavailableError
from fiscalflow.telemetry.log_format import configure_logging

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop


def run_command(command: Coroutine[Any, Any, None], log_level: int = logging.INFO) -> None:
    configure_logging(log_level)
    SUSPENSION_GUARD.install_handler()
    # At the default threshold, in-flight documents survive many collections, and each scans them again.
    gc.freeze()
    gc.set_threshold(20_000)
    try:
        with asyncio.Runner(loop_factory=new_event_loop) as runner:
            runner.run(command)
    except BrokenPipeError:
        raise  # Typer exits silently, as a pipe into `head` expects.
    except (CommandError, OSError, ServiceUnavailableError, sqlite3.Error) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None


def load_settings[S: BaseSettings](settings_class: type[S], flags: dict[str, Any]) -> S:
    try:
        return settings_class(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        messages = (
            f"{'.'.join(map(str, field_error['loc']))} {field_error['msg']}".strip()
            for field_error in error.errors()
        )
        raise CommandError(f"A setting is wrong: {'; '.join(messages)}") from None
    except ValueError as error:
        raise CommandError(f"The settings file cannot be read: {error}") from None

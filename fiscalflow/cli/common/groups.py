"""Command groups that run coroutine functions, and that import a command's module on demand."""

__lazy_modules__ = ["fiscalflow.runtime.runner"]

import logging
from collections import UserDict
from collections.abc import Callable, Coroutine, Mapping
from functools import cache, wraps
from importlib import import_module
from typing import Any, override

import typer
from typer.core import TyperGroup
from typer.main import get_group

from fiscalflow.runtime.runner import run_command


class AsyncTyper(typer.Typer):
    """A group of commands. Without `name`, they are direct subcommands of the parent."""

    def __init__(
        self, name: str | None = None, *, help: str | None = None, log_level: int = logging.INFO
    ) -> None:
        super().__init__(name=name, help=help, no_args_is_help=True)
        self._log_level = log_level

    def async_command[F: Callable[..., Coroutine[Any, Any, None]]](
        self, name: str, help: str | None = None
    ) -> Callable[[F], F]:
        """Return a decorator that registers a coroutine function as a command, and leaves it unchanged."""

        def register_command(function: F) -> F:
            @self.command(name, help=help)
            @wraps(function)
            def run_function(**arguments: Any) -> None:
                run_command(function(**arguments), self._log_level)

            return function

        return register_command


def create_on_demand_group(package: str, modules_by_command: Mapping[str, str]) -> type[TyperGroup]:
    """Return a group class that takes each command from the `app` of its module in `package`, on first use.

    Python 3.14 ignores `__lazy_modules__`, so importing every module would load the cloud into an edge agent.
    """

    class OnDemandCommands(UserDict[str, Any]):
        @override
        def __getitem__(self, name: str) -> Any:
            return _load_module_commands(f"{package}.{self.data[name]}").commands[name]

    class OnDemandGroup(TyperGroup):
        def __init__(self, **arguments: Any) -> None:
            super().__init__(**arguments)
            self.commands = OnDemandCommands(modules_by_command)

    return OnDemandGroup


@cache
def _load_module_commands(module_name: str) -> TyperGroup:
    parent = typer.Typer(rich_markup_mode=None)
    parent.add_typer(import_module(module_name).app)
    return get_group(parent)

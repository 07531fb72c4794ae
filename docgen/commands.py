"""Renders the command tree that `--help` shows."""

from collections.abc import Iterator
from typing import Any

from typer.main import get_command

from docgen.markdown import format_code, format_description, format_link, format_table
from docgen.models import format_default
from fiscalflow.cli import app


def render_commands() -> Iterator[str]:
    # Typer's command and parameter classes are private.
    root: Any = get_command(app)
    yield format_description(root.help)
    yield format_description(root.epilog)
    yield _render_parameters(root)
    commands = list(_iter_commands(root, "fiscalflow"))
    yield format_table(
        ("Command", "Summary"),
        [
            (format_link(name), format_description(command.help).partition("\n\n")[0])
            for name, command in commands
            if not hasattr(command, "commands")
        ],
    )
    for name, command in commands:
        yield f"{'##' if name.count(' ') == 1 else '###'} {name}"
        if not hasattr(command, "commands"):
            arguments = [
                _format_usage(item) for item in command.params if item.required or _is_argument(item)
            ]
            yield f"```text\n{' '.join([name, *arguments])} [OPTIONS]\n```"
        yield format_description(command.help)
        yield _render_parameters(command)


def _iter_commands(group: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, command in getattr(group, "commands", {}).items():
        yield f"{prefix} {name}", command
        yield from _iter_commands(command, f"{prefix} {name}")


def _render_parameters(command: Any) -> str:
    rows = [
        (
            format_code(_format_usage(parameter)),
            _format_parameter_default(parameter),
            format_code(parameter.envvar) if parameter.envvar else "",
            format_description(parameter.help),
        )
        for parameter in command.params
        if not parameter.hidden
    ]
    return format_table(("Argument or option", "Default", "Variable", "Description"), rows)


def _is_argument(parameter: Any) -> bool:
    return bool(parameter.param_type_name == "argument")


def _format_usage(parameter: Any) -> str:
    if _is_argument(parameter):
        name = (parameter.metavar or parameter.name.upper()).strip("[].")
        return (name if parameter.required else f"[{name}]") + ("..." if parameter.nargs == -1 else "")
    flags = "|".join([*parameter.opts, *parameter.secondary_opts])
    if parameter.is_flag:
        return flags
    choices = "|".join(map(str, parameter.type_descriptor.choices or ()))
    return f"{flags} {parameter.metavar or choices or parameter.name.upper()}"


def _format_parameter_default(parameter: Any) -> str:
    if parameter.default is True:
        return format_code(parameter.opts[0])
    return format_default(parameter.default or None, is_required=parameter.required)

"""Checks that every command and flag in the manual exists, including those that no test can run."""

import re

import pytest
import typer

from fiscalflow.cli import app
from tests.docs.support import DOCS_DIRECTORY, MARKDOWN_PATHS, parse_markdown
from tests.support.paths import PROJECT_ROOT

ROOT_COMMAND = typer.main.get_command(app)


def iter_code(path):
    for token in parse_markdown(path):
        if token.type == "fence" and token.info == "sh":
            yield token.content.replace("\\\n", " ")
        yield from (child.content for child in token.children or () if child.type == "code_inline")


def list_unknown_words(arguments):
    """Return the subcommand or the flags among `arguments` that `fiscalflow` does not have."""
    command, words = ROOT_COMMAND, arguments.split()
    while hasattr(command, "list_commands") and words and re.fullmatch("[a-z][a-z-]*", words[0]):
        name = words.pop(0)
        if (command := command.get_command(typer.Context(command), name)) is None:
            return [name]
    flags = {"--help", *(flag for option in command.params for flag in option.opts + option.secondary_opts)}
    return [word for word in words if word.startswith("--") and word not in flags]


@pytest.mark.parametrize("path", MARKDOWN_PATHS, ids=lambda path: str(path.relative_to(PROJECT_ROOT)))
def test_each_documented_command_and_flag_exists(path):
    commands = [
        arguments
        for code in iter_code(path)
        for arguments in re.findall(r"(?m)(?:^ *|\$\(|until |bin/)fiscalflow +([^|;)\n]+)", code)
    ]
    assert {command: words for command in commands if (words := list_unknown_words(command))} == {}


def test_each_command_for_a_shops_alert_exists():
    commands = [
        code for code in iter_code(DOCS_DIRECTORY / "how-to/run-a-shop.md") if re.match("sales |dlq ", code)
    ]
    assert len(commands) >= 6
    assert [word for command in commands for word in list_unknown_words(f"edge {command}")] == []


@pytest.mark.parametrize(
    ("arguments", "expected_words"), [("unit onbaord X", ["onbaord"]), ("show X --json --jsn", ["--jsn"])]
)
def test_a_misspelt_command_or_flag_is_found(arguments, expected_words):
    assert list_unknown_words(arguments) == expected_words

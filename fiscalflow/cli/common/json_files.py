"""Splits a JSON or JSON Lines file into documents, preserving the text of each."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import TextIOWrapper
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

import msgspec

from domain.errors import CommandError

_WHITESPACE = " \t\r\n\ufeff"
_VALUE_SEPARATOR = re.compile(f"[{_WHITESPACE}]*")
_ITEM_SEPARATOR = re.compile(f"[{_WHITESPACE},]*")

# Finds the end of a value without retaining its content.
_skip_value = json.JSONDecoder(parse_int=len, parse_float=len, object_pairs_hook=len).raw_decode
_validate_json = msgspec.json.Decoder(msgspec.Raw).decode


@dataclass(frozen=True, slots=True)
class JsonEntry:
    index: int
    """Zero-based."""
    line: int
    text: str
    error: str | None
    """The syntax error, if `text` is not valid JSON."""


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    with path.open("rb") as file, TextIOWrapper(file, json.detect_encoding(file.peek(4))) as text:
        try:
            yield text
        except UnicodeDecodeError:
            raise CommandError(f"{path} is not UTF-8. Save it as UTF-8.") from None


def iter_entries(path: Path) -> Iterator[JsonEntry]:
    """Yield the documents in `path`.

    JSON Lines is streamed, and an invalid line affects only its own entry. Other JSON is loaded in full.
    """
    with open_text(path) as file:
        lines = ((number, text) for number, line in enumerate(file, 1) if (text := line.strip(_WHITESPACE)))
        head = list(islice(lines, 2))
        values: Iterator[tuple[int, str]]
        if head and not head[0][1].startswith("[") and any(_is_object(text) for _, text in head):
            values = chain(head, lines)
        else:
            values = _iter_values(_join_lines(head) + file.read(), path)
        for index, (line, text) in enumerate(values):
            yield JsonEntry(index, line, text, _find_syntax_error(text))


def _is_object(text: str) -> bool:
    return text.startswith("{") and _find_syntax_error(text) is None


def _join_lines(head: list[tuple[int, str]]) -> str:
    lines = dict(head)
    return "".join(lines.get(number, "") + "\n" for number in range(1, max(lines, default=0) + 1))


def _iter_values(text: str, path: Path) -> Iterator[tuple[int, str]]:
    try:
        spans = list(_iter_spans(text))
    except json.JSONDecodeError as error:
        raise CommandError(f"{path} is not valid JSON. {error.msg}: line {error.lineno}.") from None
    except RecursionError:
        raise CommandError(f"{path} is nested too deeply.") from None
    line, previous_start = 1, 0
    for start, end in spans:
        line, previous_start = line + text.count("\n", previous_start, start), start
        yield line, text[start:end]


def _iter_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each top-level value, or of its items if it is an array."""
    end = 0
    while (start := _skip_separator(_VALUE_SEPARATOR, text, end)) < len(text):
        end = _skip_value(text, start)[1]
        if text[start] != "[":
            yield start, end
            continue
        item_end = start + 1
        while (item_start := _skip_separator(_ITEM_SEPARATOR, text, item_end)) < end - 1:
            item_end = _skip_value(text, item_start)[1]
            yield item_start, item_end


def _skip_separator(separator: re.Pattern[str], text: str, position: int) -> int:
    match = separator.match(text, position)
    return match.end() if match else position


def _find_syntax_error(text: str) -> str | None:
    try:
        _validate_json(text)
    except (msgspec.DecodeError, RecursionError) as error:
        return str(error)
    return None

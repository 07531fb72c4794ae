"""Describes a request as a form, and converts between its JSON and the form's text values.

A field's path has dots and list indexes, like the `field` of a diagnostic: `line_items.0.unit_price`.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from msgspec import Struct

FormValues = dict[str, str]

_INDEX_PATTERN = re.compile(r"(\w+)\.([0-9]{1,5})(?:\.(.+))?")
_BOOLEANS = {"true": True, "false": False}


class FormField(NamedTuple):
    path: str
    label: str
    control: Literal["text", "wide", "number", "boolean", "fixed"] = "text"
    """A `fixed` field cannot be changed by a correction."""
    choices: Mapping[str, str] = {}
    """Labels by value."""


class FormSection(Struct, frozen=True):
    title: str
    fields: tuple[FormField, ...]
    extra_fields: tuple[FormField, ...] = ()
    """Rarely used, so they are collapsed unless one has a value or an error."""
    list_path: str | None = None
    """If set, the fields repeat for each item of this list, and their paths are relative to the item."""
    item_label: str = ""

    @property
    def all_fields(self) -> tuple[FormField, ...]:
        return self.fields + self.extra_fields


class FieldChange(NamedTuple):
    label: str
    old_value: str
    new_value: str


class RequestForm(Struct, frozen=True):
    sections: tuple[FormSection, ...]
    shorthands: Mapping[str, str] = {}
    """Fields that are either an object or the value of one of its keys, with that key."""

    def flatten_request(self, request: Mapping[str, Any]) -> FormValues:
        """Return the text of each value of `request` that is not blank, by path."""
        values = dict(_iter_values(request, ""))
        for name, key in self.shorthands.items():
            if name in values:
                values[f"{name}.{key}"] = values.pop(name)
        return values

    def list_item_indexes(self, section: FormSection, values: FormValues) -> list[int]:
        matches = filter(None, map(_INDEX_PATTERN.fullmatch, values))
        return sorted({int(match[2]) for match in matches if match[1] == section.list_path})

    def renumber_items(self, values: FormValues) -> FormValues:
        """Drop blank values, and close the gaps that blank or removed items leave in each list."""
        values = {path: value for path, value in values.items() if value.strip()}
        new_indexes = {
            (section.list_path, old_index): new_index
            for section in self.sections
            for new_index, old_index in enumerate(self.list_item_indexes(section, values))
        }
        renumbered = {}
        for path, value in values.items():
            if (match := _INDEX_PATTERN.fullmatch(path)) and (match[1], int(match[2])) in new_indexes:
                path = f"{match[1]}.{new_indexes[match[1], int(match[2])]}.{match[3]}"
            renumbered[path] = value
        return renumbered

    def build_request(self, values: FormValues) -> dict[str, Any]:
        """Return the request for `values`, whose items are numbered without gaps."""
        request: dict[str, Any] = {}
        for section in self.sections:
            if not section.list_path:
                _assign_fields(request, section, values, "")
            elif indexes := self.list_item_indexes(section, values):
                request[section.list_path] = [
                    _assign_fields({}, section, values, f"{section.list_path}.{index}.") for index in indexes
                ]
        for name, key in self.shorthands.items():
            if request.get(name, {}).keys() == {key}:
                request[name] = request[name][key]
        return request

    def resolve_path(self, path: str) -> str:
        """Return the path of the form's field for `path`, which may be that of a shorthand."""
        return f"{path}.{self.shorthands[path]}" if path in self.shorthands else path

    def get_label(self, path: str) -> str:
        path = self.resolve_path(path)
        match = _INDEX_PATTERN.fullmatch(path)
        for section in self.sections:
            labels = {field.path: field.label for field in section.all_fields}
            if match and match[1] == section.list_path:
                item_name = f"{section.item_label} {int(match[2]) + 1}"
                return (
                    f"{item_name}, {labels.get(match[3]) or _format_path(match[3])}"
                    if match[3]
                    else item_name
                )
            if path == section.list_path:
                return section.title
            if not section.list_path and path in labels:
                return labels[path]
        return _format_path(path)

    def list_changes(self, old_values: FormValues, new_values: FormValues) -> list[FieldChange]:
        return [
            FieldChange(self.get_label(path), old_values.get(path, ""), new_values.get(path, ""))
            for path in old_values | new_values
            if old_values.get(path) != new_values.get(path)
        ]


def _iter_values(value: object, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping | list):
        for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _iter_values(child, f"{path}.{key}" if path else str(key))
    elif isinstance(value, bool):
        yield path, str(value).lower()
    elif value is not None and str(value).strip():
        yield path, str(value).replace("\r\n", "\n")


def _assign_fields(
    target: dict[str, Any], section: FormSection, values: FormValues, prefix: str
) -> dict[str, Any]:
    for field in section.all_fields:
        if text := values.get(prefix + field.path):
            *parent_names, name = field.path.split(".")
            parent = target
            for parent_name in parent_names:
                parent = parent.setdefault(parent_name, {})
            parent[name] = _BOOLEANS.get(text, text) if field.control == "boolean" else text
    return target


def _format_path(path: str) -> str:
    return re.sub(r"[._]", " ", path).capitalize()

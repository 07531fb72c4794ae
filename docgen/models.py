"""Renders the fields of pydantic models and msgspec structs, from their JSON schemas."""

import json
import re
from collections.abc import Container, Iterator
from typing import Any, get_args

import msgspec
from msgspec import Struct
from pydantic import BaseModel

from docgen.markdown import format_code, format_description, format_link, format_table
from docgen.source import read_attribute_docstrings, read_class_docstring

type Schema = dict[str, Any]
type Model = type[BaseModel | Struct]

_BOUNDS = {
    "minimum": "from {:,}",
    "exclusiveMinimum": "above {:,}",
    "maximum": "up to {:,}",
    "maxLength": "up to {:,} characters",
    "maxItems": "up to {:,} items",
}
_FORMAT_NAMES = {"date": "date", "date-time": "date and time", "path": "path", "decimal": "decimal"}


def format_type(schema: Schema, definitions: Schema, *, shows_null: bool = False) -> str:
    if reference := schema.get("$ref"):
        schema = definitions[reference.rpartition("/")[2]]
    if "properties" in schema:
        return format_link(schema["title"].removesuffix("View"))
    if "enum" in schema or "const" in schema:
        return format_code(*dict.fromkeys(map(str, schema.get("enum") or [schema["const"]])))
    if members := schema.get("anyOf"):
        types = {member.get("type") for member in members}
        # A decimal is a number or a string.
        hidden_types = {"string"} if "number" in types else set()
        hidden_types |= set() if shows_null else {"null"}
        shown_members = [member for member in members if member.get("type") not in hidden_types]
        shown_members.sort(key=lambda member: member.get("type") == "null")
        return " or ".join(dict.fromkeys(format_type(member, definitions) for member in shown_members))
    name = _FORMAT_NAMES.get(schema.get("format", "")) or schema.get("type", "JSON")
    if name == "array":
        item_type = format_type(schema.get("items") or {}, definitions).partition(" (")[0]
        name = f"list of {item_type}"
    bounds = [template.format(int(schema[key])) for key, template in _BOUNDS.items() if key in schema]
    return f"{name} ({', '.join(bounds)})" if bounds else name


def format_default(value: object, *, is_required: bool) -> str:
    if is_required:
        return "required"
    if value in (None, "", [], (), {}):
        return ""
    return format_code(value if isinstance(value, str) else json.dumps(value))


def render_model_table(model: type[BaseModel], name_title: str, excluded_names: Container[str] = ()) -> str:
    schema, docstrings = model.model_json_schema(), read_attribute_docstrings(model)
    # Inherited fields are the least specific, so they come last.
    fields = sorted(schema["properties"].items(), key=lambda item: item[0] not in model.__annotations__)
    rows = [
        (
            format_code(name),
            format_type(field, schema.get("$defs", {})),
            format_default(field.get("default"), is_required=name in schema.get("required", ())),
            format_description(model.model_fields[name].description or docstrings.get(name)),
        )
        for name, field in fields
        if name not in excluded_names
    ]
    return format_table((name_title, "Type", "Default", "Description"), rows)


def render_struct_table(struct: type[Struct], excluded_names: Container[str] = ()) -> str:
    definitions, docstrings = msgspec.json.schema(struct)["$defs"], read_attribute_docstrings(struct)
    rows = []
    for field in msgspec.structs.fields(struct):
        if field.name not in excluded_names:
            schema = definitions[struct.__name__]["properties"][field.encode_name]
            sentences = filter(None, (docstrings.get(field.name), schema.get("description")))
            description = " ".join(f"{sentence.removesuffix('.')}." for sentence in sentences)
            description = re.sub(r"\bNone\b", "`null`", description)
            type_name = format_type(schema, definitions, shows_null=True)
            rows.append((format_code(field.encode_name), type_name, format_description(description)))
    return format_table(("Field", "Type", "Description"), rows)


def render_models(*roots: Model) -> Iterator[str]:
    """Yield a section for each of `roots`, and for each model that they contain."""
    for model in dict.fromkeys(model for root in roots for model in _iter_models(root)):
        yield f"### {model.__name__.removesuffix('View')}"
        yield read_class_docstring(model)
        if issubclass(model, BaseModel):
            yield render_model_table(model, "Field")
        elif base := _get_base_struct(model):
            yield f"It has the fields of {format_link(base.__name__.removesuffix('View'))}, and these:"
            yield render_struct_table(model, base.__struct_fields__)
        else:
            yield render_struct_table(model)


def _get_base_struct(struct: type[Struct]) -> type[Struct] | None:
    base = struct.__bases__[0]
    return None if base is Struct else base


def _iter_models(annotation: object) -> Iterator[Model]:
    nested: list[object] = list(get_args(annotation))
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
        nested = [field.annotation for field in annotation.model_fields.values()]
    elif isinstance(annotation, type) and issubclass(annotation, Struct):
        yield annotation
        nested = [_get_base_struct(annotation), *(field.type for field in msgspec.structs.fields(annotation))]
    for member in nested:
        yield from _iter_models(member)

"""Derives the pydantic models that FastAPI documents from the msgspec structs that the routes encode."""

from functools import cache, reduce
from operator import or_
from types import GenericAlias, NoneType, UnionType
from typing import Annotated, Any, get_args, get_origin

import msgspec
from msgspec import UNSET, Struct, UnsetType
from pydantic import BaseModel, Field, WithJsonSchema, create_model

from domain.diagnostics import Diagnostic


@cache
def derive_model(struct_type: type[Struct]) -> type[BaseModel]:
    """Return a model with the encoded fields of `struct_type`, and its name without the suffix "View".

    Only a field whose default is UNSET is optional, as every other field is always encoded.
    """
    name = "Message" if struct_type is Diagnostic else struct_type.__name__.removesuffix("View")
    fields: dict[str, Any] = {
        field.encode_name: (_derive_annotation(field.type), None if field.default is UNSET else ...)
        for field in msgspec.structs.fields(struct_type)
    }
    return create_model(name, **fields)


def _derive_annotation(annotation: Any) -> Any:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        base, meta = arguments
        schema = meta.extra_json_schema
        constraint = WithJsonSchema(schema) if schema else Field(description=meta.description)
        return Annotated[_derive_annotation(base), constraint]
    if origin is UnionType:
        return reduce(or_, map(_derive_annotation, arguments))
    if origin is list:
        return GenericAlias(list, _derive_annotation(arguments[0]))
    if isinstance(annotation, type) and issubclass(annotation, Struct):
        return derive_model(annotation)
    return NoneType if annotation is UnsetType else annotation

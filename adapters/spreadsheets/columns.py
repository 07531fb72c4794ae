"""The spreadsheet's columns. They are derived from the request model, so a new field gets its column.

`fiscalflow template` writes a file with every column. The column `invoice_time` gives the time of an
`invoice_date` that has none.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime, time
from decimal import Decimal
from typing import Annotated, Literal, get_args, get_origin

from pydantic import BaseModel

from domain.zatca.codes import EXEMPTIONS
from domain.zatca.request import InvoiceRequest

LINE_ITEMS = "line_items"

_VALUE_TYPES = (Decimal, datetime, date, bool)
# By default, the columns of a nested object start with its field's name.
_PREFIXES = {
    "buyer_address": "buyer_",
    "line_items": "",
    "line_items.charge": "line_charge_",
    "charges": "charge_",
    "prepayments": "prepayment_",
}
_NAMES = {
    "discount.amount": "discount",
    "line_items.name": "item_name",
    "line_items.alternate_name": "item_alternate_name",
    "line_items.discount": "line_discount",
}


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    list_field: str | None
    """The request's list to which each row adds an item, or None if the column has one value per invoice."""
    path: tuple[str, ...]
    """The field's path within that item, or within the request."""
    value_type: type
    choices: tuple[str, ...] = ()
    is_required: bool = False
    """Whether the object that has this field requires it."""
    default: object = None

    @property
    def is_tax_rate(self) -> bool:
        return self.path[-1] == "tax_rate"


def _iter_columns(
    model: type[BaseModel], prefix: str = "", parents: tuple[str, ...] = (), list_field: str | None = None
) -> Iterator[Column]:
    for name, field in model.model_fields.items():
        path = (*parents, name)
        dotted_path = ".".join(path)
        members = list(_iter_annotation_members(field.annotation))
        models = [member for member in members if isinstance(member, type) and issubclass(member, BaseModel)]
        if models:
            nested_prefix = _PREFIXES.get(dotted_path, f"{prefix}{name}_")
            yield from _iter_columns(models[0], nested_prefix, path, name if list in members else list_field)
            continue
        literals = tuple(member for member in members if isinstance(member, str))
        yield Column(
            name=_NAMES.get(dotted_path, prefix + name),
            list_field=list_field,
            path=path[1:] if list_field else path,
            value_type=next((value_type for value_type in _VALUE_TYPES if value_type in members), str),
            choices=tuple(EXEMPTIONS) if name == "exemption_code" else literals,
            is_required=field.is_required(),
            default=None if field.is_required() else field.default,
        )


def _iter_annotation_members(annotation: object) -> Iterator[object]:
    """Yield the classes, generic origins and literal values that `annotation` consists of."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        yield from arguments
    elif origin is Annotated:
        yield from _iter_annotation_members(arguments[0])
    else:
        yield origin or annotation
        for argument in arguments:
            yield from _iter_annotation_members(argument)


COLUMNS = {
    column.name: column
    # Many exports have the time of issue in a column of its own.
    for column in (*_iter_columns(InvoiceRequest), Column("invoice_time", None, ("invoice_time",), time))
}
REQUIRED_COLUMN_NAMES = ("invoice_number", "invoice_date", "item_name", "quantity", "unit_price", "tax_rate")
ERROR_COLUMN_NAME = "error"


def find_column(list_field: str | None, path: tuple[str, ...]) -> Column | None:
    """Return the column of the field at `path`. For an object, return its first required column."""
    matches = [
        column
        for column in COLUMNS.values()
        if path and column.list_field == list_field and column.path[: len(path)] == path
    ]
    # Several fields of the discount object are required, but a plain discount has only the amount.
    return min(matches, key=lambda column: (column.name != path[0], not column.is_required), default=None)

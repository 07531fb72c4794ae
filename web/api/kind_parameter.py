"""Validates a `kind` parameter, whose choices depend on the installation."""

from collections.abc import Collection

from domain.parsing import FieldError, MalformedRequestError


def validate_kind(kind: str | None, choices: Collection[str]) -> str | None:
    """Return `kind`. Raise MalformedRequestError unless it is None or one of `choices`."""
    if kind is not None and kind not in choices:
        message = f"Input should be one of {', '.join(map(repr, choices))}"
        raise MalformedRequestError(FieldError(("query", "kind"), message, "literal_error"))
    return kind

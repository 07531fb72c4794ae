"""Simulates a later release whose schema validation rejects requests that this release accepts."""

from domain import parsing
from domain.parsing import FieldError, MalformedRequestError
from domain.zatca import request


def reject_all_schemas(monkeypatch):
    def reject_value(model, value):
        raise MalformedRequestError(
            FieldError(("body", "items"), "A later release refuses this", "value_error")
        )

    monkeypatch.setattr(parsing, "validate_request", reject_value)
    # A restarted process has no parsed requests cached.
    request._parse_cache.clear()

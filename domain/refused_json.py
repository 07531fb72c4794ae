"""Decodes a request body that failed validation, so that it can be compared with a stored request."""

from domain.parsing import MalformedRequestError, read_json


def read_rejected_json(text: str, error: MalformedRequestError) -> object:
    """Decode `text`. Return None if `error` is a JSON error, as decoding would bypass the size limits."""
    if error.is_json_error:
        return None
    try:
        return read_json(text)
    except MalformedRequestError:
        return None

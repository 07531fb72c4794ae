"""Binds a document ID to log records, so that log calls need not pass it."""

import logging
from contextvars import ContextVar

_current_document_id: ContextVar[str | None] = ContextVar("document", default=None)


class bind_document_id:
    """Bind `document_id` to the block, to tasks that it creates and to any exception that it raises."""

    def __init__(self, document_id: str) -> None:
        self._document_id = document_id

    def __enter__(self) -> None:
        self._token = _current_document_id.set(self._document_id)

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        _current_document_id.reset(self._token)
        if error:
            vars(error).setdefault("document_id", self._document_id)


def get_document_id(record: logging.LogRecord) -> str | None:
    """Return the document ID of `record`. Call it in the context that logged, as a formatter does."""
    values = (*(record.exc_info or ()), *(record.args or ()))
    errors = (value for value in values if isinstance(value, BaseException))
    return _current_document_id.get() or next(
        filter(None, (vars(error).get("document_id") for error in errors)), None
    )

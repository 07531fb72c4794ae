"""Formats log records: JSON lines for a collector, text for a terminal."""

import json
import logging
import sys
from datetime import UTC, datetime
from typing import override

from domain.log_context import get_document_id


def configure_logging(level: int) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(TerminalFormatter() if sys.stderr.isatty() else JsonFormatter())
    logging.basicConfig(level=level, handlers=[handler])
    logging.captureWarnings(True)


class JsonFormatter(logging.Formatter):
    @override
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "document": get_document_id(record),
            "message": record.getMessage(),
            "exception": self.formatException(record.exc_info) if record.exc_info else None,
        }
        # ASCII only, because some collectors also break lines at U+0085 and U+2028.
        return json.dumps({name: value for name, value in fields.items() if value is not None})


class TerminalFormatter(logging.Formatter):
    """Indents continuation lines, so that text within a record cannot forge another record."""

    @override
    def format(self, record: logging.LogRecord) -> str:
        message, document_id = record.getMessage(), get_document_id(record)
        if document_id and document_id not in message:
            message = f"Document {document_id}: {message}"
        traceback_lines = self.formatException(record.exc_info).split("\n") if record.exc_info else []
        lines = [f"{self.formatTime(record)} {record.levelname} {message}", *traceback_lines]
        return "\n    ".join(map(_escape_unprintable, lines))


def _escape_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)

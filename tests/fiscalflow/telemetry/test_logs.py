"""Tests document IDs and escaping in log records."""

import io
import json
import logging

import pytest

from domain.log_context import bind_document_id
from domain.workflow.events import SubmissionPrepared
from fiscalflow.telemetry.log_format import JsonFormatter, TerminalFormatter
from tests.support.harness import match_commit_with
from tests.support.samples import make_standard_invoice

FORGED_TEXT = 'x\n2027-01-02 ERROR forged\r\x1b[2K\u2028\x85\u202e\ud800"}\n{"level": "ERROR"} قهوة'

pytestmark = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


@pytest.fixture
def get_log_records(caplog, store):
    caplog.handler.setFormatter(JsonFormatter())
    return lambda: [json.loads(line) for line in caplog.text.splitlines()]


async def test_a_record_has_the_document_id_even_if_its_message_does_not(harness, get_log_records):
    harness.zatca.inject("status", status=401, times=None)
    ids = [(await harness.post_invoice(make_standard_invoice(number)))["id"] for number in ("INV-1", "INV-2")]
    await harness.retry_invoice(ids[1])
    logging.getLogger("handlers").error("Afterwards")

    paused = [record for record in get_log_records() if record["message"].startswith("An account is paused")]
    assert [record["document"] for record in paused] == ids
    assert "document" not in get_log_records()[-1]


async def test_every_logger_of_an_error_records_its_document_id(harness, get_log_records):
    harness.store.streams.inject_fault("append_commit", match_commit_with(SubmissionPrepared))
    assert (await harness.post_invoice(make_standard_invoice())).status == 503
    id = (await harness.list_invoices())["invoices"][0]["id"]

    assert {record["logger"]: record["document"] for record in get_log_records()} == {
        "handlers.background_tasks": id,
        "web.common.errors": id,
    }


def log_forged_text(formatter):
    """Log to a separate logger, because pytest cannot pass a lone surrogate between its processes."""
    logger, handler = logging.Logger("handlers"), logging.StreamHandler(io.StringIO())
    handler.setFormatter(formatter)
    logger.addHandler(handler)
    with bind_document_id("the-id"):
        try:
            raise ValueError(FORGED_TEXT)
        except ValueError:
            logger.exception("Refused: %s", FORGED_TEXT)
    return handler.stream.getvalue().splitlines()


def test_text_cannot_forge_a_json_line(store):
    [record] = map(json.loads, log_forged_text(JsonFormatter()))

    assert (record["message"], record["document"]) == (f"Refused: {FORGED_TEXT}", "the-id")
    assert record["exception"].endswith(FORGED_TEXT)


def test_text_cannot_forge_a_line_on_a_terminal(store):
    first, *trace = log_forged_text(TerminalFormatter())

    assert "ERROR Document the-id: Refused: x\\n2027" in first
    assert first.endswith("قهوة")
    assert trace
    assert all(line.startswith("    ") and line.isprintable() for line in trace)
    assert first.isprintable()

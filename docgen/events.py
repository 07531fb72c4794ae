"""Renders the webhook events, and the events of a document's stream."""

from collections.abc import Iterator
from typing import get_args

from docgen.markdown import format_description
from docgen.models import render_models, render_struct_table
from docgen.source import read_class_docstring, read_module_details, render_section
from domain.diagnostics import Diagnostic
from domain.workflow.events import AuthorityResponse, BaseEvent, Content, Event, get_event_type


def render_events() -> Iterator[str]:
    yield "## Webhook events"
    yield read_module_details("projections/kinds/webhook.py")
    yield render_section("Webhook events", "Event", "Sent when")
    yield read_module_details("adapters/webhook_route.py")
    yield "## Stream events"
    yield read_module_details("domain/workflow/events.py")
    for event in get_args(Event):
        yield f"### {get_event_type(event)}"
        yield format_description(read_class_docstring(event))
        yield render_struct_table(event, BaseEvent.__struct_fields__)
    yield "## Objects in stream events"
    yield from render_models(Content, AuthorityResponse, Diagnostic)

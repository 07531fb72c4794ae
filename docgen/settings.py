"""Renders the settings of a host, of Azure and of the edge agent."""

import re
from collections.abc import Iterator

from docgen.markdown import format_code, format_description, format_table
from docgen.models import render_model_table
from docgen.source import read_class_docstring, read_file, read_module_details
from edge_agent.register import RegisterSettings
from edge_agent.settings import EdgeSettings
from fiscalflow.runtime.azure import AzureSettings
from fiscalflow.runtime.settings import Settings

_BICEP_PARAMETER = re.compile(
    r"^(?:@description\('(.*)'\)\n)?(?:@.*\n)*param (\w+) (\w+)(?: = (.*))?", re.MULTILINE
)


def render_settings() -> Iterator[str]:
    yield read_module_details("adapters/settings_file.py")
    for title, model, excluded_names in (
        ("Host", Settings, ()),
        ("Azure", AzureSettings, Settings.model_fields),
        ("Edge agent", EdgeSettings, ("driver",)),
        ("Shtrih driver", RegisterSettings, ()),
    ):
        yield f"## {title}"
        yield format_description(read_class_docstring(model))
        yield render_model_table(model, "Setting", excluded_names)
    yield "## Azure deployment parameters"
    yield "The parameters of `infra/main.bicep`."
    yield format_table(
        ("Parameter", "Type", "Default", "Description"),
        [
            (
                format_code(name),
                type_name,
                format_code(default) if default else "required",
                format_description(description.replace("\\'", "'")),
            )
            for description, name, type_name, default in _BICEP_PARAMETER.findall(
                read_file("infra/main.bicep")
            )
        ],
    )

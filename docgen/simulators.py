"""Renders the simulators' control routes and faults."""

import re
from collections.abc import Iterator
from contextlib import closing
from enum import StrEnum

from docgen.markdown import format_code, format_description, format_table
from docgen.models import render_model_table, render_struct_table
from docgen.source import read_attribute_docstrings, read_class_docstring, read_module_details, read_section
from simulators.authorities import Authorities
from simulators.authority import Authority
from simulators.faults import TRANSPORT_KINDS, Fault
from simulators.register import RegisterSimulator
from simulators.register import faults as register_faults
from simulators.web_requests import TaskFault, TaskFaultKind, WebRequestsSimulator

_AUTHORITY_PATH = re.compile(r"/control/\w+/(ledger|calls|faults)")


def render_simulators() -> Iterator[str]:
    with closing(Authorities(seed=0)) as authorities:
        yield from _render_authorities(authorities)
    for title, simulator, fault, kinds in (
        ("Shtrih register", RegisterSimulator, register_faults.Fault, register_faults.RegisterFaultKind),
        ("ATOL register", WebRequestsSimulator, TaskFault, TaskFaultKind),
    ):
        yield f"## {title}"
        yield format_description(read_class_docstring(simulator))
        yield f"`{fault.__name__}`: {format_description(read_class_docstring(fault))}"
        yield render_struct_table(fault, ("kind",))
        yield _render_enum(kinds)


def _render_authorities(authorities: Authorities) -> Iterator[str]:
    services: tuple[tuple[str, Authority, str], ...] = (
        ("ZATCA", authorities.zatca, "simulators/zatca/service.py"),
        ("ATOL Online", authorities.atol, "simulators/atol/service.py"),
        ("First OFD", authorities.ofd, "simulators/ofd.py"),
    )
    yield read_module_details("simulators/authorities.py")
    yield "## Control routes"
    yield read_module_details("simulators/control.py")
    routes = dict.fromkeys(
        format_code(f"{method} {_AUTHORITY_PATH.sub(r'/control/NAME/\1', path)}")
        for path, methods in authorities._routes.items()
        for method in methods
    )
    descriptions = dict(read_section("Control routes"))
    yield format_table(
        ("Route", "Description"), [(route, format_description(descriptions.get(route))) for route in routes]
    )
    yield "## Faults"
    yield read_module_details("simulators/faults.py")
    yield _render_faults("Faults", dict(TRANSPORT_KINDS))
    yield render_model_table(Fault, "Option")
    for title, authority, module_path in services:
        yield f"## {title}"
        yield read_module_details(module_path)
        options_by_kind = authority._faults._options_by_kind.items()
        yield _render_faults(
            f"{title} faults",
            {kind: options for kind, options in options_by_kind if kind not in TRANSPORT_KINDS},
        )


def _render_faults(section_title: str, options_by_kind: dict[str, tuple[str, ...]]) -> str:
    descriptions = dict(read_section(section_title))
    return format_table(
        ("Fault", "Options", "Effect"),
        [
            (
                format_code(kind),
                format_code(*options),
                format_description(descriptions.get(format_code(kind))),
            )
            for kind, options in options_by_kind.items()
        ],
    )


def _render_enum(kinds: type[StrEnum]) -> str:
    docstrings = read_attribute_docstrings(kinds)
    return format_table(
        (format_code(kinds.__name__), "Effect"),
        [(format_code(kind.name), format_description(docstrings.get(kind.name))) for kind in kinds],
    )

"""Reads the descriptions that exist only in source files.

A *section* is a paragraph of a module's docstring that describes codes, which are plain strings in the code:

    Invoice errors:
    - `BR-KSA-04`: The date is after today in Riyadh.
"""

import ast
import inspect
import re
import tomllib
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path

from docgen.markdown import format_description, format_table

PROJECT_ROOT = Path(__file__).parent.parent

_SECTION = re.compile(r"^([\w ]+):\n((?:(?:- `|  ).*\n?)+)", re.MULTILINE)
_SECTION_ITEM = re.compile(r"^- (`.+?`): (.*(?:\n  .*)*)", re.MULTILINE)


@cache
def read_file(path: str | Path) -> str:
    return (PROJECT_ROOT / path).read_text(encoding="utf-8")


@cache
def parse_file(path: str | Path) -> ast.Module:
    return ast.parse(read_file(path))


@cache
def list_source_files() -> list[Path]:
    """Return the Python files of the wheel."""
    build = tomllib.loads(read_file("pyproject.toml"))["tool"]["hatch"]["build"]
    return sorted(
        path
        for package in build["targets"]["wheel"]["packages"]
        for path in (PROJECT_ROOT / package).rglob("*.py")
        if "node_modules" not in path.parts
    )


def read_module_details(path: str) -> str:
    """Return a module's docstring without its sections and its summary, which is for developers."""
    details = (ast.get_docstring(parse_file(path)) or "").partition("\n\n")[2]
    return format_description(_SECTION.sub("", details))


def read_class_docstring(cls: type) -> str:
    """Return the docstring of `cls` itself, not an inherited one."""
    return inspect.cleandoc(vars(cls).get("__doc__") or "")


def read_attribute_docstrings(cls: type) -> dict[str, str]:
    """Return the string that follows each assignment in the body of `cls` or of one of its bases."""
    docstrings: dict[str, str] = {}
    for base in reversed(cls.__mro__):
        path = PROJECT_ROOT / f"{base.__module__.replace('.', '/')}.py"
        for node in parse_file(path).body if path.exists() else ():
            if isinstance(node, ast.ClassDef) and node.name == base.__name__:
                docstrings |= dict(_iter_attribute_docstrings(node))
    return docstrings


def _iter_attribute_docstrings(node: ast.ClassDef) -> Iterator[tuple[str, str]]:
    for statements in pairwise(node.body):
        match statements:
            case (
                ast.AnnAssign(ast.Name(name)) | ast.Assign([ast.Name(name)]),
                ast.Expr(ast.Constant(str(text))),
            ):
                yield name, inspect.cleandoc(text)


def read_section(title: str) -> list[tuple[str, str]]:
    """Return the names, in backticks, and the descriptions in every module's section `title`."""
    return sorted(
        item
        for path in list_source_files()
        if f"\n{title}:\n" in read_file(path)
        for section_title, body in _SECTION.findall(ast.get_docstring(parse_file(path)) or "")
        if section_title == title
        for item in _SECTION_ITEM.findall(body)
    )


def render_section(title: str, name_title: str = "Code", text_title: str = "Cause") -> str:
    return format_table((name_title, text_title), read_section(title)) or format_description(None)

"""Runs typst on the bundled templates and fonts."""

__lazy_modules__ = ["typst"]

from functools import cache
from pathlib import Path
from typing import Any

import typst

_TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"
_FONT_DIRECTORY = Path(__file__).parent / "fonts"
_CACHE_MAX_AGE = 10


def compile_template(name: str, *, is_large: bool = False, **options: Any) -> bytes:
    """Compile `templates/NAME.typ`, with `options` as for `typst.compile`.

    If `is_large`, the layouts that typst memoizes are freed before and after. Otherwise ten long invoices
    would stay in memory at once.
    """
    arguments: dict[str, Any] = {"font_paths": _load_fonts(), "root": _TEMPLATE_DIRECTORY} | options
    sources: Any = {"main.typ": _read_template(name), "common.typ": _read_template("common")}
    if is_large:
        _clear_cache()
    output = typst.compile(sources, output=None, **arguments)
    if is_large:
        _clear_cache()
    return output


def _clear_cache() -> None:
    # The bindings have no call for this, but evict what the last ten compilations did not use.
    for _ in range(_CACHE_MAX_AGE + 1):
        typst.compile(b"", font_paths=_load_fonts(), root=_TEMPLATE_DIRECTORY)  # type: ignore[type-var]


@cache
def _load_fonts() -> typst.Fonts:
    # The fonts that are embedded in typst supply arrows and mathematical symbols.
    return typst.Fonts(include_system_fonts=False, font_paths=[_FONT_DIRECTORY])


@cache
def _read_template(name: str) -> bytes:
    return (_TEMPLATE_DIRECTORY / f"{name}.typ").read_bytes()

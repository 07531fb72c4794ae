"""Keeps the modules that the edge agent's libraries import, and that it rarely uses, out of its memory."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

# Like the standard library, these have no side effect on import.
_DEFERRED_MODULES = (
    "adapters.transport.http_transport",
    "anyio",
    "cryptography.hazmat.primitives.serialization.ssh",
    "dotenv",
    "edge_agent.register.",
    "prometheus_client.exposition",
    "segno",
    "stdnum",
    "uvicorn.supervisors",
)


@contextmanager
def defer_optional_imports() -> Iterator[None]:
    """Make such imports lazy in the modules that the block loads. It saves 7 MB, but not on Python 3.14."""
    if sys.version_info >= (3, 15):
        mode, import_filter = sys.get_lazy_imports(), sys.get_lazy_imports_filter()
        sys.set_lazy_imports_filter(_is_deferred)
        sys.set_lazy_imports("all")
        try:
            yield
        finally:
            sys.set_lazy_imports(mode)
            sys.set_lazy_imports_filter(import_filter)
    else:
        yield


def _is_deferred(importer: str | None, name: str, _: object) -> bool:
    return (
        name.partition(".")[0] in sys.stdlib_module_names
        or name.startswith(_DEFERRED_MODULES)
        # The filter also decides on the imports that a module itself declares to be lazy.
        or name in getattr(sys.modules.get(importer or ""), "__lazy_modules__", ())
    )

"""Collects the errors and warnings from validating an invoice."""

from msgspec import Struct

from domain.diagnostics import Diagnostic
from domain.zatca.amounts import Totals

MAX_DIAGNOSTICS = 50


class ValidationResult(Struct):
    """An invoice without `errors` can be signed. Each list keeps its first MAX_DIAGNOSTICS items."""

    totals: Totals
    errors: list[Diagnostic] = []
    warnings: list[Diagnostic] = []

    def add_error(self, code: str, message: str, field: str | None) -> None:
        if len(self.errors) < MAX_DIAGNOSTICS:
            self.errors.append(Diagnostic(code, message, field))

    def add_warning(self, code: str, message: str, field: str | None) -> None:
        if len(self.warnings) < MAX_DIAGNOSTICS:
            self.warnings.append(Diagnostic(code, message, field))

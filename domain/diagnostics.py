"""The coded errors and warnings that are reported for a document."""

from msgspec import Struct


class Diagnostic(Struct, frozen=True):
    """An error or warning about a document, from local validation or from an authority."""

    code: str
    """A stable code, such as `BR-KSA-84`."""
    message: str
    """The cause, for a person."""
    field: str | None = None
    """The path of the request's field, such as `line_items.0.tax_rate`."""

"""The error that the API, the console and the CLI report for an invoice that has no PDF."""


class NotPrintableError(Exception):
    """The message is a clause that completes "Invoice NUMBER has no PDF: "."""

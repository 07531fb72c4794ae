"""Exceptions that every layer shares."""


class CommandError(Exception):
    """A command cannot continue. The message states the remedy, and is shown without a traceback."""


class ConcurrencyError(Exception):
    """An optimistic write lost to another writer, or a read was stale. Reload and retry."""


class DocumentExistsError(Exception):
    """A draft could not be stored, because a document has its ID."""


class ServiceUnavailableError(Exception):
    """A call to a store or the topic failed. A write may or may not have been applied."""


class CorruptStreamError(ServiceUnavailableError, ValueError):
    """A stored commit fails its checksum, so nothing may be decided or sent from its document."""

    def __init__(self, id: str, version: int) -> None:
        super().__init__(f"Commit {version} of document {id} is damaged. Run `fiscalflow verify`.")


class QuotaExceededError(ServiceUnavailableError):
    """A client is over a limit that the message names. It may send the request again later."""

    def __init__(self, message: str, retry_after_seconds: int = 1) -> None:
        super().__init__(message)
        self.retry_after_seconds = retry_after_seconds

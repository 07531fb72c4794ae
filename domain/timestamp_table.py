"""The interface of a limiter's state, which a host's worker processes share."""

from typing import Protocol


class TimestampTable(Protocol):
    """Maps keys to times in seconds. A dict is one. A shared table may discard its oldest entries."""

    def get(self, key: str, default: float, /) -> float: ...

    def __setitem__(self, key: str, seconds: float, /) -> None: ...

"""Locks a data directory for one program."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import lock_descriptor

from domain.errors import CommandError

POLL_INTERVAL_SECONDS = 0.02


@contextmanager
def lock_directory(directory: Path, program: str = "server", timeout_seconds: float = 0) -> Iterator[int]:
    """Lock `directory`, and yield the lock's descriptor.

    The operating system releases the lock once this process and all that inherit it have closed it or died.
    """
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Read-only, as a command under sudo may have created the file.
    with os.fdopen(os.open(directory / f"{program}.lock", os.O_RDONLY | os.O_CREAT, 0o644), "rb") as file:
        deadline = time.monotonic() + timeout_seconds
        while not lock_descriptor(file.fileno(), blocking=False):
            if time.monotonic() >= deadline:
                raise CommandError(
                    f"Another {program} is using {directory}. Stop it, or give another --data."
                )
            time.sleep(POLL_INTERVAL_SECONDS)
        yield file.fileno()

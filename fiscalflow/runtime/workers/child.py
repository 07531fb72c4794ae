"""The entry point of a child worker. Its arguments are those of `child_server.run_child`."""

import os
import sys
from contextlib import suppress
from threading import Thread


def _exit_with_parent() -> None:
    """Wait for standard input to close. A thread does so, as the main one may be busy."""
    try:
        os.read(0, 1)
    finally:
        os._exit(1)


if __name__ == "__main__":
    # The imports take a second, during which an orphan would hold the directory lock.
    Thread(target=_exit_with_parent, daemon=True).start()
    with suppress(KeyboardInterrupt):
        from fiscalflow.runtime.workers.child_server import run_child

        sys.exit(run_child(*map(int, sys.argv[1:])))

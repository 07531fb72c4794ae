"""Chooses the number of worker processes."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from domain.errors import CommandError

MAX_DEFAULT_WORKERS = 4
"""SQLite has one writer, which about this many workers saturate."""
BYTES_PER_WORKER = 256 * 1024 * 1024

CGROUP_ROOT, CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def resolve_worker_count(configured_count: int | None) -> int:
    """Return `configured_count` or, by default on Linux, one worker for each usable core."""
    if configured_count is None:
        return _calculate_default_count() if sys.platform.startswith("linux") else 1
    if configured_count > 1 and os.name != "posix":
        raise CommandError(f"workers is {configured_count}, but Windows supports only 1.")
    return configured_count


def _calculate_default_count() -> int:
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [MAX_DEFAULT_WORKERS, os.process_cpu_count() or 1, memory_bytes // BYTES_PER_WORKER]
    # The core count and the memory size ignore the limits of a container or a systemd unit.
    for directory in _list_cgroup_directories():
        with suppress(OSError, ValueError):  # The file is absent, or says "max".
            quota, period = map(int, (directory / "cpu.max").read_text().split())
            limits.append(round(quota / period))
        with suppress(OSError, ValueError):
            limits.append(int((directory / "memory.max").read_text()) // BYTES_PER_WORKER)
    return max(1, min(limits))


def _list_cgroup_directories() -> list[Path]:
    """Return the directories of this process's version 2 cgroup and of its ancestors."""
    try:
        cgroup = Path(CGROUP_MEMBERSHIP.read_text().partition("0::/")[2].strip())
    except OSError:
        return []
    return [CGROUP_ROOT / path for path in (cgroup, *cgroup.parents)]

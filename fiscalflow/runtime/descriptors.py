"""Divides the process's file descriptors, so that clients cannot take those that its own work needs."""

import sys
from contextlib import suppress

PREFERRED_LIMIT = 16_384
MAX_CONNECTIONS = 4096

if sys.platform == "win32":

    def raise_descriptor_limit() -> None:
        """Windows has no such limit on sockets."""

    def _get_descriptor_limit() -> int:
        return PREFERRED_LIMIT

else:
    import resource

    def raise_descriptor_limit() -> None:
        """Raise the soft limit, which is often 1,024, as far as is useful and allowed."""
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        if _cap_limit(soft_limit) < _cap_limit(hard_limit):
            with suppress(ValueError):  # macOS may allow less than its hard limit.
                resource.setrlimit(resource.RLIMIT_NOFILE, (_cap_limit(hard_limit), hard_limit))

    def _get_descriptor_limit() -> int:
        return _cap_limit(resource.getrlimit(resource.RLIMIT_NOFILE)[0])

    def _cap_limit(limit: int) -> int:
        return PREFERRED_LIMIT if limit == resource.RLIM_INFINITY else min(limit, PREFERRED_LIMIT)


def calculate_max_connections() -> int:
    return min(MAX_CONNECTIONS, _get_descriptor_limit() // 2)


def calculate_max_calls(preferred_count: int) -> int:
    return min(preferred_count, _get_descriptor_limit() // 4)

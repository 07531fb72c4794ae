"""Divides a fixed capacity between keys, such as tenants, so that no key can exhaust it."""

from collections.abc import Hashable

QuotaKeys = tuple[Hashable, ...]


class Quota:
    """A key may acquire more only while it holds less than is free.

    One key therefore gets at most half of `capacity`, and the last unit goes to a key that holds none.
    With nested keys, such as (tenant, destination), their mean usage counts: one destination gets at most
    half, and all destinations of one tenant at most two thirds.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = self._free = capacity
        self._usage: dict[Hashable, int] = {}

    def try_acquire(self, keys: QuotaKeys, amount: int = 1) -> bool:
        usage, total_usage = self._usage, 0
        for key in keys:
            total_usage += usage.get(key, 0)
        if total_usage > (self._free - amount) * len(keys):
            return False
        self._free -= amount
        for key in keys:
            usage[key] = usage.get(key, 0) + amount
        return True

    def release(self, keys: QuotaKeys, amount: int = 1) -> None:
        self._free += amount
        for key in keys:
            if remaining := self._usage.pop(key) - amount:
                self._usage[key] = remaining

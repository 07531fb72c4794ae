"""A registry of the partitions in use. Neither store can list its partitions without a full scan."""

from handlers.ports import KeyValueStore


class PartitionRegistry:
    def __init__(self, records: KeyValueStore, kind: str) -> None:
        self._records = records
        self._kind = kind
        self._registered: set[str] = set()

    async def register_partition(self, name: str) -> None:
        """Register `name`. Call it before every write to the partition; repeated calls are cached."""
        if name not in self._registered:
            await self._records.put_record(self._kind, name, name.encode())
            self._registered.add(name)

    async def list_names(self, prefix: str = "") -> list[str]:
        """Return the partition names that start with `prefix`, sorted."""
        return [name.decode() for name in await self._records.scan_records(self._kind, prefix)]

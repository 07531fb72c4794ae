"""The memory that a host's worker processes share.

It has no lock, so a killed or suspended worker cannot block the others. Every field is one aligned word.
If two workers update a timestamp in the same microsecond, one request goes uncounted.
"""

import mmap
from functools import lru_cache
from hashlib import blake2b

BUCKET_COUNT, BUCKET_ENTRIES = 2048, 8
_TABLE_COUNT = 4
_WORD_BYTES = 8
_TABLE_BYTES = 2 * BUCKET_COUNT * BUCKET_ENTRIES * _WORD_BYTES


class SharedTable:
    """A `TimestampTable` of a fixed size. In a full bucket, a new key replaces the oldest timestamp."""

    def __init__(self, memory: memoryview) -> None:
        middle = len(memory) // 2
        self._hashes, self._timestamps = memory[:middle].cast("Q"), memory[middle:].cast("d")

    def get(self, key: str, default: float, /) -> float:
        index = self._find_entry(*_hash_key(key))
        return default if index is None else self._timestamps[index]

    def __setitem__(self, key: str, seconds: float, /) -> None:
        key_hash, bucket = _hash_key(key)
        if (index := self._find_entry(key_hash, bucket)) is None:
            index = min(bucket, key=self._timestamps.__getitem__)
        self._timestamps[index] = seconds
        self._hashes[index] = key_hash

    def _find_entry(self, key_hash: int, bucket: range) -> int | None:
        for index in bucket:
            if self._hashes[index] == key_hash:
                return index
        return None


@lru_cache(maxsize=4096)
def _hash_key(key: str) -> tuple[int, range]:
    """Return the hash of `key` and its bucket. The built-in `hash` differs between processes."""
    key_hash = int.from_bytes(blake2b(key.encode(), digest_size=_WORD_BYTES).digest())
    first_index = key_hash % BUCKET_COUNT * BUCKET_ENTRIES
    return key_hash, range(first_index, first_index + BUCKET_ENTRIES)


def calculate_shared_bytes(worker_count: int) -> int:
    return _TABLE_COUNT * _TABLE_BYTES + 2 * worker_count * _WORD_BYTES


class SharedState:
    def __init__(self, worker_count: int, descriptor: int = -1) -> None:
        """Map the file `descriptor`, which has `calculate_shared_bytes` bytes, or by default new memory."""
        self.worker_count = worker_count
        memory = memoryview(mmap.mmap(descriptor, calculate_shared_bytes(worker_count)))
        self.request_times, self.poll_times, self.write_times, self.outage_times = (
            SharedTable(memory[index * _TABLE_BYTES : (index + 1) * _TABLE_BYTES])
            for index in range(_TABLE_COUNT)
        )
        words = memory[_TABLE_COUNT * _TABLE_BYTES :].cast("Q")
        self._worker_ids = words[:worker_count]
        self.closed_connection_counts = words[worker_count:]
        """By worker index. Only that worker writes its count."""

    def register_worker(self, index: int, worker_id: str) -> None:
        """Call it before the worker starts a delivery. `worker_id` has 16 hexadecimal digits."""
        self._worker_ids[index] = int(worker_id, 16)

    def unregister_worker(self, index: int) -> bool:
        """Call it only after the worker's process has exited. Return whether it was registered."""
        worker_id, self._worker_ids[index] = self._worker_ids[index], 0
        return worker_id != 0

    def is_worker_dead(self, worker_id: str) -> bool:
        return all(worker_id != f"{live_id:016x}" for live_id in self._worker_ids)

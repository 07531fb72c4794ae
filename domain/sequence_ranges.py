"""Sets of received sequence numbers, stored as sorted inclusive ranges."""

from collections.abc import Iterable

Ranges = list[tuple[int, int]]


def add_to_ranges(ranges: Ranges, numbers: Iterable[int]) -> Ranges:
    merged: Ranges = []
    for first, last in sorted([*ranges, *((number, number) for number in numbers)]):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(last, merged[-1][1])
        else:
            merged.append((first, last))
    return merged


def find_gaps(ranges: Ranges, last_sequence: int) -> Ranges:
    """Return the ranges of numbers from 1 to `last_sequence` that are not in `ranges`."""
    starts = [1, *(last + 1 for _, last in ranges)]
    ends = [*(min(first - 1, last_sequence) for first, _ in ranges), last_sequence]
    return [(start, end) for start, end in zip(starts, ends, strict=True) if start <= end]

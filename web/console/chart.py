"""Calculates the geometry of the overview's stacked bars, in percent of the chart's size."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from services.queries.overview import ActivityBucket

SERIES = ("accepted", "recovered", "pending", "failed")
MIN_SEGMENT_HEIGHT_PERCENT = 2


@dataclass(frozen=True)
class Chart:
    buckets: list[ActivityBucket]

    @property
    def axis_max(self) -> int:
        """The top of the y-axis: an even, round number that no bucket exceeds."""
        max_received = max(bucket.received for bucket in self.buckets)
        steps: Iterator[int] = (step * 10**power for power in count() for step in (10, 20, 30, 40, 60, 80))
        return next(step for step in steps if step >= max_received)

    @property
    def totals(self) -> dict[str, int]:
        return {series: sum(getattr(bucket, series) for bucket in self.buckets) for series in SERIES}

    def iter_segments(self, bucket: ActivityBucket) -> Iterator[tuple[str, float, float]]:
        """Yield each segment's series, top and height. A minimum height keeps small counts visible."""
        top, scale = 100.0, 100 / self.axis_max
        for series in SERIES:
            if document_count := getattr(bucket, series):
                height = max(MIN_SEGMENT_HEIGHT_PERCENT, document_count * scale)
                top -= height
                yield series, round(top, 2), round(height, 2)

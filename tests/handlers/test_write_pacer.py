"""Large writes leave time for small ones, and are not delayed when there are none."""

import asyncio

import pytest

from fiscalflow.runtime.shared_state import SharedState
from handlers.write_pacer import MIN_PACED_LENGTH, WritePacer
from tests.simulation.loop import VirtualLoop


@pytest.mark.parametrize(
    ("has_small_write", "expected_times"), [(True, [0, 0.4, 0.8]), (False, [0, 0.1, 0.2])]
)
def test_large_writes_pause_only_beside_small_ones(has_small_write, expected_times):
    pacer = WritePacer()

    async def write_document(request_length):
        async with pacer.pace_write("tenant", request_length):
            start_time = asyncio.get_running_loop().time()
            await asyncio.sleep(0.1)
        return start_time

    async def write_documents():
        lengths = [MIN_PACED_LENGTH] * 3 + [100] * has_small_write
        return await asyncio.gather(*map(write_document, lengths))

    start_times = asyncio.run(write_documents(), loop_factory=VirtualLoop)
    assert start_times == pytest.approx(expected_times + [0] * has_small_write)


def test_large_writes_pause_for_the_small_ones_of_another_worker():
    write_times = SharedState(2).write_times
    large_pacer, small_pacer = WritePacer(write_times, 2), WritePacer(write_times, 2)

    async def time_second_large_write():
        small_pacer.pace_write("other", 100)
        for _ in range(2):
            async with large_pacer.pace_write("tenant", MIN_PACED_LENGTH):
                start_time = asyncio.get_running_loop().time()
                await asyncio.sleep(0.1)
        return start_time

    assert asyncio.run(time_second_large_write(), loop_factory=VirtualLoop) == pytest.approx(0.8)

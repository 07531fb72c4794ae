"""No order of cancellations, timeouts and releases leaks a slot of a FairLimiter or exceeds its capacity."""

import asyncio
from random import Random

import pytest

from handlers.fair_limiter import FairLimiter

CAPACITY = 4


@pytest.mark.parametrize("seed", range(5))
async def test_every_slot_is_free_after_cancellations_and_timeouts(seed):
    limiter, random, holder_count = FairLimiter(CAPACITY), Random(seed), 0

    async def hold_slot(keys, timeout_seconds):
        nonlocal holder_count
        if await limiter.acquire(keys, timeout_seconds):
            holder_count += 1
            try:
                assert holder_count <= CAPACITY
                await asyncio.sleep(0)
            finally:
                holder_count -= 1
                limiter.release(keys)

    tasks = []
    for _ in range(300):
        for _ in range(3):
            keys = (random.choice("ab"), random.choice("xyz"))
            tasks.append(asyncio.create_task(hold_slot(keys, random.choice([0, None]))))
        random.choice(tasks[-12:]).cancel()
        await asyncio.sleep(0)
    async with asyncio.timeout(30):
        results = await asyncio.gather(*tasks, return_exceptions=True)

    assert {type(result) for result in results} == {type(None), asyncio.CancelledError}
    acquisitions = [await limiter.acquire((tenant,), 0) for tenant in range(CAPACITY + 1)]
    assert acquisitions == [True] * CAPACITY + [False]

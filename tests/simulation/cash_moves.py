"""A cashier who deposits and withdraws cash, and the check that each move is recorded once."""

import asyncio
from collections import Counter

from edge_agent.storage.cash_queue import CashQueue, CashState
from tests.simulation.checks import check_invariant
from tests.simulation.clients import call_api
from tests.simulation.loop import start_detached_task

_MAX_ATTEMPTS = 8


class SimulatedCashier:
    """Each move has its own amount, which identifies it in the register's ledger."""

    def __init__(self, harness, shop):
        self._harness, self._shop = harness, shop
        self._kopecks_by_key, self._acknowledged_keys = {}, set()

    def start_moves(self):
        rng = self._harness.scheduler.rng
        for roubles in range(1, rng.choice((1, 2, 3))):
            key = f"cash-{roubles}"
            self._kopecks_by_key[key] = rng.choice((100, -100)) * roubles
            start_detached_task(self._send_until_final(key, rng.uniform(0, 150)))

    def has_unfinished_moves(self):
        """Check the moves against the ledgers, and return whether one is still buffered."""
        registers, has_unfinished = self._shop.registers, False
        ledger = Counter(amount for it in registers for amount in it.machine.memory.cash_movements)
        for key, kopecks in self._kopecks_by_key.items():
            buffered, count = CashQueue(self._shop.buffer).find_by_key(key), ledger[kopecks]
            state = buffered and buffered.state
            check_invariant(count <= 1, "doubled", f"{buffered} was recorded {count} times")
            check_invariant(buffered or key not in self._acknowledged_keys, "lost", key)
            check_invariant(state != CashState.UNKNOWN or len(registers) > 1, "needless doubt", buffered)
            if state not in (CashState.BUFFERED, CashState.UNKNOWN):
                is_consistent = count == (state == CashState.RECORDED)
                check_invariant(is_consistent, "wrong verdict", f"{buffered} was recorded {count} times")
            has_unfinished |= state == CashState.BUFFERED
        return has_unfinished

    async def _send_until_final(self, key, delay_seconds):
        kopecks, shop = self._kopecks_by_key[key], self._shop
        path, body = f"/v1/kkt/cash_{'in' if kopecks > 0 else 'out'}", {"amount": abs(kopecks) // 100}
        for _ in range(_MAX_ATTEMPTS):
            await asyncio.sleep(delay_seconds)
            status, _ = await call_api(
                self._harness, shop, shop.tenant, "POST", path, body, {"Idempotency-Key": key}
            )
            if status in (200, 202, 409):
                self._acknowledged_keys.add(key)
            if status in (200, 409):
                return
            delay_seconds = 15

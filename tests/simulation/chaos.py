"""The simulation's only source of randomness: schedules faults and records the trace."""

import asyncio
from bisect import bisect
from collections import Counter
from datetime import timedelta
from itertools import accumulate, chain
from random import Random

from simulators.register import RegisterFaultKind
from tests.simulation.loop import CURRENT_PROCESS
from tests.simulation.scenarios import get_scenario

SECONDS_PER_HOUR = 3600

# For each injection point, the mean probability of each fault.
FAULT_RATES = {
    "before a read": {"read fails": 0.03, "worker stalls": 0.015},
    "before a write": {"crash before a write": 0.012, "write fails": 0.04, "worker stalls": 0.04},
    "after a write": {
        "crash after a write": 0.012,
        "write applied but reported as failed": 0.05,
        "worker stalls": 0.04,
    },
    "disk": {
        "crash before a commit": 0.008,
        "crash after a commit": 0.008,
        "disk full": 0.03,
        "commit applied but reported as failed": 0.03,
    },
    "azure read": {"stale read": 0.3, "Azure throttles": 0.05},
    "table read": {"Azure throttles": 0.05},
    "azure write": {
        "Azure throttles": 0.05,
        "Azure's response lost": 0.15,
        "Azure's write applied late": 0.04,
        "crash inside an Azure write": 0.005,
    },
    "notification": {
        "notification lost": 0.15,
        "notification duplicated": 0.2,
        "notification late": 0.2,
        "publish fails": 0.08,
    },
    "call": {
        "crash before a call": 0.02,
        "crash after a call": 0.03,
        "connection refused": 0.08,
        "request lost": 0.06,
        "request arrives late": 0.06,
        "response lost": 0.2,
        "response slow": 0.1,
    },
    "user's call": {"request arrives late": 0.1, "response lost": 0.2},
    "authority": {
        "throttled": 0.08,
        "gateway error": 0.08,
        "credentials refused": 0.04,
        "unexpected proxy response": 0.08,
    },
    "new invoice": {"ZATCA rejects": 0.12},
    "zatca": {"ZATCA finds it too large": 0.04},
    "clearance": {"clearance switched off": 0.1},
    "atol": {"ATOL's queue times out": 0.1, "ATOL refuses": 0.08, "ATOL's register fails": 0.2},
    "ofd": {"OFD lags": 0.3},
    "cloud's clock": {"clock jumps": 0.03},
    "append": {"operator action": 0.2},
    "command": {f"register: {fault_kind}": 0.001 for fault_kind in RegisterFaultKind},
    "close": {f"register: {fault_kind}": 0.04 for fault_kind in RegisterFaultKind},
    "shop": {"paper out": 0.15, "power cut": 0.1, "register unplugged": 0.1},
    "shop's clock": {"clock jumps": 0.15},
    "shop's buffer": {
        "shop's buffer lost": 0.1,
        "shop's buffer rolled back": 0.1,
        "shop's buffer rolled back with its checkpoint": 0.05,
    },
    "edge unit's buffer": {"edge unit's buffer lost": 0.15, "edge unit's buffer rolled back": 0.2},
    "arrivals": {"arrival records lost": 0.05},
    "signing": {"crash before the close": 0.08, "crash after the close": 0.12},
    "new sale": {"poison receipt": 0.15, "proxy blocks a receipt": 0.08},
    "doubt": {"fiscal drive replaced": 0.25},
}
HOST_LOSSES = ("host's database lost", "host's database rolled back")
COSMOS_LOSSES = ("Cosmos DB lost", "Cosmos DB rolled back")
TABLE_LOSSES = ("Table Storage lost", "Table Storage rolled back")
LOSSES = (
    *HOST_LOSSES,
    *COSMOS_LOSSES,
    *TABLE_LOSSES,
    *FAULT_RATES["shop's buffer"],
    *FAULT_RATES["edge unit's buffer"],
    *(
        f"{clock} {direction} by days"
        for clock in ("cloud's clock", "shop's clock")
        for direction in ("ahead", "behind")
    ),
)
"""The faults that lose state: a store's or the time."""
FAULTS = {*chain(*FAULT_RATES.values()), *LOSSES, "outage", "tenant partitioned"}


class FaultScheduler:
    def __init__(self, seed):
        self.rng, self.scenario = Random(seed), get_scenario(seed)
        self.loop = asyncio.get_running_loop()
        self.is_injecting = True
        self.fault_counts, self.branch_counts, self.trace = Counter(), Counter(), []
        self.outage_interval = (0, 0)
        self.last_delay_end = 0
        self._stopped_at = 0
        # Each seed disables some faults and doubles others, so that no fault always masks another.
        rates = {
            injection_point: {
                fault: rate * self.rng.choice((0, 0.5, 1, 1, 2)) for fault, rate in faults.items()
            }
            for injection_point, faults in FAULT_RATES.items()
        }
        for injection_point, overrides in self.scenario.fault_rates.items():
            rates[injection_point] |= overrides
        self._distributions = {
            injection_point: ([*faults, None], list(accumulate(faults.values())))
            for injection_point, faults in rates.items()
        }

    def draw_fault(self, injection_point):
        if not self.is_injecting:
            return None
        faults, bounds = self._distributions[injection_point]
        fault = faults[bisect(bounds, self.rng.random())]
        if fault:
            self.record_fault(fault)
        return fault

    def record_fault(self, fault):
        self.fault_counts[fault] += 1
        self.record_trace("FAULT", fault)

    def record_trace(self, *details):
        process = CURRENT_PROCESS.get()
        self.trace.append((self.loop.time(), process.name if process else "-", *details))

    def draw_bool(self, probability):
        return self.rng.random() < probability

    def draw_delay_seconds(self):
        """Return a random delay of up to 200 seconds, which is longer than a lease."""
        seconds = self.rng.uniform(0, self.rng.choice((0.05, 2, 40, 200)))
        self.last_delay_end = max(self.last_delay_end, self.loop.time() + seconds)
        return seconds

    async def simulate_latency(self):
        await asyncio.sleep(self.rng.random() * 0.01)

    @property
    def is_in_outage(self):
        """True during the seed's long network outage."""
        return self.outage_interval[0] <= self.loop.time() < self.outage_interval[1]

    def stop_faults(self):
        self.is_injecting, self._stopped_at = False, self.loop.time()

    async def sleep_at_least(self, seconds):
        """Sleep for `seconds`, or longer during an outage or after the faults, to limit idle polling."""
        now = self.loop.time()
        if self.is_in_outage:
            seconds = max(
                seconds, min(self.rng.uniform(1, 5) * SECONDS_PER_HOUR, self.outage_interval[1] - now)
            )
        elif not self.is_injecting:
            seconds = max(seconds, min((now - self._stopped_at) / 3, 300))
        await asyncio.sleep(seconds)


class SkewedClock:
    """One machine's wall clock, offset from virtual time by at most `max_skew`."""

    def __init__(self, scheduler, max_skew):
        self._scheduler, self._max_skew = scheduler, max_skew
        self.skew = timedelta()

    def __call__(self):
        return self._scheduler.loop.now() + self.skew

    def inject_jump(self, injection_point="cloud's clock"):
        if self._scheduler.draw_fault(injection_point):
            rng = self._scheduler.rng
            self.skew = self._max_skew * rng.choice((0, 0.001, 0.1, 1)) * rng.uniform(-1, 1)
            if abs(self.skew) >= timedelta(days=1):
                direction = "ahead" if self.skew > timedelta() else "behind"
                self._scheduler.fault_counts[f"{injection_point} {direction} by days"] += 1


def crash_current_process():
    process = CURRENT_PROCESS.get()
    process.kill()
    process.raise_if_killed()

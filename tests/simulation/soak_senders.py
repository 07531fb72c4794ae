"""The soak test's ERP, web shop, points of sale and cashiers. They repeat unacknowledged requests."""

import asyncio
import time
from dataclasses import dataclass
from datetime import UTC, datetime

from tests.simulation.soak_checks import get_signature
from tests.support import samples

KINDS = ("invoice", "online", "shop", "edge unit")
EDGE_UNIT_TENANT = 0
SENDERS_PER_KIND = 3
MAX_CONCURRENT_RESENDS = 8
MEAN_SEND_DELAY_SECONDS = 0.5
MAX_ATTEMPTS = 420


@dataclass
class SoakRequest:
    kind: str
    tenant: int
    name: str
    identity: str
    """Identifies the document in its ledger."""
    program: object
    path: str
    body: dict
    acknowledged_at: float | None = None


class SoakSenders:
    def __init__(self, soak):
        self._soak, self._rng, self._requests = soak, soak.rng, []
        self._request_count = 0
        self.is_stopped = False

    async def send_until_stopped(self):
        await asyncio.gather(
            *(self._send_documents(kind) for kind in KINDS for _ in range(SENDERS_PER_KIND)),
            *(self._move_cash(tenant) for tenant in range(len(self._soak.agents))),
        )

    async def resend_requests(self, program, start_time):
        """Repeat each request that `program` has acknowledged since `start_time`."""
        semaphore = asyncio.Semaphore(MAX_CONCURRENT_RESENDS)

        async def resend_request(request):
            async with semaphore:
                await self._send_request(request, prefers_async=True)

        requests = [
            request
            for request in self._requests
            if request.program is program and request.acknowledged_at >= start_time
        ]
        self._soak.fault_counts["resends after a restore"] += len(requests)
        await asyncio.gather(*map(resend_request, requests))

    async def _send_documents(self, kind):
        while not self.is_stopped:
            request = self._build_request(kind)
            if await self._send_request(request, prefers_async=self._rng.random() < 0.5):
                self._requests.append(request)
            await self._sleep_randomly()

    async def _send_request(self, request, *, prefers_async):
        headers = {"Idempotency-Key": request.name} | ({"Prefer": "respond-async"} if prefers_async else {})
        for _ in range(MAX_ATTEMPTS):
            url = request.program.url + request.path
            status, response_body = await self._soak.call_api(url, request.tenant, request.body, headers)
            if status in (200, 202):
                self._record_acknowledgement(request, response_body)
                return True
            if status not in (None, 503):
                break
            await self._sleep_randomly()
        self._soak.errors.append(f"{request.kind} {request.name} was answered {status}: {response_body}")
        return False

    def _record_acknowledgement(self, request, response_body):
        """Keep the latest response, but with the first final signature, which no restore may change."""
        acknowledgements, key = self._soak.acknowledgements[request.kind], (request.tenant, request.identity)
        previous = acknowledgements.get(key, {})
        if previous.get("status") == "CLEARED" or previous.get("fiscal_doc"):
            if get_signature(previous) and get_signature(response_body) not in (
                None,
                get_signature(previous),
            ):
                self._soak.errors.append(f"{request.name} was answered {previous}, and then {response_body}")
            response_body |= {name: previous[name] for name in ("hash", "fiscal_doc") if previous.get(name)}
        acknowledgements[key], request.acknowledged_at = response_body, time.monotonic()

    def _build_request(self, kind):
        self._request_count += 1
        soak, name = self._soak, f"N-{self._request_count}"
        tenant = EDGE_UNIT_TENANT if kind == "edge unit" else self._rng.randrange(len(soak.tenants))
        if kind in ("invoice", "edge unit"):
            is_standard = kind == "invoice" and self._rng.random() < 0.5
            build_body = samples.make_standard_invoice if is_standard else samples.make_simplified_invoice
            body = build_body(name, invoice_date=datetime.now(UTC).isoformat(timespec="seconds"))
            program = soak.server if kind == "invoice" else soak.edge_unit
            return SoakRequest(kind, tenant, name, name, program, "/api/v1/invoices", body)
        total = f"{self._request_count}.00" if kind == "online" else "240.00"
        item = {"name": name, "price": total, "quantity": 1, "total": total, "vat_rate": 22}
        body = samples.make_sale(items=[item], payments=[{"type": "card", "amount": total}])
        if kind == "online":
            return SoakRequest(kind, tenant, name, total, soak.server, "/api/v1/receipts", body)
        return SoakRequest(kind, tenant, name, name, soak.agents[tenant], "/v1/kkt/receipt", body)

    async def _move_cash(self, tenant):
        """Each amount is unique, to identify it in the register's ledger."""
        soak, key_count = self._soak, 0
        moves, ledger = soak.cash_moves[tenant], soak.registers[tenant].machine.memory.cash_movements
        while not self.is_stopped:
            roubles, key_count = len(moves) + 1, key_count + 1
            direction, kopecks = ("cash_in", roubles * 100) if roubles % 2 else ("cash_out", -roubles * 100)
            url, headers = (
                f"{soak.agents[tenant].url}/v1/kkt/{direction}",
                {"Idempotency-Key": str(key_count)},
            )
            for _ in range(MAX_ATTEMPTS):
                status, response_body = await soak.call_api(url, tenant, {"amount": roubles}, headers)
                await self._sleep_randomly(2 * MEAN_SEND_DELAY_SECONDS)
                if status not in (None, 202, 503):
                    break
            # After a restore, the cashier checks the drawer, and enters a missing move under a new key.
            is_unknown = status == 409 and response_body.get("status") == "unknown"
            if status != 200 and not (is_unknown and soak.agents[tenant].restore_count):
                soak.errors.append(f"{direction} of {roubles} was answered {status}: {response_body}")
                return
            if status == 200 or kopecks in ledger:
                moves.append(kopecks)

    async def _sleep_randomly(self, mean_seconds=MEAN_SEND_DELAY_SECONDS):
        await asyncio.sleep(self._rng.uniform(0, 2 * mean_seconds))

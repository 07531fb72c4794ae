"""The simulated network between programs, with fault injection for the authorities."""

import asyncio
import json
from contextlib import suppress
from functools import partial
from urllib.parse import parse_qsl, urlsplit
from zlib import crc32

from adapters.transport import HttpResponse, TransportError
from simulators.wire import Request, build_gateway_page
from simulators.zatca.responses import build_status_response
from tests.simulation.chaos import crash_current_process
from tests.simulation.loop import CURRENT_PROCESS, EPOCH, start_detached_task

AUTHORITIES_URL, CLOUD_URL, RECEIVER_URL = (
    "http://authorities.invalid",
    "http://cloud.invalid",
    "https://erp.invalid",
)

CONNECTION_REFUSED_MESSAGE = "could not connect"

_STATUS_BY_FAULT = {"throttled": 429, "gateway error": 502, "credentials refused": 401}
_PROXY_STATUSES = (200, 208, 303, 400, 404, 409, 413)


def call_authorities(authorities, method, url, headers, body):
    parts, lowercase_headers = urlsplit(url), {name.lower(): value for name, value in headers.items()}
    return _convert_response(
        authorities.handle(
            Request(method, parts.path, lowercase_headers, body or b"", dict(parse_qsl(parts.query)))
        )
    )


def _convert_response(response):
    headers = {name.title(): value for name, value in response.headers.items()}
    return HttpResponse(response.status, headers, response.body)


# Only the cloud's own error body counts as an attempt, and can therefore cause a dead letter.
_UPLOAD_RESPONSE_BY_FAULT = {
    "poison receipt": HttpResponse(500, {}, b'{"detail": "An unexpected error was logged."}'),
    "proxy blocks a receipt": _convert_response(build_gateway_page(500)),
}


async def call_asgi_app(app, method, path, headers, body):
    """Send one HTTP request to the ASGI `app`, and return its response."""
    path, _, query = path.partition("?")
    raw_headers = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    scope = {"type": "http", "method": method, "path": path, "query_string": query.encode(), "scheme": "http"}
    sent_messages = []

    async def receive():
        return {"type": "http.request", "body": body or b""}

    async def send(message):
        sent_messages.append(message)

    await app(scope | {"headers": [(b"host", b"127.0.0.1"), *raw_headers]}, receive, send)
    return HttpResponse(
        sent_messages[0]["status"], {}, b"".join(message["body"] for message in sent_messages[1:])
    )


async def serve_in_process(process, app, method, path, headers, body):
    """Run the request in the server's `process`, where it continues if the caller times out."""
    if not process or not process.is_alive:
        raise TransportError(CONNECTION_REFUSED_MESSAGE, may_have_arrived=False)
    task = process.start_task(call_asgi_app(app, method, path, headers, body))
    await asyncio.wait([task])
    if not process.is_alive:
        raise TransportError("the connection broke", may_have_arrived=True)
    return task.result()


class SimulatedNetwork:
    """The `Transport` of every program."""

    def __init__(self, harness):
        self._harness, self._scheduler, self._authorities = harness, harness.scheduler, harness.authorities
        self._outage_fault = self._scheduler.rng.choice(
            ("connection refused", "request lost", "response lost")
        )
        self._rejection_by_hash = {}
        self.partitioned_tenant = None
        """The tenant whose calls to the authorities all time out, or None."""
        self.undecidable_external_ids = set()
        """External IDs for which ATOL cannot determine whether the receipt was signed."""
        self.upload_faults = {}
        """The fault, by sale name, that makes any upload containing that sale fail with HTTP 500."""
        self.webhooks = []

    async def send_request(self, method, url, headers, body, timeout_seconds):
        if url.startswith(CLOUD_URL):
            deliver = partial(self._send_to_cloud, method, url.removeprefix(CLOUD_URL), headers, body or b"")
        else:
            deliver = partial(self._send_to_authority, method, url, headers, body)
        is_partitioned = self.partitioned_tenant and (
            f"/{self.partitioned_tenant}/" in url
            or self._harness.tenant_by_authorization.get(headers.get("Authorization"))
            == self.partitioned_tenant
        )
        self._scheduler.record_trace("call", method, url, crc32(body or b""))
        response = await self.send_with_faults(deliver, timeout_seconds, is_partitioned=is_partitioned)
        self._scheduler.record_trace("response", response.status, crc32(response.body))
        return response

    async def post_webhook(self, url, headers, body, timeout_seconds, address_filter):
        async def deliver():
            self.webhooks.append((url.rpartition("/")[2], headers["webhook-id"], json.loads(body)))
            return 200

        return await self.send_with_faults(deliver, timeout_seconds)

    async def send_with_faults(self, deliver, timeout_seconds, *, is_partitioned=False):
        scheduler, process = self._scheduler, CURRENT_PROCESS.get()
        if process:
            process.raise_if_killed()
        if is_partitioned or (process and scheduler.is_in_outage):
            scheduler.record_fault("tenant partitioned" if is_partitioned else "outage")
            fault = "request lost" if is_partitioned else self._outage_fault
        else:
            fault = scheduler.draw_fault("call" if process else "user's call")
        if fault == "crash before a call":
            crash_current_process()
        if fault == "connection refused":
            raise TransportError(CONNECTION_REFUSED_MESSAGE, may_have_arrived=False)
        try:
            async with asyncio.timeout(timeout_seconds):
                return await self._deliver_with_fault(deliver, fault)
        except TimeoutError:
            raise TransportError("timed out", may_have_arrived=True) from None

    async def _deliver_with_fault(self, deliver, fault):
        scheduler = self._scheduler
        await scheduler.simulate_latency()
        if fault == "request arrives late":
            start_detached_task(_deliver_late(deliver, scheduler.draw_delay_seconds()))
        if fault in ("request lost", "request arrives late"):
            await asyncio.Event().wait()
        response = await deliver()
        if fault == "crash after a call":
            crash_current_process()
        if fault == "response lost":
            raise TransportError("the connection broke", may_have_arrived=True)
        if fault == "response slow":
            await asyncio.sleep(scheduler.draw_delay_seconds())
        return response

    async def _send_to_cloud(self, method, path, headers, body):
        for name, fault in self.upload_faults.items():
            if self._scheduler.is_injecting and f'"{name}"'.encode() in body:
                return _UPLOAD_RESPONSE_BY_FAULT[fault]
        return await self._harness.cloud.serve_request(method, path, headers, body)

    async def _send_to_authority(self, method, url, headers, body):
        if fault := self._scheduler.draw_fault("authority"):
            if fault == "unexpected proxy response":
                return _convert_response(build_gateway_page(self._scheduler.rng.choice(_PROXY_STATUSES)))
            status = _STATUS_BY_FAULT[fault]
            return _convert_response(
                build_status_response(status, EPOCH) if "/zatca/" in url else build_gateway_page(status)
            )
        send = partial(call_authorities, self._authorities, method, url, headers, body)
        if "/zatca/" in url and body:
            if self._scheduler.draw_fault("zatca"):
                return _convert_response(build_status_response(413, EPOCH))
            self._inject_zatca_fault(url, json.loads(body)["invoiceHash"])
        elif url.endswith("/sell"):
            return self._register_with_atol(send, json.loads(body)["external_id"])
        elif "/documents?" in url and self._scheduler.draw_fault("ofd"):
            self._authorities.ofd.inject("not_arrived")
        return send()

    def _inject_zatca_fault(self, url, hash):
        """Inject ZATCA faults. The rejection is drawn once per `hash`, so a resend gets the same result."""
        if hash not in self._rejection_by_hash:
            self._rejection_by_hash[hash] = self._scheduler.draw_fault("new invoice")
        if "/clearance/" in url and self._scheduler.draw_fault("clearance"):
            self._authorities.zatca.inject("clearance_off")
        elif self._rejection_by_hash[hash]:
            self._authorities.zatca.inject("reject")

    def _register_with_atol(self, send, external_id):
        atol, fault = self._authorities.atol, self._scheduler.draw_fault("atol")
        if fault == "ATOL's register fails":
            atol.inject("driver_fail", booked=self._scheduler.draw_bool(0.5))
        elif fault:
            atol.inject("agent_fail" if fault == "ATOL refuses" else "queue_timeout")
        response = send()
        if fault == "ATOL's register fails" and not atol.faults():
            self.undecidable_external_ids.add(external_id)
        atol.clear_faults()
        return response


async def _deliver_late(deliver, delay_seconds):
    await asyncio.sleep(delay_seconds)
    with suppress(TransportError):
        await deliver()

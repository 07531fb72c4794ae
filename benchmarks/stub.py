"""A stub authority that accepts every request with minimal overhead, so that only the engines are measured.

Usage: python -m benchmarks.stub PORT [DELAY_SECONDS]
"""

import asyncio
import sys
from collections import Counter
from typing import Any, override

import httptools
import msgspec
import uvloop

_FISCAL_DATA = {
    "fn_number": "9999078900000001",
    "ecr_registration_number": "0000000001012345",
    "fiscal_document_number": 411,
    "fiscal_document_attribute": 2840555946,
    "fiscal_receipt_number": 1,
    "shift_number": 1,
    "receipt_datetime": "02.01.2027 12:00:00",
}


class _Receipt(msgspec.Struct, frozen=True):
    total: float = 0


class _Registration(msgspec.Struct):
    """The peers send their sale as it is, and get a total of 0."""

    receipt: _Receipt = _Receipt()


_decode_registration = msgspec.json.Decoder(_Registration).decode

counts: Counter[str] = Counter()


def build_response(path: str, body: bytes) -> dict[str, Any]:
    if path.endswith("/sell"):
        counts["registered"] += 1
        # fiscalflow compares the signed total with the sale's, so the job's ID carries it to the report.
        total = _decode_registration(body).receipt.total
        return {"uuid": f"job-{counts['registered']}-{total}", "status": "wait", "error": None}
    if "/report/" in path:
        counts["reported"] += 1
        total = float(path.rpartition("-")[2])
        return {"status": "done", "error": None, "payload": _FISCAL_DATA | {"total": total}}
    if path.endswith("/clearance/single"):
        counts["cleared"] += 1
        return {"clearanceStatus": "CLEARED", "clearedInvoice": msgspec.json.decode(body)["invoice"]}
    return {"token": "stub"} if path.endswith("/getToken") else dict(counts)


class StubProtocol(asyncio.Protocol):
    def __init__(self, delay_seconds: float) -> None:
        self._delay_seconds = delay_seconds
        self._parser = httptools.HttpRequestParser(self)
        self._path = self._body = b""

    @override
    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    @override
    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._path += url

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        body = msgspec.json.encode(build_response(self._path.decode(), self._body))
        self._path = self._body = b""
        message = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (
            len(body),
            body,
        )
        if self._delay_seconds:
            asyncio.get_running_loop().call_later(self._delay_seconds, self._transport.write, message)
        else:
            self._transport.write(message)


async def serve_stub(port: str, delay_seconds: str = "0") -> None:
    loop = asyncio.get_running_loop()
    server = await loop.create_server(
        lambda: StubProtocol(float(delay_seconds)), "127.0.0.1", int(port), backlog=2048
    )
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve_stub(*sys.argv[1:]))

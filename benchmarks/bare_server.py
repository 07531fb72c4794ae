"""The limit of `workflow`: a receipt's HTTP calls and three durable commits, and nothing else.

It has no keys, rules, leases, search or recovery.

Usage: python -m benchmarks.bare_server DATABASE PORT STUB_PORT
"""

import asyncio
import sqlite3
import sys
from decimal import Decimal
from typing import Any

import msgspec
import uvicorn
from pyreqwest.client import ClientBuilder


class Item(msgspec.Struct):
    name: str
    price: Decimal
    quantity: Decimal
    total: Decimal
    vat_rate: int


class Payment(msgspec.Struct):
    type: str
    amount: Decimal


class Sale(msgspec.Struct):
    pos_id: str
    type: str
    items: list[Item]
    payments: list[Payment]


_SCHEMA = """
PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA wal_autocheckpoint = 8000;
CREATE TABLE intake (id TEXT PRIMARY KEY, status TEXT);
CREATE TABLE commits (id TEXT, version INTEGER, events BLOB, PRIMARY KEY (id, version));
CREATE TABLE projections (id TEXT PRIMARY KEY, summary BLOB);
"""
_APPEND_SQL = "INSERT INTO commits VALUES (?, ?, ?)"

type Statement = tuple[str, tuple[object, ...]]

_decode_sale = msgspec.json.Decoder(Sale).decode


class BareServer:
    def __init__(self, database_path: str, stub_port: str) -> None:
        self._database = sqlite3.connect(database_path)
        self._database.executescript(_SCHEMA)
        self._client = ClientBuilder().no_proxy().build()
        self._stub_url = f"http://127.0.0.1:{stub_port}/atol/group"
        self._waiters: list[asyncio.Future[None]] = []

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        id, sale = scope["path"], _decode_sale((await receive())["body"])
        payload = msgspec.json.encode(sale)
        await self._write(("INSERT INTO intake VALUES (?, 'open')", (id,)), (_APPEND_SQL, (id, 1, payload)))
        response = await self._client.post(f"{self._stub_url}/sell").body_bytes(payload).build().send()
        job = bytes(await response.bytes())
        await self._write((_APPEND_SQL, (id, 2, job)))
        report_url = f"{self._stub_url}/report/{msgspec.json.decode(job)['uuid']}"
        report = bytes(await (await self._client.get(report_url).build().send()).bytes())
        await self._write(
            (_APPEND_SQL, (id, 3, report)),
            ("INSERT INTO projections VALUES (?, ?)", (id, report)),
            ("UPDATE intake SET status = 'closed' WHERE id = ?", (id,)),
        )
        headers = [(b"content-length", b"%d" % len(report))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": report})

    def _write(self, *statements: Statement) -> asyncio.Future[None]:
        """Run `statements`. The future is done after the commit of all writes of this loop iteration."""
        for sql, parameters in statements:
            self._database.execute(sql, parameters)
        loop = asyncio.get_running_loop()
        if not self._waiters:
            loop.call_soon(self._commit)
        self._waiters.append(waiter := loop.create_future())
        return waiter

    def _commit(self) -> None:
        self._database.commit()
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            waiter.set_result(None)


if __name__ == "__main__":
    database_path, port, stub_port = sys.argv[1:]
    uvicorn.run(BareServer(database_path, stub_port), port=int(port), lifespan="off", log_level="error")

"""The receipt workflow on DBOS: synchronous, on 64 threads, over SQLite in WAL.

Usage: python -m benchmarks.peers.on_dbos DATABASE PORT
"""

import asyncio
import json
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import uvicorn
from dbos import DBOS, SetWorkflowID
from fastapi import FastAPI, Request, Response
from pyreqwest.client import SyncClientBuilder

from benchmarks.peers.receipt import STUB_URL, prepare_receipt

THREAD_COUNT = 64

database_path, port = sys.argv[1:]
with closing(sqlite3.connect(database_path)) as connection:
    connection.execute("PRAGMA journal_mode = WAL")

DBOS(config={"name": "receipts", "system_database_url": f"sqlite:///{database_path}", "log_level": "ERROR"})
app, executor, http = FastAPI(), ThreadPoolExecutor(THREAD_COUNT), SyncClientBuilder().no_proxy().build()
prepare_step = DBOS.step()(prepare_receipt)


@DBOS.step()
def submit_receipt(body: str) -> str:
    return http.post(f"{STUB_URL}/sell").body_text(body).build().send().json()["uuid"]


@DBOS.step()
def poll_report(job: str) -> dict:
    return http.get(f"{STUB_URL}/report/{job}").build().send().json()


@DBOS.workflow()
def process_receipt(sale: dict) -> dict:
    return poll_report(submit_receipt(prepare_step(sale)))


def run_idempotently(key: str, sale: dict) -> dict:
    with SetWorkflowID(key):
        return process_receipt(sale)


@app.post("/receipts/{key}")
async def post_receipt(key: str, request: Request) -> Response:
    result = await asyncio.get_running_loop().run_in_executor(
        executor, run_idempotently, key, await request.json()
    )
    return Response(json.dumps(result), media_type="application/json")


DBOS.launch()
uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="error", access_log=False)

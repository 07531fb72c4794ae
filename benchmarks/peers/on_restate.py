"""The receipt workflow on Restate, which persists its input and result automatically."""

import restate
from pyreqwest.client import ClientBuilder

from benchmarks.peers.receipt import STUB_URL, prepare_receipt

workflow = restate.Workflow("Receipt")
http = ClientBuilder().no_proxy().build()


async def prepare_step(sale: dict) -> str:
    return prepare_receipt(sale)


async def submit_receipt(body: str) -> str:
    response = await http.post(f"{STUB_URL}/sell").body_text(body).build().send()
    return (await response.json())["uuid"]


async def poll_report(job: str) -> dict:
    response = await http.get(f"{STUB_URL}/report/{job}").build().send()
    return await response.json()


@workflow.main()
async def run(context: restate.WorkflowContext, sale: dict) -> dict:
    body = await context.run_typed("prepare", prepare_step, sale=sale)
    job = await context.run_typed("submit", submit_receipt, body=body)
    return await context.run_typed("poll", poll_report, job=job)


app = restate.app([workflow])

"""Each worker has its own circuit breakers, but all know when an outage begins and ends."""

import asyncio

import pytest

from fiscalflow.runtime.shared_state import SharedState
from services.accounts import OfdAccount
from tests.support.harness import TENANT
from tests.support.samples import make_standard_invoice
from tests.web.api.test_edge_intake import ShopClient, make_fiscal_doc, make_upload
from tests.web.console.browser import ConsoleClient

pytestmark = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


@pytest.fixture
def workers(harness):
    harness.settings.breaker_failures = 1
    shared_state = SharedState(2)
    workers = [harness.create_worker(shared_state=shared_state) for _ in range(2)]
    for index, worker in enumerate(workers):
        shared_state.register_worker(index, worker.documents.context.worker)
    harness.services = workers[0]
    return workers


async def test_every_workers_console_shows_an_ofd_outage_until_it_ends(harness, workers):
    async def list_outage_flags():
        flags = []
        for harness.services in workers:
            flags.append("The OFD</b> is failing" in (await console.get("/console")).body)
        return flags

    console = ConsoleClient(harness)
    await console.sign_in()
    await harness.services.accounts.save_account(TENANT, "SANDBOX", OfdAccount("sandbox-ofd-key"))
    harness.authorities.ofd.inject("down", None, on="token")
    await ShopClient(harness, await harness.add_device()).send_uploads(make_upload(1, make_fiscal_doc()))
    await harness.run_due_work()
    await harness.run_due_work(seconds=5)
    assert await list_outage_flags() == [True, True]

    harness.authorities.ofd.clear_faults()
    await harness.run_due_work(minutes=5)
    assert await list_outage_flags() == [False, False]


async def test_a_success_on_one_worker_closes_the_breaker_of_another(harness, workers):
    harness.zatca.inject("down")
    failed = await harness.post_invoice(make_standard_invoice("FAILED"))
    harness.services = workers[1]
    await harness.run_due_work(minutes=5)
    await harness.assert_finished_once(failed["id"])

    harness.services = workers[0]
    harness.zatca.inject("delay", seconds=0.1)
    requests = [make_standard_invoice(f"LATER-{index}") for index in range(3)]
    responses = await asyncio.gather(*map(harness.post_invoice, requests))
    assert [response["status"] for response in responses] == ["CLEARED"] * 3

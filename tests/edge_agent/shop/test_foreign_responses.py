"""A response that the cloud did not generate neither marks a receipt as uploaded nor dead-letters it."""

from uuid import uuid4

import pytest
from msgspec import Raw

from domain.edge_protocol import BufferOwner
from edge_agent.cloud_client import CloudClient, CloudError
from tests.edge_agent.shop.harness import build_status_fault, list_cloud_receipts
from tests.edge_agent.shop.test_sync import build_selective_fault
from tests.support.foreign_responses import generate_foreign_responses


class FixedTransport:
    def __init__(self, response):
        self._response = response

    async def send_request(self, *_):
        return self._response


async def test_every_foreign_response_fails_the_upload_and_counts_as_no_attempt():
    for response in generate_foreign_responses():
        cloud = CloudClient(FixedTransport(response), "http://127.0.0.1", "key", 1)
        with pytest.raises(CloudError, match=f"HTTP {response.status}.* proxy") as failure:
            await cloud.upload_batch(uuid4(), BufferOwner("tenant", "SANDBOX", "device"), [Raw(b"{}")])
        assert not failure.value.may_count_as_attempt, response


@pytest.mark.parametrize("status", [200, 400, 403, 409, 413, 422, 500, 502, 504])
async def test_receipt_that_a_proxy_blocks_stays_pending_and_blocks_no_other(open_shop, harness, status):
    shop = await open_shop(harness, max_attempts=1)
    shop.transport.fault = build_selective_fault(lambda sequence: sequence == 1, build_status_fault(status))
    blocked_id, other_ids = (await shop.sign_sale())["receipt_id"], set()
    for _ in range(3):
        other_ids.add((await shop.sign_sale())["receipt_id"])
        await shop.run_sync(seconds=61)
    assert (
        shop.buffer_status["dlq_size"],
        shop.buffer_status["pending"],
        shop.get_receipt(blocked_id)["retry_count"],
    ) == (
        0,
        1,
        0,
    )
    assert (await list_cloud_receipts(harness)).keys() == other_ids

    shop.transport.fault = None
    await shop.run_sync(seconds=61)
    assert blocked_id in await list_cloud_receipts(harness)

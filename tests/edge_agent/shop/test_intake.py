"""Tests that the requests of one batch do not affect each other."""

import asyncio
import json

from domain.parsing import MalformedRequestError
from edge_agent.intake import IdempotencyKeyReusedError
from tests.domain.russia.sales import build_sale_json
from tests.edge_agent.shop.test_restore import build_sale_fields


def submit_amount(shop, key, amount):
    text = json.dumps(build_sale_json(**build_sale_fields(amount)))
    return shop.agent.submit_sale(key, text, wait=False)


async def test_each_request_of_a_batch_gets_its_own_result(shop):
    await submit_amount(shop, 'old "key"', 5)
    requests = [("a", 10), ("invalid", -1), ("a", 10), ("a", 20), ('old "key"', 5), ("", 7), ("b", 10)]
    results = await asyncio.gather(
        *(submit_amount(shop, *request) for request in requests), return_exceptions=True
    )
    assert [getattr(result, "sequence", type(result)) for result in results] == [
        *(2, MalformedRequestError, 2, IdempotencyKeyReusedError),
        *(1, MalformedRequestError, 3),
    ]
    assert shop.list_event_types(results[0].id) == ["receipt_added"]


async def test_a_cancelled_request_does_not_fail_its_batch(shop):
    cancelled, other = (asyncio.ensure_future(submit_amount(shop, key, 10)) for key in "ab")
    for _ in range(2):
        await asyncio.sleep(0)
    cancelled.cancel()
    assert (await other).key == "b"

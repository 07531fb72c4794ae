"""The agent keeps distinct Idempotency-Keys distinct, and recognises a repeat before validating it."""

import asyncio
import json
from http.client import HTTPConnection

import pytest

from domain.russia import ShopSettings
from tests.domain.russia.sales import build_sale_json
from tests.support.stricter_rules import reject_all_schemas


async def post_with_raw_key(pos, key):
    """aiohttp encodes header values as UTF-8, so it cannot send every byte."""

    def send_request():
        connection = HTTPConnection(pos.url.removeprefix("http://"))
        try:
            connection.request(
                "POST", "/v1/kkt/receipt", json.dumps(build_sale_json()), {"Idempotency-Key": key}
            )
            return json.load(connection.getresponse())["receipt_id"]
        finally:
            connection.close()

    return await asyncio.to_thread(send_request)


@pytest.mark.parametrize(
    "keys",
    [
        ["1-à".encode(), "1-Å".encode()],
        [b"1", "1а".encode("cp866"), "1Е".encode("cp866"), "а1".encode("cp866")],
    ],
)
async def test_keys_that_differ_in_their_first_or_last_byte_are_distinct_sales(shop, keys):
    async with shop.serve_api() as pos:
        receipt_ids = [await post_with_raw_key(pos, key) for key in keys]
        assert [await post_with_raw_key(pos, key + b" ") for key in keys] == receipt_ids

    assert len(set(receipt_ids)) == len(shop.document_numbers) == len(keys)


async def test_a_key_that_the_released_version_stripped_finds_its_receipt(shop):
    key = "заказ-х".encode()
    stored = await shop.enqueue_sale(key.decode("latin-1").strip())
    await shop.database.execute("UPDATE events SET detail = NULL")

    async with shop.serve_api() as pos:
        assert await post_with_raw_key(pos, key) == stored.id
    assert len(shop.document_numbers) == 1


async def test_a_repeat_is_recognised_under_stricter_rules(shop, monkeypatch):
    async with shop.serve_api() as pos:
        first = await pos.post_sale("key")
        reject_all_schemas(monkeypatch)

        assert (await pos.post_sale("key")).json == first.json
        assert (await pos.post_sale("key", build_sale_json(pos_id="OTHER"))).status == 422
        assert (await pos.post_sale("new key")).status == 422


async def test_a_repeat_may_state_a_default_that_has_been_removed(shop):
    async with shop.serve_api() as pos:
        first = await pos.post_sale("key")
    shop.settings = ShopSettings()
    await shop.restart()

    async with shop.serve_api() as pos:
        assert (await pos.post_sale("key", build_sale_json(tax_system="osn"))).json == first.json
        assert (await pos.post_sale("key", build_sale_json(tax_system="patent"))).status == 409
        assert (await pos.post_sale("key", build_sale_json(pos_id="OTHER"))).status == 409

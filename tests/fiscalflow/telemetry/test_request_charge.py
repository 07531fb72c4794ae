"""The request-unit metric, through the real Cosmos DB SDK."""

from collections import Counter

import pytest

from domain.errors import ConcurrencyError
from services.metrics import PROCESS_REGISTRY
from tests.support.azure_proxy import REQUEST_CHARGE
from tests.support.stored import make_commit


def read_stream_charges():
    return Counter(
        {
            sample.labels["operation"]: sample.value
            for family in PROCESS_REGISTRY.collect()
            for sample in family.samples
            if sample.name == "fiscalflow_cosmos_request_units_total"
            and sample.labels["container"] == "streams"
        }
    )


async def test_every_charged_call_is_counted_including_a_conflict(proxied_store):
    charges_before = read_stream_charges()
    await proxied_store.streams.append_commit("a", 1, make_commit())
    with pytest.raises(ConcurrencyError):
        await proxied_store.streams.append_commit("a", 1, make_commit())
    await proxied_store.streams.load_commits("a")

    expected_charges = {"create": 2 * REQUEST_CHARGE, "read": REQUEST_CHARGE, "query": REQUEST_CHARGE}
    assert read_stream_charges() - charges_before == expected_charges

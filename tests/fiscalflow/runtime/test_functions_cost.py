"""Counts, through function_app.py, the operations behind the cost estimates in docs/explanation/azure.md."""

from types import SimpleNamespace

import pytest

from adapters.azure import layout
from fiscalflow.runtime.azure import AzureSettings
from fiscalflow.sandbox.demo import azure
from tests.support.azure_proxy import AzureProxy
from tests.support.samples import make_standard_invoice


@pytest.mark.slow
async def test_operation_counts_of_synchronous_and_asynchronous_submissions(azure_emulators, monkeypatch):
    monkeypatch.setattr(azure, "TIMER_SPEED", 0.001)
    store = azure_emulators.reset_store(layout.TABLES, layout.BLOB_CONTAINER, layout.CONTAINERS)
    proxy = AzureProxy()

    async def count_operations(request):
        for record in (proxy.calls, app.topic.published, app.topic.attempts):
            record.clear()
        await request
        await app.topic.wait_until_idle()
        cosmos = [call for call in proxy.calls if call.service == "cosmos"]
        # A tenant's units may be read again, and a chain's head stored, at any time.
        tables = [
            call
            for call in proxy.calls
            if call.service == "tables" and not (call.is_query or call.is_checkpoint)
        ]
        assert sum(len(call.body) for call in cosmos if call.is_write) < 12_000
        assert sum(len(call.response_body) for call in cosmos if call.is_query) < 10_000
        return len(tables), len(cosmos), len(app.topic.published), len(app.topic.attempts)

    async with proxy.proxy_services(AzureSettings(**store)) as proxied:
        urls = {name: getattr(proxied, name) for name in store if name.endswith("_url")}
        async with azure.run_emulated_app(SimpleNamespace(reset_store=lambda *_: store | urls), {}) as app:
            await app.client.call_invoice_api("POST", body=make_standard_invoice("warm"))

            assert await count_operations(
                app.client.call_invoice_api("POST", body=make_standard_invoice("waits"))
            ) == (3, 5, 1, 0)
            assert await count_operations(app.submit_async(make_standard_invoice("goes on"))) == (4, 11, 3, 2)

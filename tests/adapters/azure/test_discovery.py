"""Discovery on the Azure stores."""

import pytest

from domain.errors import ServiceUnavailableError
from tests.support.samples import make_standard_invoice
from tests.support.stored import make_intake_row


async def test_a_read_error_for_one_tenant_does_not_block_other_tenants(azure_harness, monkeypatch):
    intake = azure_harness.store.intake
    await intake.add_row(make_intake_row(tenant="0-first"))
    id, list_due = await azure_harness.enqueue_invoice(make_standard_invoice()), intake.list_due

    async def fail_first_tenant(tenant, now, limit):
        if tenant == "0-first":
            raise ServiceUnavailableError("The table returned HTTP 503.")
        return await list_due(tenant, now, limit)

    monkeypatch.setattr(intake, "list_due", fail_first_tenant)
    with pytest.raises(ServiceUnavailableError, match="503"):
        await azure_harness.run_discovery()
    assert (await azure_harness.get_intake_row(id)).status == "InProgress"

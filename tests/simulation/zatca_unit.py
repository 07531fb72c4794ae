"""A Saudi edge unit: an edge agent that signs invoices on its own chain, which the cloud then reports."""

from functools import cache

from msgspec.structs import replace

from edge_agent.agent import Agent
from edge_agent.api.routes import create_api
from edge_agent.storage.invoice_chain import InvoiceChain
from edge_agent.storage.receipt import FiscalState, UploadState
from edge_agent.zatca_unit import routes, signing
from edge_agent.zatca_unit.health import EdgeUnitHealth
from tests.simulation.clients import build_corrected_body, call_api
from tests.simulation.onboarded import EDGE_UNIT_DEVICE, get_onboarding_snapshot
from tests.simulation.shop import POLICY, SETTINGS, SimulatedShop


@cache
def _get_api():
    app = create_api(None)
    routes.add_invoice_routes(app, None)
    return app


class SimulatedEdgeUnit(SimulatedShop):
    buffer_name = "edge unit's buffer"

    def __init__(self, harness):
        super().__init__(
            harness,
            get_onboarding_snapshot().edge_identity.device.tenant,
            EDGE_UNIT_DEVICE,
            has_register=False,
        )
        self._app = _get_api()

    @property
    def chain(self):
        return InvoiceChain(self.buffer)

    def can_lose_buffer(self):
        """Return False if the cloud loses its copy too: see docs/explanation/guarantees.md."""
        return not self._scheduler.scenario.loses_cloud_store

    def get_chain_head(self):
        return self.chain.get_head(get_onboarding_snapshot().edge_identity.id)

    def list_chain_entries(self):
        return self.buffer.database.read("SELECT icv, hash FROM invoices WHERE icv ORDER BY icv")

    def find_acknowledged(self, acknowledgement):
        return self.chain.find_invoice(acknowledgement["id"])

    def has_unfinished_work(self):
        final_states = (FiscalState.SIGNED, UploadState.SYNCED), (FiscalState.DISMISSED, UploadState.SYNCED)
        return self._list_rejected() or any(
            (receipt.fiscal, receipt.upload) not in final_states for receipt in self.list_receipts()
        )

    async def run_operator_actions(self):
        await super().run_operator_actions()
        for document in self._list_rejected():
            body = build_corrected_body(self._harness.find_workload_item(document).body, document)
            await call_api(
                self._harness, self, self.tenant, "POST", f"/api/v1/invoices/{document.id}/retry", body
            )

    def _list_rejected(self):
        ids = self.buffer.database.read("SELECT DISTINCT id FROM invoices ORDER BY id")
        invoices = (self.chain.find_invoice(id) for (id,) in ids)
        return [invoice.document for invoice in invoices if invoice.view.status == "REJECTED"]

    def _build_agent(self, buffer, cloud):
        signing_service = signing.InvoiceSigningService(
            buffer, replace(get_onboarding_snapshot().edge_identity, installation=buffer.installation)
        )
        self._app.state.edge_unit = signing_service
        return Agent(buffer, SETTINGS, POLICY, None, cloud, EdgeUnitHealth(signing_service, buffer))

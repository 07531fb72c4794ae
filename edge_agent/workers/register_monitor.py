"""Polls the register between sales for its status and for the OFD's acknowledgements.

Alerts:
- `register_offline`: The register's status cannot be read.
- `wrong_register`: The register belongs to another INN, and is not used.
"""

import asyncio

from domain.diagnostics import Diagnostic
from edge_agent.alerts import AlertRegistry
from edge_agent.register import Cause, RegisterDriver, RegisterError, RegisterStatus
from edge_agent.storage.receipt import BufferedReceipt, OfdState
from edge_agent.storage.sign_queue import SignQueue

_ALERT_CODES = {Cause.OWNER: "wrong_register", Cause.PAPER: "no_paper"}


class RegisterMonitor:
    def __init__(
        self, queue: SignQueue, register: RegisterDriver, alerts: AlertRegistry, period_seconds: float
    ) -> None:
        self.status: RegisterStatus | None = None
        """The last status received. It is retained while the register does not respond."""
        self.is_responding = False
        self._queue, self._register, self._alerts = queue, register, alerts
        self._period_seconds = period_seconds

    async def run_cycle(self) -> float:
        try:
            self.status = await self._register.status()
            self.is_responding = True
            self._alerts.set_alerts("register", *self.status.warnings)
            if self.status.has_paper:
                await self._queue.mark_pending_printed()
            while (unacknowledged := self._queue.list_unacknowledged()) and await self._poll_acknowledgements(
                unacknowledged
            ):
                pass
        except RegisterError as error:
            self.is_responding = False
            code = _ALERT_CODES.get(error.cause, "register_offline")
            self._alerts.set_alerts("register", Diagnostic(code, error.message))
        return self._period_seconds

    async def _poll_acknowledgements(self, receipts: list[BufferedReceipt]) -> bool:
        """Record the OFD state of `receipts`, and return whether none of them is still waiting.

        A drive sends its documents in order, so polling stops at the first unacknowledged one.
        """
        ofd_states = []
        for receipt in receipts:
            doc = receipt.document
            is_acknowledged = (
                await self._register.acknowledged(doc.fn_number, doc.fiscal_doc_number) if doc else None
            )
            if is_acknowledged is False:
                break
            ofd_states.append((receipt, OfdState.ACKNOWLEDGED if is_acknowledged else OfdState.UNKNOWN))
        await asyncio.gather(*(self._queue.record_ofd_state(receipt, ofd) for receipt, ofd in ofd_states))
        return len(ofd_states) == len(receipts)

"""An edge unit's alerts, metrics and status: reporting deadlines, certificate expiry and chain forks.

Alerts:
- `certificate_expired`: The edge unit's certificate has expired. Invoices are rejected, and health is 503.
- `certificate_expiring`: The edge unit's certificate expires within 60 days. Onboard it with a new OTP.
- `chain_behind`: A restored edge unit has not downloaded its chain yet. New invoices and health get 503.
- `chain_forked`: A copy of this edge unit has signed on its chain. Shut down any copy, and onboard again.
- `reporting_limit`: An invoice is not reported to ZATCA 6 hours after its issue.
- `reporting_overdue`: An invoice is not reported after 24 hours. It will still be reported, and ZATCA warns.
"""

from collections.abc import Iterator
from datetime import timedelta

from domain.diagnostics import Diagnostic
from domain.zatca.invoice_document import REPORTING_LIMIT
from domain.zatca.unit_checks import EXPIRY_WARNING_PERIOD
from domain.zatca.unit_protocol import ChainHead
from edge_agent.storage.buffer import Buffer
from edge_agent.storage.receipt import FiscalState
from edge_agent.unit_status import UnitStatus
from edge_agent.zatca_unit.signing import CHAIN_BEHIND_MESSAGE, InvoiceSigningService

REPORTING_WARNING_PERIOD = timedelta(hours=18)
"""Longer than an overnight closure, so that an operator can still act when the shop opens."""

_ONBOARDING_ADVICE = "Stop the agent, and run `fiscalflow edge onboard` with a new OTP."


class EdgeUnitHealth:
    def __init__(self, edge_unit: InvoiceSigningService, buffer: Buffer) -> None:
        self._unit, self._chain, self._buffer = edge_unit.unit, edge_unit.chain, buffer
        self._is_behind_cloud = False

    @property
    def head(self) -> ChainHead:
        return ChainHead(self._unit.id, self._chain.get_last_icv(self._unit.id))

    @property
    def is_forked(self) -> bool:
        return self._is_behind_cloud or self._chain.is_forked(self._unit.id)

    def record_fork(self) -> None:
        """Record in memory that the cloud has reported a fork.

        After a restart, either the unit is still behind the cloud or its own entries are marked as forked.
        """
        self._is_behind_cloud = True

    @property
    def can_sign(self) -> bool:
        return self._get_remaining_validity() > timedelta() and not self._chain.needs_download()

    def iter_diagnostics(self) -> Iterator[Diagnostic]:
        if most_urgent := self._chain.find_most_urgent(self._buffer.timing.now()):
            receipt, remaining_seconds = most_urgent
            if remaining_seconds < REPORTING_WARNING_PERIOD.total_seconds():
                summary = f"{self._chain.describe_invoice(receipt)} is not reported to ZATCA"
                reason = receipt.last_error or receipt.reason or "Check the connection to the cloud."
                if remaining_seconds > 0:
                    yield Diagnostic(
                        "reporting_limit",
                        f"{summary}, with {remaining_seconds / 3600:.1f} of 24 hours left. {reason}",
                    )
                else:
                    yield Diagnostic("reporting_overdue", f"{summary}, and its 24 hours are over. {reason}")
        if self._chain.needs_download():
            yield Diagnostic("chain_behind", CHAIN_BEHIND_MESSAGE)
        if self._get_remaining_validity() <= timedelta():
            yield Diagnostic(
                "certificate_expired",
                f"The certificate has expired: no invoice can be signed. {_ONBOARDING_ADVICE}",
            )
        elif self._get_remaining_validity() <= EXPIRY_WARNING_PERIOD:
            summary = f"The certificate expires on {self._unit.expires_at:%Y-%m-%d}."
            yield Diagnostic("certificate_expiring", f"{summary} {_ONBOARDING_ADVICE}")
        if self.is_forked:
            summary = (
                "A copy of this edge unit is running, or it signed before it noticed a restore,"
                " so ICVs repeat."
            )
            yield Diagnostic("chain_forked", f"{summary} Shut down any copy. {_ONBOARDING_ADVICE}")

    def iter_gauge_values(self) -> Iterator[tuple[str, str, float]]:
        status = self.build_status()
        yield "zatca_unreported_invoices", "Signed invoices not known to be reported", status.unreported
        yield (
            "zatca_reporting_seconds_left",
            "Seconds until the earliest reporting deadline, negative once it has passed",
            status.reporting_seconds_left,
        )
        yield (
            "zatca_certificate_days_left",
            "Days until the unit's certificate expires",
            self._get_remaining_validity() / timedelta(days=1),
        )
        yield "zatca_chain_forked", "Whether another copy has signed on this chain", status.forked

    def build_status(self) -> UnitStatus:
        unit, most_urgent = self._unit, self._chain.find_most_urgent(self._buffer.timing.now())
        totals = self._buffer.get_total_counts()
        return UnitStatus(
            name=unit.name,
            environment=unit.environment,
            certificate_expires_at=unit.expires_at,
            last_icv=self._chain.get_last_icv(unit.id),
            unreported=totals[FiscalState.AWAITING_REPORT] + totals[FiscalState.REFUSED],
            reporting_seconds_left=round(most_urgent[1] if most_urgent else REPORTING_LIMIT.total_seconds()),
            forked=self.is_forked,
        )

    def _get_remaining_validity(self) -> timedelta:
        now = self._buffer.timing.now()
        return (self._unit.expires_at or now) - now

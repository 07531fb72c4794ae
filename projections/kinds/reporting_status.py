"""The state of an edge unit's invoice, as the cloud returns it for one uploaded copy.

Invoice errors:
- `SEAL_SUPERSEDED`: Another copy of this Saudi edge unit has corrected the invoice. It cannot be corrected
  again.
"""

import msgspec

from domain.diagnostics import Diagnostic
from domain.workflow.document import Document, Status
from domain.zatca.edge_invoice import CHAIN_FORKED_CODE, get_received_invoice
from domain.zatca.metadata import read_invoice_metadata
from domain.zatca.unit_protocol import EdgeInvoice, ReportingStatus, ReportingView
from projections.kinds.invoice_view import build_invoice_view
from projections.progress import format_diagnostics

SUPERSEDED_CODE = "SEAL_SUPERSEDED"


def build_reporting_status(document: Document, uploaded: EdgeInvoice) -> ReportingStatus:
    view, current = build_invoice_view(document), get_received_invoice(document, document.current).invoice
    if _is_superseded(document, current, uploaded):
        message = (
            f"Another copy of this edge unit corrected the invoice, as ICV {current.icv}. This seal is not "
            "the one that counts, and is never reported. Get the invoice from the cloud."
        )
        errors = [Diagnostic(SUPERSEDED_CODE, message)]
        rejection = ReportingView(
            status=Status.REJECTED, errors=errors, error_message=format_diagnostics(errors)
        )
        return ReportingStatus(rejection, dismissed=True, forked=True)
    if current.hash == uploaded.hash:
        is_forked = any(warning.code == CHAIN_FORKED_CODE for warning in view.warnings)
    else:
        # A restored edge unit can sign a resend at a later ICV, which continues its chain.
        is_forked = (current.unit, current.icv) == (uploaded.unit, uploaded.icv)
    return ReportingStatus(
        msgspec.convert(view, ReportingView, from_attributes=True), document.current.dismissed, is_forked
    )


def _is_superseded(document: Document, current: EdgeInvoice, uploaded: EdgeInvoice) -> bool:
    """Return whether another correction replaces `uploaded`.

    An edge unit that made the correction itself has closed the earlier invoice, and ignores the result.
    """
    if uploaded.hash == current.hash or uploaded.first_hash != current.first_hash:
        return False
    # Otherwise it is a queued correction, which can never be sent once a revision is accepted.
    is_replaced = any(
        read_invoice_metadata(revision.content).hash == uploaded.hash for revision in document.revisions
    )
    return is_replaced or document.status is Status.CLEARED

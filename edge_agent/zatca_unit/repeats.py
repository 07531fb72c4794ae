"""Recognises a stored invoice whose request the current validation rules reject."""

from domain.parsing import MalformedRequestError, parse_request
from domain.zatca.invoice_document import build_field_error, derive_invoice_id
from domain.zatca.request import InvoiceRequest
from domain.zatca.unchecked_invoice import read_unchecked_invoice
from domain.zatca.unit import Unit
from edge_agent.storage.invoice_chain import InvoiceChain, LocalInvoice


def find_repeated_invoice(
    chain: InvoiceChain, unit: Unit, text: str, validation_error: MalformedRequestError
) -> LocalInvoice | None:
    """Return the invoice that was stored from `text` under earlier validation rules, or None."""
    if not (unchecked := read_unchecked_invoice(text, validation_error)):
        return None
    id = derive_invoice_id(unit.tenant, unit.environment, unchecked, unit.name)
    if not (invoice := chain.find_invoice(id)):
        return None
    requests = chain.list_requests(invoice)
    if any(map(unchecked.matches_request, requests)):
        return invoice
    if all(requests):
        return None

    # A request has been pruned, so only its digest is left to compare.
    try:
        request = parse_request(InvoiceRequest, text)
    except MalformedRequestError:
        number_error = build_field_error(
            "This invoice_number is already signed, and its request has been pruned. "
            f"Do not issue it again: GET /api/v1/invoices/{id}.",
            "invoice_number",
        )
        raise MalformedRequestError(*validation_error.field_errors, *number_error.field_errors) from None
    is_same_environment = request.environment in (None, unit.environment)
    return invoice if is_same_environment and invoice.has_revision(request.compute_digest()) else None

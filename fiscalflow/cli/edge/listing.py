"""Prints the receipts in an agent's buffer, one to a line."""

__lazy_modules__ = ["edge_agent.storage.invoice_chain"]

from collections.abc import Callable, Iterable
from datetime import datetime

import typer

from domain.russia.stored_sale import decode_sale
from edge_agent.storage.buffer import Buffer
from edge_agent.storage.invoice_chain import InvoiceChain
from edge_agent.storage.receipt import BufferedReceipt


def print_receipts(
    buffer: Buffer,
    receipts: Iterable[BufferedReceipt],
    get_detail: Callable[[BufferedReceipt], str],
    empty_message: str,
) -> None:
    receipt = None
    for receipt in receipts:
        typer.echo(_format_receipt(buffer, receipt, get_detail(receipt)))
    if receipt is None:
        typer.echo(empty_message)


def _format_receipt(buffer: Buffer, receipt: BufferedReceipt, detail: str) -> str:
    if receipt.signer == "till":
        description = InvoiceChain(buffer).describe_invoice(receipt)
    else:
        sale = decode_sale(buffer.load_sale(receipt))
        description = f"{sale.pos_id}  {sale.type} {sale.total}"
    sold_at = datetime.fromisoformat(receipt.sold_at)
    line = f"{receipt.id}  {sold_at:%Y-%m-%d %H:%M}  {description}  {receipt.fiscal}  {detail}"
    # `detail` may contain text from a register or a server, so control characters are removed.
    return "".join(char if char.isprintable() else " " for char in line).rstrip()

"""Demo scenario: a cashier's day on an ATOL register."""

from decimal import Decimal
from typing import Any

from domain.errors import CommandError
from fiscalflow.runtime.wiring import utc_now
from fiscalflow.sandbox.demo.client import DemoClient, console, print_heading
from simulators.web_requests import TaskFault, TaskFaultKind, WebRequestsSimulator

type Json = dict[str, Any]

_CASHIER = {"cashier": "Кассир 1"}
_MILK_CODE = "0104600000000008215aB7c2\x1d93dGVz"
_PERMISSION = {"request_id": "2ce10bdb-6510-4d37-be04-dd473b98c728", "timestamp": 1798880400000}


async def run_cashier_day(client: DemoClient, agent_url: str, register: WebRequestsSimulator) -> None:
    async def post_json(path: str, body: Json, key: str = "") -> Any:
        return await client.request_json("POST", f"{agent_url}/v1/kkt/{path}", body, key)

    async def sign_sale(label: str, item: Json, cash: str, **fields: Any) -> Any:
        payments = [{"type": "cash", "amount": cash}]
        sale = (
            {"pos_id": "POS-002", "type": "sale", "items": [item], "payments": payments} | _CASHIER | fields
        )
        receipt_id = (await post_json("receipt", sale, label))["receipt_id"]
        receipt = await client.poll_until(
            f"{agent_url}/v1/kkt/receipt/{receipt_id}", lambda it: it["fiscal_doc"]
        )
        number = receipt["fiscal_doc"]["fiscal_doc_number"]
        console.print(f"  {label}: document {number}, change {receipt['change']}. {receipt['message']}")
        return receipt

    print_heading("A cashier's day on an ATOL register.")
    opened = await post_json("open_shift", _CASHIER)
    console.print(f"  Shift {opened['shift']['shift_number']} is open.")
    deposit = await post_json("cash_in", {"amount": "1000.00"}, "float")
    console.print(f"  The float is deposited: {deposit['cash_in_drawer']} in the drawer.")

    milk = _build_item("Молоко", "89.90") | {"marking": {"code": _MILK_CODE, "permission": _PERMISSION}}
    buns = _build_item("Булочка", "15.00") | {"quantity": 7, "discount": "5.00", "total": "100.00"}
    receipts = [
        await sign_sale("Marked milk", milk, "100"),
        await sign_sale("Seven buns for 100", buns, "200"),
    ]
    lines = (f"{line.quantity // 10**6} at {line.price / 100:.2f}" for line in register.receipts[-1].lines)
    console.print(f"    The discount is printed as {' and '.join(lines)}.")
    register.faults.append(TaskFault(TaskFaultKind.RESTART_AFTER, "sell"))
    label = "The server signs, restarts and forgets the task"
    receipts.append(await sign_sale(label, _build_item("Чай", "120.00"), "120"))
    correction = {"type": "self", "base_date": f"{utc_now().astimezone():%Y-%m-%d}"}
    bread = _build_item("Хлеб", "64.50")
    receipts.append(
        await sign_sale("A missed sale", bread, "64.50", type="sale_correction", correction=correction)
    )

    totals = (await post_json("z_report", _CASHIER))["totals"]
    console.print(
        f"  Z report: {totals['sales']['cash']} sold for cash, {totals['cash_in_drawer']} in the drawer."
    )
    # The cloud responds with 404 until the agent has uploaded a receipt.
    await client.poll_until(f"{agent_url}/v1/kkt/buffer/status", lambda status: status["pending"] == 0)
    for receipt in receipts:
        await client.poll_until(
            f"{client.api_url}/api/v1/receipts/{receipt['receipt_id']}", lambda it: it["success"]
        )
    numbers = [receipt["fiscal_doc"]["fiscal_doc_number"] for receipt in receipts]
    drive_numbers = [document.number for document in register.receipts]
    if numbers != drive_numbers or register.faults or Decimal(totals["cash_in_drawer"]) != Decimal("1374.40"):
        raise CommandError(
            f"The agent holds the documents {numbers}, and the register {drive_numbers}: {totals}"
        )
    console.print(
        f"  The register holds {drive_numbers}, and the cloud has confirmed each.", style="bold green"
    )


def _build_item(name: str, price: str) -> Json:
    return {"name": name, "price": price, "quantity": 1, "total": price, "vat_rate": 10}

"""A minimal ERP client for fiscalflow. To try it, set FISCALFLOW_URL and FISCALFLOW_API_KEY, and run

.venv/bin/python examples/erp.py examples/standard-invoice.json
"""

import json
import os
import sys
import time
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from standardwebhooks import Webhook

MAX_ATTEMPTS = 8


class RequestRejectedError(Exception):
    """A 4xx response other than 429. Resending the same request cannot succeed."""


def call_api(path: str, body: object = None) -> Any:
    """Send a request, retrying on network errors, 429 and 5xx. An invoice is never booked twice."""
    headers = {"X-API-Key": os.environ["FISCALFLOW_API_KEY"], "Content-Type": "application/json"}
    data = None if body is None else json.dumps(body).encode()
    request = Request(f"{os.environ['FISCALFLOW_URL']}/api/v1/{path}", data, headers)
    for attempt in range(MAX_ATTEMPTS):
        try:
            with urlopen(request, timeout=30) as response:
                return json.load(response)
        except (OSError, HTTPException) as error:
            if isinstance(error, HTTPError) and error.code < 500 and error.code != 429:
                raise RequestRejectedError(error.read().decode()) from None
            time.sleep(0.5 * 2**attempt)
    raise TimeoutError("No response from fiscalflow. Keep the request, and resend it unchanged later.")


def submit_invoice(request: dict[str, Any]) -> Any:
    """Return the invoice. Unless it is CLEARED or REJECTED, a webhook will report its final status."""
    return call_api("invoices", request)


def correct_invoice(id: str, request: dict[str, Any]) -> Any:
    """Correct the REJECTED invoice `id`, and return its new state."""
    try:
        return call_api(f"invoices/{id}/retry", request)
    except RequestRejectedError:
        # If an earlier attempt applied this correction, this returns it. Otherwise it raises too.
        return submit_invoice(request)


def handle_webhook(secret: str, headers: dict[str, str], body: bytes) -> Any:
    """Fetch the invoice's current state, since deliveries may repeat or arrive out of order."""
    event = Webhook(secret).verify(body, headers)
    return call_api(f"invoices/{event['data']['id']}") if event["type"].startswith("invoice.") else None


if __name__ == "__main__":
    invoice = submit_invoice(json.loads(Path(sys.argv[1]).read_bytes(), parse_float=str))
    print(invoice["status"], invoice["id"], invoice["error_message"] or "")  # noqa: T201

"""Times each API route and console page over HTTP, and validates its response."""

import json
import time
from base64 import b64encode
from collections import defaultdict
from contextlib import closing
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from http.client import HTTPConnection, HTTPResponse
from random import Random
from urllib.parse import urlencode
from uuid import UUID

import lxml.html
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from benchmarks import history, work
from benchmarks.harness import PROJECT_ROOT, encode_request, require, run_load
from benchmarks.history import derive_receipt_id
from benchmarks.sites import BenchmarkSandbox

INVOICE_ROUTE, RECEIPT_ROUTE = "/api/v1/invoices/{invoice_id}", "/api/v1/receipts/{receipt_id}"
DOCUMENT_PAGE_ROUTE = "/console/documents/{id}"
CLEARED_FRAGMENT = '"status":"CLEARED"'
BURST_SIZE = 300


class TimingClient:
    """Records request latencies in `latencies_ms`, by a name of the form "METHOD route[: variant]"."""

    def __init__(self, site: BenchmarkSandbox, seed: int = 0) -> None:
        self._site, self._rng = site, Random(seed)
        self._cookie = ""
        self.latencies_ms: defaultdict[str, list[float]] = defaultdict(list)

    def time_request(
        self,
        name: str,
        expected_text: str,
        body: object = None,
        query: str = "",
        status: int = 200,
        **path: object,
    ) -> HTTPResponse:
        site, (method, route) = self._site, name.partition(": ")[0].split()
        key = site.edge_key if "/edge/" in route else site.key
        headers = {"X-API-Key": key, "Cookie": self._cookie, "Idempotency-Key": f"order-{site.next_number()}"}
        headers["X-Key-Id"] = sha256(site.key.encode()).hexdigest()[:12]
        is_form = route.startswith("/console") and not route.startswith("/console/upload/")
        content = None if body is None else urlencode(body) if is_form else json.dumps(body)
        # One connection per request, because the server closes idle connections.
        connection = HTTPConnection("127.0.0.1", site.port)
        connection.connect()
        started_at = time.perf_counter()
        connection.request(method, route.format(**path) + (query and f"?{query}"), content, headers)
        response = connection.getresponse()
        self.response_text = response.read().decode(errors="replace")
        self.latencies_ms[name].append((time.perf_counter() - started_at) * 1000)
        connection.close()
        is_expected = response.status == status and expected_text in self.response_text + response.getheader(
            "Location", ""
        )
        require(
            is_expected,
            f"{name}: expected {status} with {expected_text!r}, got {response.status}: "
            f"{self.response_text[:1000]}",
        )
        return response

    def sign_in(self) -> None:
        response = self.time_request("POST /console/sign-in", "/console", {"key": self._site.key}, status=303)
        self._cookie = response.getheader("Set-Cookie", "").partition(";")[0]

    def _pick_document_number(self, remainder: int) -> int:
        """Return a random document number, to avoid hits in the server's caches."""
        return self._rng.randrange(self._site.document_count // 100) * 100 + remainder

    def time_lookups(self) -> None:
        time_request, number = self.time_request, self._pick_document_number(50)
        day = (datetime.now(UTC) - timedelta(days=self._rng.randint(2, 28))).date()
        date_query = f"date_from={day}&date_to={day}"

        def pick_invoice_id() -> str:
            return self._site.get_invoice_id(self._pick_document_number(50))

        time_request("GET /health", "ok")
        time_request("GET /metrics", "fiscalflow_documents{")
        time_request("GET /api/v1/invoices", "invoice_number")
        time_request(
            "GET /api/v1/invoices: next",
            "INV-",
            query=f"cursor={json.loads(self.response_text)['next_cursor']}",
        )
        time_request("GET /api/v1/invoices: rejected", "REJECTED", query="status=REJECTED")
        time_request("GET /api/v1/invoices: number", f'"INV-{number}"', query=f"invoice_number=INV-{number}")
        time_request(
            "GET /api/v1/invoices/batch",
            CLEARED_FRAGMENT,
            query=f"ids={','.join(pick_invoice_id() for _ in range(20))}",
        )
        self._time_searches()
        expected_by_suffix = {
            "": CLEARED_FRAGMENT,
            "/xml": "<Invoice",
            "/logs": "INV-",
            "/events": "Completed",
        }
        for suffix, expected_text in (expected_by_suffix | {"/qr.png": "PNG", "/qr.svg": "<svg"}).items():
            time_request(f"GET {INVOICE_ROUTE}{suffix}", expected_text, invoice_id=pick_invoice_id())
        time_request(f"GET {INVOICE_ROUTE}/pdf", "%PDF", invoice_id=pick_invoice_id())
        time_request("GET /api/v1/branding", "footer")
        time_request("GET /api/v1/receipts", "receipt_id")
        time_request("GET /api/v1/receipts: day", str(day), query=date_query)
        time_request(
            f"GET {RECEIPT_ROUTE}",
            CLEARED_FRAGMENT,
            receipt_id=derive_receipt_id(self._pick_document_number(55)),
        )
        time_request(
            f"GET {RECEIPT_ROUTE}/events",
            "Completed",
            receipt_id=derive_receipt_id(self._pick_document_number(55)),
        )
        time_request("GET /api/v1/shops", "shop-299")
        time_request("GET /api/v1/webhooks/deliveries", "deliveries")
        time_request("GET /api/v1/edge/owner", "shop-1")
        time_request("GET /api/v1/edge/history", '"is_complete":true')
        time_request("GET /api/v1/edge/unit", "shop-1")

        self.sign_in()
        time_request("GET /console", "INV-")
        time_request("GET /console: days", "INV-", query="by=day")
        time_request("GET /console/attention", "INV-")
        time_request("GET /console/shops", "shop-")
        # Each query returns a full page at both store sizes.
        queries_by_variant = {
            "all": "",
            "in doubt": "state=in_doubt",
            "unit": "place=main",
            "day": date_query,
            "search": "q=inv",
            "search buyer": "q=noor",
            "search number": f"q=INV-{number}",
            "previous page": "page=2",
        }
        for variant, query in queries_by_variant.items():
            time_request(f"GET /console/documents: {variant}", 'class="number"', query=query)
        time_request("GET /console/documents: shop", "kiosk</bdi>", query="place=kiosk")
        for suffix, expected_text in {
            "": "Completed",
            "/qr.svg": "<svg",
            "/xml": "<Invoice",
            "/request": "INV-",
            "/pdf": "%PDF",
        }.items():
            time_request(f"GET {DOCUMENT_PAGE_ROUTE}{suffix}", expected_text, id=pick_invoice_id())
        time_request(
            f"GET {DOCUMENT_PAGE_ROUTE}/exchanges/{{number}}/{{side}}",
            "REPORTED",
            id=pick_invoice_id(),
            number=1,
            side="answer",
        )
        unused_number = history.sample_document_numbers(self._site.document_count, history.REJECTED)[-1]
        self._time_correction(self._site.get_invoice_id(unused_number))
        time_request("GET /console/reports", "Select a period")
        self._time_upload()
        # The form names each document that it applies to, so both sizes must have as many matches.
        time_request("GET /console/bulk", "It was booked", query="verb=decide&kind=receipt")
        time_request("GET /console/{path}", "no such page", status=404, path="nowhere")

    def _time_correction(self, id: str) -> None:
        self.time_request(f"GET {DOCUMENT_PAGE_ROUTE}/correct", "line_items", id=id)
        form = dict(lxml.html.fromstring(self.response_text).xpath("//main//form")[0].form_values())
        form["field.note"] = "Corrected"
        self.time_request(f"POST {DOCUMENT_PAGE_ROUTE}/correct", "1 change", form, id=id)

    def _time_upload(self) -> None:
        time_request, now = self.time_request, datetime.now(UTC).isoformat(timespec="seconds")
        time_request("GET /console/upload", "Upload invoices")
        rows = [f"INV-{self._site.next_number()},{now},Office chair,2,350,15" for _ in range(10)]
        content = "\n".join(["invoice_number,invoice_date,item_name,quantity,unit_price,tax_rate", *rows])
        file = {"file": {"content": b64encode(content.encode()).decode()}}
        time_request("POST /console/upload/read", "INV-", file)
        requests = [{"request": invoice["request"]} for invoice in json.loads(self.response_text)["invoices"]]
        time_request("POST /console/upload/check", '"ready"', {"entries": requests})
        time_request("POST /console/upload/send", '"pending"', {"entries": requests})
        ids = [{"id": result["id"]} for result in json.loads(self.response_text)]
        time_request("POST /console/upload/status", "805.00 SAR", {"entries": ids})
        errors = {"0": [{"code": "REFUSED", "message": "Refused."}]}
        time_request("POST /console/upload/errors", "Refused.", file | {"errors": errors})

    def _time_searches(self) -> None:
        """Time terms that match one document, a third of all, all and none. Each page has one size."""
        invoice_number, receipt_number = self._pick_document_number(50), self._pick_document_number(55)
        day = (datetime.now(UTC) - timedelta(days=self._rng.randint(2, 28))).date()
        searches = {
            "invoices: search number": ({"q": f"INV-{invoice_number}"}, f'"INV-{invoice_number}"'),
            "invoices: search all": ({"q": "inv"}, "INV-"),
            "invoices: search buyer": ({"q": "noor trad"}, "Al Noor"),
            "invoices: search buyer until": ({"q": "الافق", "date_to": day, "limit": 10}, "الأفق"),
            "invoices: search nothing": ({"q": "nobody"}, '"invoices":[]'),
            "receipts: search sign": ({"q": 2840555000 + receipt_number}, derive_receipt_id(receipt_number)),
        }
        for name, (query, expected_text) in searches.items():
            self.time_request(f"GET /api/v1/{name}", expected_text, query=urlencode(query))

    def time_actions(self) -> None:
        time_request, site = self.time_request, self._site
        time_request("PATCH /api/v1/branding", "Thank you", {"footer": "Thank you"})
        audit_fields = {"by": "benchmark", "reason": "Timing"}
        decision = audit_fields | {"booked": True}
        time_request(
            f"POST {INVOICE_ROUTE}/retry",
            CLEARED_FRAGMENT,
            invoice_id=site.get_invoice_id(site.next_unused_number(history.REJECTED)),
        )
        in_doubt_id = site.get_invoice_id(site.next_unused_number(history.IN_DOUBT))
        time_request(f"POST {INVOICE_ROUTE}/decision", CLEARED_FRAGMENT, decision, invoice_id=in_doubt_id)
        time_request(
            f"POST {RECEIPT_ROUTE}/retry",
            CLEARED_FRAGMENT,
            receipt_id=derive_receipt_id(site.next_unused_number(history.ONLINE_REJECTED)),
        )
        in_doubt_id = derive_receipt_id(site.next_unused_number(history.ONLINE_IN_DOUBT))
        time_request(f"POST {RECEIPT_ROUTE}/decision", CLEARED_FRAGMENT, decision, receipt_id=in_doubt_id)
        id = site.get_invoice_id(self._pick_document_number(50))
        form = self._fetch_form(DOCUMENT_PAGE_ROUTE.format(id=id))
        time_request(f"POST {DOCUMENT_PAGE_ROUTE}", "done=reset", form | audit_fields, status=303, id=id)
        form = self._fetch_form("/console/bulk?verb=reset&place=kiosk&state=accepted")
        time_request("POST /console/bulk", "10 documents", form | audit_fields)
        # No shop has this installation, so every shop is read and each round has the same work.
        removal = {"key_id": form["key_id"], "installation": UUID(int=0)} | audit_fields
        time_request("POST /console/shops/remove", "removed=1", removal, status=303)

    def _fetch_form(self, path: str) -> dict[str, str]:
        """Return the hidden fields of the page's only action form. This request is not timed."""
        with closing(HTTPConnection("127.0.0.1", self._site.port)) as connection:
            connection.request("GET", path, headers={"Cookie": self._cookie})
            page = lxml.html.fromstring(connection.getresponse().read())
        return {field.name: field.value for field in page.xpath("//main//input[@type='hidden']")}

    def time_intake(self) -> None:
        time_request, next_number, now = (
            self.time_request,
            self._site.next_number,
            datetime.now(UTC).isoformat(),
        )
        time_request(
            "POST /api/v1/invoices", CLEARED_FRAGMENT, work.build_invoice(next_number()) | work.BUYER
        )
        time_request("POST /api/v1/invoices/validate", '"valid":true', work.build_invoice(next_number()))
        time_request("POST /api/v1/receipts", CLEARED_FRAGMENT, work.build_sale(next_number()))
        time_request(
            "POST /api/v1/invoices/batch", '"stored"', [work.build_invoice(next_number()) for _ in range(10)]
        )
        shop = {"installation": str(UUID(int=1))}
        uploads = [
            {"receipt_id": derive_receipt_id(number), "sequence": number, "sale": work.build_sale(number)}
            | {"sold_at": now, "hlc": "0", "signer": "register"}
            for number in [next_number() for _ in range(10)]
        ]
        time_request(
            "POST /api/v1/edge/receipts", ",".join(['{"result":"stored"}'] * 10), shop | {"receipts": uploads}
        )
        heartbeat = dict.fromkeys(("last_sequence", "synced_through", "backlog", "dead_letters"), 0)
        heartbeat |= shop | {"sent_at": now, "health": "healthy", "register": "ready"}
        time_request("POST /api/v1/edge/heartbeat", "missing", heartbeat)
        seller = json.loads((PROJECT_ROOT / "examples/seller.json").read_bytes())
        time_request(
            "POST /api/v1/edge/unit",
            "unit",
            {"seller": seller, "token": _generate_token(), "secret": "secret"},
        )

    def time_burst(self) -> None:
        """Time concurrent requests, so that commits are batched and index maintenance is measurable."""
        site = self._site
        for route, build_document in (
            ("/api/v1/invoices", work.build_invoice),
            ("/api/v1/receipts", work.build_sale),
        ):
            requests = [
                encode_request(
                    "POST",
                    route,
                    build_document(number),
                    {"X-API-Key": site.key, "Idempotency-Key": f"order-{number}"},
                )
                for number in [site.next_number() for _ in range(BURST_SIZE)]
            ]
            result = run_load(site.port, requests, 32)
            require(
                all(CLEARED_FRAGMENT.encode() in body for body in result.bodies),
                f"{route}: not all documents were cleared",
            )
            self.latencies_ms[f"POST {route}: burst"].append(result.seconds / BURST_SIZE * 1000)

    def time_large_invoice(self, line_count: int) -> None:
        invoice = work.build_invoice(self._site.next_number(), line_count) | work.BUYER
        self.time_request("POST /api/v1/invoices/validate", '"valid":true', invoice)
        self.time_request("POST /api/v1/invoices", CLEARED_FRAGMENT, invoice)
        id = json.loads(self.response_text)["id"]
        self.time_request(f"GET {INVOICE_ROUTE}", CLEARED_FRAGMENT, invoice_id=id)
        self.time_request(f"GET {INVOICE_ROUTE}/xml", f"<cbc:ID>{line_count}</cbc:ID>", invoice_id=id)
        self.time_request(f"GET {INVOICE_ROUTE}/logs", "INV-", invoice_id=id)
        self.time_request(f"GET {DOCUMENT_PAGE_ROUTE}", "Completed", id=id)


def _generate_token() -> str:
    """Return a new certificate, encoded as ZATCA's binarySecurityToken."""
    key, name, now = ec.generate_private_key(ec.SECP256K1()), x509.Name([]), datetime.now(UTC)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + timedelta(days=365))
    return b64encode(
        b64encode(builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.DER))
    ).decode()

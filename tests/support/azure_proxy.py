"""A proxy in front of the Azure emulators that records calls, enforces limits and injects faults."""

import json
import re
from base64 import b64decode
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from random import Random

import aiohttp
from aiohttp import web
from yarl import URL

from adapters.azure import layout

FAULTS = ("429", "503", "stale", "empty page", "response lost", "503 after write")
REQUEST_CHARGE = 2.5
"""Reported for every Cosmos DB call, as the emulator computes no request units."""

_FIRST_PAGE_TOKEN = "from-the-start"
_UNFORWARDED_HEADERS = ("host", "content-length", "transfer-encoding", "connection", "keep-alive")
_FORBIDDEN_KEY_CHARACTER = re.compile(r"[/\\#?\x00-\x1f\x7f-\x9f]")
_INDEXED_PATHS = {
    # Cosmos DB always indexes the ID and the time of the last write.
    container["id"]: {
        "id",
        "_ts",
        *(path["path"][1:-2] for path in container["indexingPolicy"]["includedPaths"]),
    }
    for container in layout.CONTAINERS
}


@dataclass
class ProxiedCall:
    service: str
    method: str
    path: str
    body: bytes
    is_query: bool
    status: int | None = None
    response_body: bytes = b""

    @property
    def is_checkpoint(self):
        return "chain-head" in self.path or b"chain-head" in self.body

    @property
    def is_write(self):
        return self.method != "GET" and not self.is_query

    @property
    def applicable_faults(self):
        """The faults that the real service can produce for this call. Only Cosmos DB has stale reads."""
        can_be_stale = self.service == "cosmos" and "/docs" in self.path and not self.is_write
        applicability = (True, True, can_be_stale, self.is_query, self.is_write, self.is_write)
        return [fault for fault, is_applicable in zip(FAULTS, applicability, strict=True) if is_applicable]


class AzureProxy:
    def __init__(self, seed=0):
        self.calls = []
        self.injected_counts = Counter()
        self.fault_probability = 0
        """The probability of each applicable fault, per call."""
        self.on_forwarded = lambda call: None
        self.pending_faults = []
        self._rng = Random(seed)

    def inject_fault(self, fault, path="", times=1):
        """Inject `fault` into the next `times` applicable calls whose path contains `path`.

        `fault` is one of FAULTS, an HTTP status, or STATUS/SUBSTATUS.
        """
        self.pending_faults += [(fault, path)] * times

    def pop_call_counts(self):
        """Return the number of calls to each service, without the periodic checkpoints, and clear `calls`."""
        calls, self.calls = self.calls, []
        return Counter(call.service for call in calls if not call.is_checkpoint)

    @asynccontextmanager
    async def proxy_services(self, settings):
        """Yield a copy of `settings` whose service URLs point to this proxy."""
        async with AsyncExitStack() as stack:
            self._session = await stack.enter_async_context(aiohttp.ClientSession(auto_decompress=False))
            urls = {}
            for service in ("tables", "blobs", "cosmos", "topic"):
                if url := getattr(settings, f"{service}_url"):
                    urls[f"{service}_url"] = await self._start_listener(stack, service, URL(url))
            yield settings.model_copy(update=urls)

    async def _start_listener(self, stack, service, target):
        async def handle_request(request):
            return await self._handle_request(service, target.origin(), request.clone(client_max_size=2**27))

        runner = web.ServerRunner(web.Server(handle_request, access_log=None), shutdown_timeout=0.1)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        return str(target.with_port(runner.addresses[0][1]))

    async def _handle_request(self, service, origin, request):
        is_query = "$filter" in request.query or "x-ms-documentdb-isquery" in request.headers
        call = ProxiedCall(service, request.method, request.path, await request.read(), is_query)
        self.calls.append(call)
        if violation := _find_limit_violation(call):
            call.status = 400
            return web.json_response({"message": violation}, status=400)
        fault = self._select_fault(call)
        if _is_status_fault(fault):
            return _build_error_response(*map(int, fault.split("/")))
        if fault == "empty page":
            return _build_empty_page(service, request)

        response = await self._forward_request(origin, request, call)
        if service == "cosmos":
            response.headers["x-ms-request-charge"] = str(REQUEST_CHARGE)
        self.on_forwarded(call)
        if fault == "response lost" and request.transport:
            request.transport.abort()
        if fault == "503 after write":
            return _build_error_response(503)
        return self._build_stale_response(call, response) if fault == "stale" else response

    def _select_fault(self, call):
        for fault, path in self.pending_faults:
            if path in call.path and (_is_status_fault(fault) or fault in call.applicable_faults):
                self.pending_faults.remove((fault, path))
                break
        else:
            fault = next(
                (fault for fault in call.applicable_faults if self._rng.random() < self.fault_probability), ""
            )
        if fault:
            self.injected_counts[fault] += 1
        return fault

    async def _forward_request(self, origin, request, call):
        path = re.sub(rf"&?Next\w+Key={_FIRST_PAGE_TOKEN}", "", request.raw_path)
        headers = {
            name: value
            for name, value in filter_forwarded_headers(request.headers)
            if value != _FIRST_PAGE_TOKEN
        }
        async with self._session.request(
            call.method,
            URL(f"{origin}{path}", encoded=True),
            headers=headers,
            data=call.body or None,
            skip_auto_headers=("Content-Type", "Accept", "Accept-Encoding"),
        ) as upstream_response:
            call.status, call.response_body = upstream_response.status, await upstream_response.read()
            return web.Response(
                status=upstream_response.status,
                body=call.response_body,
                headers=filter_forwarded_headers(upstream_response.headers),
            )

    def _build_stale_response(self, call, response):
        """Simulate a lagging replica by omitting one item, not necessarily the latest."""
        if not call.is_query:
            return web.json_response({"code": "NotFound"}, status=404)
        page = json.loads(call.response_body)
        if items := page.get("Documents"):
            del items[self._rng.randrange(len(items))]
        response.body = json.dumps(page).encode()
        return response


def filter_forwarded_headers(headers):
    return [(name, value) for name, value in headers.items() if name.lower() not in _UNFORWARDED_HEADERS]


def _is_status_fault(fault):
    return fault.replace("/", "").isdigit()


def _build_error_response(status, sub_status=0):
    headers = {"x-ms-retry-after-ms": "5", "x-ms-substatus": str(sub_status)}
    return web.json_response({"message": "injected"}, status=status, headers=headers)


def _build_empty_page(service, request):
    """Return an empty page whose continuation token points to the requested page."""
    if service == "cosmos":
        token = request.headers.get("x-ms-continuation", _FIRST_PAGE_TOKEN)
        return web.json_response({"Documents": [], "_count": 0}, headers={"x-ms-continuation": token})
    names = ("NextPartitionKey", "NextRowKey")
    tokens = {f"x-ms-continuation-{name}": request.query.get(name, _FIRST_PAGE_TOKEN) for name in names}
    return web.json_response({"value": []}, headers=tokens)


def _find_limit_violation(call):
    """Return why the real service would reject `call`, if it would. The emulators may accept it."""
    if call.service == "tables" and call.is_write:
        entities = [json.loads(line) for line in call.body.splitlines() if line.startswith(b"{")]
        return next(filter(None, map(_find_entity_violation, entities)), None)
    if call.service == "cosmos" and call.is_query:
        filtered_paths = re.findall(r"\bc\.([\w.]+)", json.loads(call.body)["query"].partition("WHERE")[2])
        unindexed_paths = {path.replace(".", "/") for path in filtered_paths} - _INDEXED_PATHS[
            call.path.split("/")[4]
        ]
        if unindexed_paths:
            return f"{unindexed_paths} is not indexed"
        return _find_sort_violation(call.path.split("/")[4], json.loads(call.body)["query"])
    if call.service == "cosmos" and call.body:
        item = json.loads(call.body)
        if len(call.body) > 2_000_000 or len(item.get("operations", ())) > 10:
            return "the item or patch is too large"
        return _FORBIDDEN_KEY_CHARACTER.search(item.get("id", "")) and "the ID has a forbidden character"
    return None


def _find_sort_violation(container_id, query):
    """An ORDER BY of several properties needs a composite index with the same order, or its opposite."""
    sort_keys = re.findall(r"c\.([\w.]+)( DESC)?", query.partition("ORDER BY")[2])
    [container] = (container for container in layout.CONTAINERS if container["id"] == container_id)
    indexed_keys = [
        [(field["path"][1:].replace("/", "."), " DESC" * (field["order"] == order)) for field in index]
        for index in container["indexingPolicy"]["compositeIndexes"]
        for order in ("descending", "ascending")
    ]
    return len(sort_keys) > 1 and sort_keys not in indexed_keys and "ORDER BY has no composite index"


def _find_entity_violation(entity):
    sizes = [
        len(b64decode(value)) if entity.get(f"{name}@odata.type") == "Edm.Binary" else 2 * len(str(value))
        for name, value in entity.items()
    ]
    if max(sizes) > 64 * 1024 or sum(sizes) > 1024 * 1024:
        return "the entity or a property is too large"
    keys = entity.get("PartitionKey", "") + entity.get("RowKey", "")
    return _FORBIDDEN_KEY_CHARACTER.search(keys) and "a key has a forbidden character"

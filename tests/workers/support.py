"""Runs a host with several workers, and connects to a chosen one."""

import http.client
import json
from contextlib import ExitStack, closing, contextmanager, suppress
from urllib.parse import urlsplit

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import request_json, start_process, wait_until

ASYNC_HEADERS = {"Prefer": "respond-async"}


class Client(http.client.HTTPConnection):
    """One keep-alive connection, and so one worker."""

    def __init__(self, url, key):
        super().__init__(urlsplit(url).netloc, timeout=30)
        self.key = key
        self.connect()

    def send_request(self, path, body=None, headers=None):
        data = None if body is None else json.dumps(body).encode()
        self.request("POST" if data else "GET", path, data, {"X-API-Key": self.key, **(headers or {})})
        response = self.getresponse()
        is_json = response.headers.get_content_type() == "application/json"
        return response.status, json.load(response) if is_json else response.read().decode()

    def fetch_metric(self, name, **labels):
        families = text_string_to_metric_families(self.send_request("/metrics")[1])
        (value,) = (
            sample.value
            for family in families
            for sample in family.samples
            if (sample.name, sample.labels) == (name, labels)
        )
        return value


class Host:
    def __init__(self, process, data, stack):
        self.process, self.url, self.data, self._stack = process, process.url, data, stack
        sandbox = json.loads((data / "sandbox.json").read_text())
        self.key, self.other_tenant_key = (tenant["api_key"] for tenant in sandbox["tenants"])
        self._simulator_url = sandbox["simulator"]

    def list_children(self):
        children = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                if "fiscalflow.runtime.workers.child" in child.cmdline():
                    children.append(child)
        return children

    def list_workers(self):
        return [psutil.Process(self.process.pid), *self.list_children()]

    def open_client(self, key=None):
        """Return a new client, with the `worker` process that serves it."""
        client = self._stack.enter_context(closing(Client(self.url, key or self.key)))
        client.send_request("/absent")
        address = client.sock.getsockname()
        (client.worker,) = (
            worker
            for worker in self.list_workers()
            if address in (connection.raddr for connection in worker.net_connections())
        )
        return client

    def connect_to_worker(self, worker, key=None):
        """Wait until `worker` serves. Earlier clients stay connected, which makes it the least busy."""
        return wait_until(lambda: (client := self.open_client(key)).worker == worker and client)

    def connect_to_each_worker(self, key=None):
        return [self.connect_to_worker(worker, key) for worker in self.list_workers()]

    def call_simulator(self, path, body=None):
        return request_json(f"{self._simulator_url}/control/{path}", body)[1]


@contextmanager
def start_host(data, *flags, workers=2, **options):
    arguments = ("serve", "--sandbox", "--data", data, "--port", 0, "--workers", workers, *flags)
    with start_process(*arguments, **options) as process, ExitStack() as stack:
        yield Host(process, data, stack)


def wait_for_status(client, invoice, status):
    # Shorter than a lease, so that the wait fails if only its expiry resumes the document.
    path = f"/api/v1/invoices/{invoice['id']}"
    wait_until(lambda: client.send_request(path)[1]["status"] == status, timeout_seconds=45)


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True

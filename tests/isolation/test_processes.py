"""A real host and a real edge agent, with 1,024 descriptors and a memory cap, under abusive clients."""

import itertools
import json
import os
import resource
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from fiscalflow.runtime.descriptors import raise_descriptor_limit
from tests.isolation.sockets import connect, encode_post_headers, read_response
from tests.support import processes
from tests.support.processes import read_sandbox_tenant, request_json, start_process
from tests.support.samples import make_sale, make_standard_invoice

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and prlimit")]

MEBIBYTE = 1024 * 1024
MEMORY_CAP_BYTES = 512 * MEBIBYTE
_document_numbers = itertools.count()


class Server:
    def __init__(self, process, directory, is_agent):
        self.url, self.pid, self.directory, self.is_agent = process.url, process.pid, directory, is_agent
        self.key = "" if is_agent else read_sandbox_tenant(directory)["api_key"]
        self.path = "/v1/kkt/receipt" if is_agent else "/api/v1/invoices"
        self.max_body_bytes = (4 if is_agent else 10) * MEBIBYTE

    def encode_headers(self, content_length):
        return encode_post_headers(self.path, content_length, {"X-API-Key": self.key, "Idempotency-Key": "k"})

    def assert_sale_succeeds(self):
        number = f"N-{next(_document_numbers)}"
        body = make_sale() if self.is_agent else make_standard_invoice(number)
        _, view = request_json(self.url + self.path, body, self.key, {"Idempotency-Key": number})
        assert view.get("status") == ("printed" if self.is_agent else "CLEARED"), view

    def read_memory_bytes(self, field):
        return int(Path(f"/proc/{self.pid}/status").read_text().split(f"{field}:")[1].split()[0]) * 1024

    def reset_peak_memory(self):
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")
        return self.read_memory_bytes("VmRSS")


@pytest.fixture(scope="module", params=["host", "agent"])
def server(request, tmp_path_factory):
    directory, is_agent = tmp_path_factory.mktemp("data"), request.param == "agent"
    arguments = ("edge", "run") if is_agent else ("serve",)
    settings = {"edge_language": "en"} if is_agent else {}
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            limited_shell = ["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh"]
            patch.setattr(processes, "CLI_COMMAND", limited_shell + processes.CLI_COMMAND)
            process = stack.enter_context(
                start_process(*arguments, "--sandbox", "--data", directory, "--port", 0, **settings)
            )
        server = Server(process, directory, is_agent)
        server.assert_sale_succeeds()
        cap_bytes = server.read_memory_bytes("VmData") + MEMORY_CAP_BYTES
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (cap_bytes, cap_bytes))
        yield server


def test_a_69_mb_header_gets_431_and_is_not_buffered(server):
    initial_bytes = server.reset_peak_memory()
    with connect(
        server.url, b"GET /health HTTP/1.1\r\nHost: 127.0.0.1\r\nX: " + b"x" * 69_000_000
    ) as connection:
        assert read_response(connection)[0] == 431
    assert server.read_memory_bytes("VmHWM") - initial_bytes < 5 * MEBIBYTE


def test_1100_idle_and_half_sent_connections_do_not_stop_sales(server):
    raise_descriptor_limit()
    partial_requests = itertools.cycle([b"", b"POST /v1/kkt/rec", server.encode_headers(100) + b"{"])
    with ExitStack() as stack:
        for data in itertools.islice(partial_requests, 1100):
            stack.enter_context(connect(server.url, data))
        server.assert_sale_succeeds()
        assert len(list(Path(f"/proc/{server.pid}/fd").iterdir())) < 600


@pytest.mark.parametrize("element", [b"[[[[[[[[[[[[[[[[[[[[]]]]]]]]]]]]]]]]]]]],", b'"",'])
def test_a_body_of_tiny_values_is_refused_before_it_is_decoded(server, element):
    body = b"[%b0]" % (element * (server.max_body_bytes // len(element) - 3))
    initial_bytes = server.reset_peak_memory()
    with connect(server.url, server.encode_headers(len(body)) + body) as connection:
        status, response_body = read_response(connection)
    assert (status, "The JSON has more than" in json.dumps(response_body)) == (422, True)
    assert server.read_memory_bytes("VmHWM") - initial_bytes < 10 * len(body)


def test_100_stalled_bodies_are_limited_by_the_body_quota(server):
    initial_bytes, body_bytes = server.reset_peak_memory(), 4 * MEBIBYTE
    stalled_request = server.encode_headers(body_bytes) + b" " * (body_bytes - 1)
    with ExitStack() as stack:
        connections = [stack.enter_context(connect(server.url, stalled_request)) for _ in range(100)]
        status, response_body = read_response(connections[-1])
        assert (status, "share of the limit of" in response_body["detail"]) == (429, True)
        server.assert_sale_succeeds()
        assert server.read_memory_bytes("VmHWM") - initial_bytes < 10 * server.max_body_bytes


# A command whose writes are slow, so that it almost always holds the lock, as `retry --all` does.
BUSY_COMMAND = """
import pathlib, sys, time
from adapters.sqlite.store import open_database
from fiscalflow.runtime.runner import run_command

def write_slowly(connection):
    print(flush=True)
    time.sleep(0.1)

async def write_repeatedly():
    database = open_database(pathlib.Path(sys.argv[1]))
    while True:
        await database.write(write_slowly)

run_command(write_repeatedly())
"""


@pytest.mark.parametrize("server", ["host"], indirect=True)
def test_ctrl_z_on_a_command_does_not_block_the_servers_writes(server):
    arguments = [sys.executable, "-c", BUSY_COMMAND, server.directory / "fiscalflow.db"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, process_group=0) as command:
        try:
            for _ in range(2):
                assert command.stdout.readline()
                command.send_signal(signal.SIGTSTP)
                assert os.WIFSTOPPED(os.waitpid(command.pid, os.WUNTRACED)[1])
                server.assert_sale_succeeds()
                command.send_signal(signal.SIGCONT)
        finally:
            command.kill()

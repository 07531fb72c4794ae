"""Runs the contract of `HttpTransport` against the agent's own transport, over real sockets."""

import asyncio
import socket
from contextlib import aclosing

import pytest

from edge_agent.cloud_transport import CloudTransport
from tests.adapters import test_transport as contract
from tests.adapters.test_transport import OK_RESPONSE, expect_transport_error, run_server

test_a_refused_connection_sent_nothing = contract.test_a_refused_connection_sent_nothing
test_a_tls_handshake_timeout_sent_nothing = contract.test_a_tls_handshake_timeout_sent_nothing


@pytest.fixture
async def transport():
    async with aclosing(CloudTransport()) as transport:
        yield transport


@pytest.mark.parametrize("response", ["close", "reset", "hang", OK_RESPONSE[:-1], b"not HTTP\r\n\r\n"])
async def test_a_failed_request_may_have_arrived_and_does_not_block_the_next(transport, response):
    async with run_server(OK_RESPONSE, response, OK_RESPONSE) as (url, requests):
        await transport.send_request("GET", f"{url}/чек?a=%3A", {}, None, 5)
        with pytest.raises(contract.TransportError) as raised:
            await transport.send_request("GET", url, {}, None, 0.2)
        assert (raised.value.may_have_arrived, len(requests)) == (True, 2)
        assert (await transport.send_request("GET", url, {}, None, 5)).body == b"ok"
    assert b"/%D1%87%D0%B5%D0%BA?a=%3A " in requests[0]


@pytest.mark.parametrize("key", ["hidden\r\nInjected: 1", "hidden ключ"])
async def test_a_header_that_cannot_be_sent_is_not_quoted(transport, key):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        error = await expect_transport_error(transport, url, {"X-API-Key": key})
    assert (error.may_have_arrived, str(error)) == (False, "the URL or a header is not valid")


async def test_a_connection_is_reused_until_the_server_closes_it(transport):
    async def handle_connection(reader, writer):
        for _ in range(2):
            await reader.readuntil(b"\r\n\r\n")
            client_addresses.append(writer.get_extra_info("peername"))
            writer.write(OK_RESPONSE)
        writer.close()
        await writer.wait_closed()
        closed_event.set()

    client_addresses, closed_event = [], asyncio.Event()
    async with await asyncio.start_server(handle_connection, "127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/"
        for _ in range(2):
            closed_event.clear()
            for _ in range(2):
                await transport.send_request("GET", url, {}, None, 5)
            await closed_event.wait()
    assert (len(client_addresses), len(set(client_addresses))) == (4, 2)


async def test_a_broken_address_family_costs_one_attempt_once(transport, monkeypatch):
    class BrokenIpv6Socket(socket.socket):
        def __init__(self, family=-1, *arguments, **options):
            if family == socket.AF_INET6:
                failed_families.append(family)
                raise TimeoutError
            super().__init__(family, *arguments, **options)

    def resolve_host(host, port, *arguments, **options):
        addresses = ["::1", "::1", "::1", "127.0.0.1"] if host == "localhost" else [host]
        return [
            (
                socket.AF_INET6 if ":" in address else socket.AF_INET,
                socket.SOCK_STREAM,
                0,
                "",
                (address, port),
            )
            for address in addresses
        ]

    failed_families = []
    async with run_server(OK_RESPONSE, OK_RESPONSE) as (url, _):
        monkeypatch.setattr(socket, "getaddrinfo", resolve_host)
        monkeypatch.setattr(socket, "socket", BrokenIpv6Socket)
        for _ in range(2):
            response = await transport.send_request("GET", url.replace("127.0.0.1", "localhost"), {}, None, 5)
            assert response.body == b"ok"
            await transport.aclose()
    assert failed_families == [socket.AF_INET6]


async def test_a_cancelled_request_does_not_block_the_next(transport):
    async with run_server("hang", OK_RESPONSE) as (url, requests):
        task = asyncio.create_task(transport.send_request("GET", url, {}, None, 60))
        while not requests:
            await asyncio.sleep(0.005)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        assert (await transport.send_request("GET", url, {}, None, 5)).body == b"ok"


async def test_a_certificate_is_trusted_only_from_the_systems_store(tmp_path, monkeypatch):
    monkeypatch.setattr(contract, "HttpTransport", CloudTransport)
    await contract.test_a_certificate_is_trusted_only_from_the_systems_store(tmp_path, monkeypatch)

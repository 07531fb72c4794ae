"""Tests `may_have_arrived` over real sockets. An incorrect False would duplicate a sale."""

import asyncio
import socket
import ssl
import subprocess
import sys
import time
from contextlib import aclosing, asynccontextmanager
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from adapters.transport import HttpTransport, TransportError

OK_RESPONSE = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nSet-Cookie: a=b\r\nretry-after: 7\r\n\r\nok"
SECRET_PATH = "/hidden-token"


@pytest.fixture
async def transport():
    async with aclosing(HttpTransport()) as transport:
        yield transport


@asynccontextmanager
async def run_server(*responses, tls=None):
    """Serve one item of `responses` per request: bytes to send, or "close", "reset" or "hang"."""
    requests, remaining = [], list(responses)

    async def handle_connection(reader, writer):
        while remaining and (request := await reader.read(65536)):
            requests.append(request)
            response = remaining.pop(0)
            if response == "hang":
                await reader.read()
            elif response == "reset":
                writer.get_extra_info("socket").setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, b"\1\0\0\0\0\0\0\0"
                )
            elif response != "close":
                writer.write(response)
                continue
            break
        writer.close()

    async with await asyncio.start_server(handle_connection, "127.0.0.1", 0, ssl=tls) as listener:
        port = listener.sockets[0].getsockname()[1]
        yield f"{'https://localhost' if tls else 'http://127.0.0.1'}:{port}{SECRET_PATH}", requests
        listener.close_clients()  # Otherwise closing waits for the client's idle timeout.


async def expect_transport_error(transport, url, headers=None):
    with pytest.raises(TransportError) as raised:
        await transport.send_request("POST", url, headers or {}, b"sale", 0.4)
    assert SECRET_PATH not in str(raised.value)
    return raised.value


@pytest.mark.parametrize("reused", [False, True])
@pytest.mark.parametrize("response", ["close", "reset", "hang", OK_RESPONSE[:-1], b"not HTTP\r\n\r\n"])
async def test_a_sent_request_may_have_arrived_and_is_not_repeated(transport, response, reused):
    async with run_server(*[OK_RESPONSE] * reused, response, OK_RESPONSE) as (url, requests):
        if reused:
            await transport.send_request("POST", url, {}, b"first", 0.4)
        assert (await expect_transport_error(transport, url)).may_have_arrived
        assert len(requests) == 1 + reused


async def test_calls_with_similar_timeouts_share_a_client(transport):
    async with run_server(*[OK_RESPONSE] * 50) as (url, _):
        for index in range(50):
            await transport.send_request("POST", url, {}, b"sale", 15 - index / 10)
    assert len(transport._clients) == 1


async def test_a_refused_connection_sent_nothing(transport):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        error = await expect_transport_error(
            transport, f"http://127.0.0.1:{unused.getsockname()[1]}{SECRET_PATH}"
        )
    assert not error.may_have_arrived
    assert "refused" in str(error)


async def test_a_tls_handshake_timeout_sent_nothing(transport):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        error = await expect_transport_error(
            transport, f"https://127.0.0.1:{listener.getsockname()[1]}{SECRET_PATH}"
        )
    assert not error.may_have_arrived


async def test_a_header_that_cannot_be_sent_is_not_quoted(transport):
    async with run_server(OK_RESPONSE) as (url, requests):
        error = await expect_transport_error(transport, url, {"Token": "hidden\r\nInjected: 1"})
    assert (error.may_have_arrived, requests) == (False, [])
    assert "hidden" not in str(error)


@pytest.mark.parametrize(
    "corrupt_url", [lambda url: url.replace("http", "ftp"), lambda url: url + "a" * 70_000]
)
async def test_an_invalid_url_is_not_quoted(transport, corrupt_url):
    async with run_server(OK_RESPONSE) as (url, requests):
        error = await expect_transport_error(transport, corrupt_url(url))
    assert (error.may_have_arrived, requests) == (False, [])


async def test_no_redirect_cookie_or_proxy_is_followed(transport, monkeypatch):
    redirect = b"HTTP/1.1 307 Moved\r\nLocation: /other\r\nContent-Length: 0\r\n\r\n"
    async with (
        run_server(OK_RESPONSE) as (proxy, proxy_requests),
        run_server(OK_RESPONSE, redirect, OK_RESPONSE) as (url, requests),
    ):
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("NO_PROXY", "")
        first = await transport.send_request("GET", url, {}, None, 5)
        second = await transport.send_request("POST", url, {}, b"sale", 5)
    assert (first.body, first.headers["Retry-After"], second.status) == (b"ok", "7", 307)
    assert (len(requests), proxy_requests) == (2, [])
    assert b"cookie" not in requests[1].lower()


async def test_a_certificate_is_trusted_only_from_the_systems_store(tmp_path, monkeypatch):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=localhost")
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, file = serialization.Encoding.PEM, tmp_path / "server.pem"
    key_pem = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    file.write_bytes(certificate.public_bytes(pem) + key_pem)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(file)

    async with run_server(OK_RESPONSE, tls=tls) as (url, requests):
        async with aclosing(HttpTransport()) as transport:
            error = await expect_transport_error(transport, url)
        assert (error.may_have_arrived, requests) == (False, [])
        assert "certificate" in str(error)

        monkeypatch.setenv("SSL_CERT_FILE", str(file))
        async with aclosing(HttpTransport()) as transport:
            assert (await transport.send_request("POST", url, {}, b"sale", 5)).body == b"ok"


async def test_missing_ca_certificates_are_named_in_the_error(transport, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "none.pem"))
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
    async with run_server(OK_RESPONSE) as (url, _):
        assert "ca-certificates" in str(await expect_transport_error(transport, url))


@pytest.mark.skipif(sys.version_info < (3, 15), reason="Lazy imports need Python 3.15")
def test_importing_the_transport_does_not_import_aiohttp():
    script = "import sys, adapters.transport; adapters.transport.HttpTransport(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert ("pyreqwest" in modules, "aiohttp" in modules) == (True, False)


@pytest.mark.parametrize("response", [OK_RESPONSE, "close"], ids=["response", "error"])
async def test_a_cancellation_propagates_at_every_event_loop_iteration(transport, response):
    for iteration_count in range(1, 20):
        async with run_server(response) as (url, _):
            task = asyncio.create_task(transport.send_request("GET", url, {}, None, 10))
            for _ in range(iteration_count):
                await asyncio.sleep(0)
                time.sleep(0.001)  # Only pyreqwest's thread may advance between iterations.
            is_cancel_requested = task.cancel()
            await asyncio.gather(task, return_exceptions=True)
            assert task.cancelled() == is_cancel_requested, f"{iteration_count=}"

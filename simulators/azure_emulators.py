"""Runs Azurite and a Cosmos DB emulator on loopback."""

import base64
import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from azure.core.credentials import AzureNamedKeyCredential
from azure.data.tables import TableServiceClient
from azure.storage.blob import BlobServiceClient

from simulators.npm_packages import NpmInstallError, install_npm_packages

HOST = "127.0.0.1"
ACCOUNT = "emulated"
NPM_DIRECTORY = Path(__file__).with_name("azure_npm")
START_TIMEOUT_SECONDS = 60
MIN_NODE_VERSION = 26

_AZURITE_FLAGS = ("--disableTelemetry", "--inMemoryPersistence", "--silent", "--skipApiVersionCheck")
_LISTENING_PATTERN = re.compile(r"(\w+) service is successfully listening at http://[\d.]+:(\d+)")


class EmulatorsUnavailableError(Exception):
    """The emulators cannot run on this machine. The message names the missing prerequisite."""


class Emulators:
    def __init__(self, ports: Mapping[str, int], key: str) -> None:
        self.tables_url = f"http://{HOST}:{ports['Table']}/{ACCOUNT}"
        self.blobs_url = f"http://{HOST}:{ports['Blob']}/{ACCOUNT}"
        self.cosmos_url = f"http://{HOST}:{ports['Cosmos']}"
        self.key = key
        credential = AzureNamedKeyCredential(ACCOUNT, key)
        self.tables = TableServiceClient(self.tables_url, credential=credential, use_env_settings=False)
        self.blobs = BlobServiceClient(self.blobs_url, credential, use_env_settings=False)
        self._cosmos = HTTPConnection(HOST, ports["Cosmos"], timeout=START_TIMEOUT_SECONDS)
        self._database = ""

    def reset_store(
        self,
        tables: Iterable[str],
        blob_container: str,
        containers: Iterable[Mapping[str, Any]],
        database: str = "",
    ) -> dict[str, str]:
        """Replace the previous store with an empty one, as deployed, and return its settings."""
        if self._database:
            self._call_cosmos("DELETE", f"/dbs/{self._database}")
            self.blobs.delete_container(blob_container)
        for table in tables:
            self.tables.delete_table(table)
            self.tables.create_table(table)
        self.blobs.create_container(blob_container)
        self._database = database or f"store-{secrets.token_hex(4)}"
        self._call_cosmos("POST", "/dbs", {"id": self._database})
        for container in containers:
            self._call_cosmos("POST", f"/dbs/{self._database}/colls", container)
        return {
            "tables_url": self.tables_url,
            "blobs_url": self.blobs_url,
            "cosmos_url": self.cosmos_url,
            "cosmos_database": self._database,
            "storage_account": ACCOUNT,
            "storage_key": self.key,
            "cosmos_key": self.key,
        }

    def close(self) -> None:
        self.tables.close()
        self.blobs.close()
        self._cosmos.close()

    def _call_cosmos(self, method: str, path: str, body: Mapping[str, Any] | None = None) -> None:
        self._cosmos.request(method, path, json.dumps(body) if body else None)
        response = self._cosmos.getresponse()
        response_body = response.read()
        if response.status >= 300:
            raise RuntimeError(
                f"Cosmos DB emulator: {method} {path} returned {response.status}: {response_body!r}"
            )


@contextmanager
def run_emulators(fixed_ports: Mapping[str, int] | None = None, key: str = "") -> Iterator[Emulators]:
    """Run both emulators in memory until the context exits. The defaults are free ports and a random key."""
    _install_packages()
    fixed_ports, key = fixed_ports or {}, key or base64.b64encode(secrets.token_bytes(64)).decode()
    for service, port in fixed_ports.items():
        try:
            socket.create_server((HOST, port)).close()
        except OSError:
            raise EmulatorsUnavailableError(f"Port {port}, for the {service} emulator, is in use.") from None
    with ExitStack() as stack:
        use_docker = not fixed_ports and _is_docker_available()
        ports = stack.enter_context(
            _run_docker_azurite(key) if use_docker else _run_npm_azurite(key, fixed_ports)
        )
        ports |= stack.enter_context(
            _run_node_emulator(["cosmos", str(fixed_ports.get("Cosmos", 0))], {"Cosmos"}, {})
        )
        yield stack.enter_context(closing(Emulators(ports, key)))


def _get_node_major_version() -> int:
    return int(subprocess.check_output(["node", "--version"], text=True).removeprefix("v").partition(".")[0])


def _install_packages() -> None:
    """Install the pinned npm packages if necessary. Safe to call from concurrent processes."""
    npm = shutil.which("npm")
    if not npm or not shutil.which("node") or _get_node_major_version() < MIN_NODE_VERSION:
        raise EmulatorsUnavailableError(
            f"Azure's emulators need Node.js {MIN_NODE_VERSION} or newer, with npm."
        )
    try:
        install_npm_packages(npm, NPM_DIRECTORY)
    except NpmInstallError as error:
        raise EmulatorsUnavailableError(f"npm could not install Azure's emulators:\n{error}") from None


@contextmanager
def _run_npm_azurite(key: str, requested_ports: Mapping[str, int]) -> Iterator[dict[str, int]]:
    arguments = ["azurite", *_AZURITE_FLAGS]
    for service in ("blob", "queue", "table"):
        arguments += [
            f"--{service}Host",
            HOST,
            f"--{service}Port",
            str(requested_ports.get(service.title(), 0)),
        ]
    with _run_node_emulator(arguments, {"Blob", "Table"}, {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{key}"}) as ports:
        yield ports


@contextmanager
def _run_node_emulator(
    arguments: list[str], services: set[str], variables: dict[str, str]
) -> Iterator[dict[str, int]]:
    with TemporaryDirectory() as directory, Path(directory, "output").open("w") as output:
        command, environment = ["node", str(NPM_DIRECTORY / "launch.js"), *arguments], os.environ | variables
        with subprocess.Popen(
            command, cwd=directory, env=environment, stdin=subprocess.PIPE, stdout=output, stderr=output
        ) as process:
            try:
                yield _wait_for_ports(process, Path(output.name), services)
            finally:
                process.kill()


def _wait_for_ports(
    process: subprocess.Popen[bytes], output_path: Path, services: set[str]
) -> dict[str, int]:
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        ports = {service: int(port) for service, port in _LISTENING_PATTERN.findall(output_path.read_text())}
        if services <= ports.keys():
            return ports
        time.sleep(0.02)
    raise RuntimeError(f"Emulator services {sorted(services)} did not start:\n{output_path.read_text()}")


def _is_docker_available() -> bool:
    """Return whether a local Docker engine responds. A remote engine's ports are not on loopback."""
    docker_host = os.environ.get("DOCKER_HOST", "unix:///var/run/docker.sock")
    if not docker_host.startswith("unix://") or not Path(docker_host.removeprefix("unix://")).is_socket():
        return False
    try:
        import docker  # type: ignore[import-untyped]
    except ImportError:
        return False
    try:
        with closing(docker.DockerClient(docker_host, timeout=2)) as client:
            return bool(client.ping())
    except docker.errors.DockerException, OSError:
        return False


@contextmanager
def _run_docker_azurite(key: str) -> Iterator[dict[str, int]]:
    from testcontainers.community.azurite import AzuriteContainer

    version = json.loads((NPM_DIRECTORY / "package.json").read_bytes())["dependencies"]["azurite"]
    container: Any = AzuriteContainer(account_name=ACCOUNT, account_key=key)
    container.image = f"{container.image.rpartition(':')[0]}:{version}"
    container.ports = dict.fromkeys(container.ports, (HOST,))
    hosts = [f"--{service}Host=0.0.0.0" for service in ("blob", "queue", "table")]
    with container.with_command(["azurite", *_AZURITE_FLAGS, *hosts]):
        container_ports = {"Blob": container.blob_service_port, "Table": container.table_service_port}
        yield {service: int(container.get_exposed_port(port)) for service, port in container_ports.items()}

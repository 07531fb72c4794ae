"""Runs the real `fiscalflow` command in subprocesses."""

import json
import os
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

CLI_COMMAND = [sys.executable, "-m", "fiscalflow"]


def _build_environment(settings):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("FISCALFLOW_")}
    settings = {"workers": 1} | settings  # Each further worker takes a second to start.
    return inherited | {f"FISCALFLOW_{name.upper()}": str(value) for name, value in settings.items()}


def run_fiscalflow(*arguments, **settings):
    command = [*CLI_COMMAND, *map(str, arguments)]
    return subprocess.run(
        command, env=_build_environment(settings), capture_output=True, text=True, timeout=100
    )


@contextmanager
def start_process(*arguments, stderr=None, **settings):
    """Yield the process once it listens, with `url` and `startup_lines` set, and kill it on exit."""
    command = [*CLI_COMMAND, *map(str, arguments)]
    streams = {"stdout": subprocess.PIPE, "stderr": stderr, "text": True}
    with subprocess.Popen(command, env=_build_environment(settings), **streams) as process:
        try:
            process.startup_lines = []
            while " on http://" not in (line := next(process.stdout)):
                process.startup_lines.append(line)
            process.url = line.split()[-1]
            yield process
        finally:
            process.kill()


def read_sandbox_tenant(directory):
    return json.loads((directory / "sandbox.json").read_text())["tenants"][0]


def request_json(url, body=None, key="", headers=None):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"X-API-Key": key, **(headers or {})})
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, json.load(response)


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out waiting for the condition"
        time.sleep(0.05)
    return result

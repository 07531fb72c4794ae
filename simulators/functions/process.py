"""Runs the simulated Functions host in a subprocess, with the app settings as its environment."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from subprocess import PIPE

_INHERITED_VARIABLES = ("PATH", "SYSTEMROOT")


@asynccontextmanager
async def run_function_host(
    directory: Path, app_settings: Mapping[str, str], *, speed: float = 1, worker_python: Path | None = None
) -> AsyncIterator[str]:
    """Yield the app's URL. `worker_python` is an interpreter that has Microsoft's worker library."""
    command = [str(worker_python or sys.executable), "-m", "simulators.functions", f"--speed={speed}"]
    if worker_python:
        command.append("--microsoft")
    environment = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ} | dict(
        app_settings
    )
    process = await asyncio.create_subprocess_exec(
        *command, cwd=directory, env=environment, stdin=PIPE, stdout=PIPE
    )
    try:
        url = process.stdout and (await process.stdout.readline()).decode().strip()
        if not url:
            raise ChildProcessError(f"The function app in {directory} did not start.")
        yield url
    finally:
        if process.stdin:
            process.stdin.close()
        await process.wait()

"""A real `fiscalflow` process that is killed and restarted with the same data directory and port."""

import asyncio
import os
import resource
from contextlib import suppress
from statistics import median

import psutil

from tests.support.processes import CLI_COMMAND

_WORKER_MODULE = "fiscalflow.runtime.workers.child"
_HEARTBEAT_SECONDS = "2"


class RestartableProcess:
    def __init__(self, directory, name, *arguments):
        directory.mkdir(parents=True, exist_ok=True)
        self.name, self.data_directory, self.url = name, directory / name, "http://127.0.0.1:0"
        self.rss_samples_mb = []
        """Samples of the resident set size."""
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith("FISCALFLOW_")
        } | {
            "XDG_STATE_HOME": str(directory / "state"),
            "FISCALFLOW_EDGE_HEARTBEAT_SECONDS": _HEARTBEAT_SECONDS,
        }
        self.restore_count = 0
        self.restart_lock = asyncio.Lock()
        """Held to keep the process from being killed at random."""
        self.restore_lock = asyncio.Lock()
        """Held to keep the data directory from being replaced."""
        self._arguments, self._log_path, self._process = arguments, directory / f"{name}.log", None

    @property
    def is_running(self):
        return self._process is not None and self._process.returncode is None

    async def start(self):
        flags = ("--data", self.data_directory, "--port", self.url.rpartition(":")[2])
        self._process = await asyncio.create_subprocess_exec(
            *CLI_COMMAND,
            *self._arguments,
            *flags,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            env=self.environment,
        )
        url_future = asyncio.get_running_loop().create_future()
        self._log_task = asyncio.create_task(self._copy_log(url_future))
        self.url = await url_future

    async def kill(self):
        if self.is_running:
            self._process.kill()
        if self._process:
            await self._process.wait()
            await self._log_task

    async def run_command(self, *arguments):
        """Run a `fiscalflow` command on the data directory, and return its output."""
        process = await asyncio.create_subprocess_exec(
            *(*CLI_COMMAND, *arguments, "--data", self.data_directory),
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            env=self.environment,
        )
        stdout, stderr = await process.communicate()
        if process.returncode:
            raise RuntimeError(f"fiscalflow {arguments[0]} failed: {(stdout + stderr).decode()[-2000:]}")
        return stdout.decode()

    def list_workers(self):
        """Return the server's worker processes, apart from the main one."""
        with suppress(psutil.NoSuchProcess):
            children = psutil.Process(self._process.pid).children()
            return [child for child in children if _WORKER_MODULE in " ".join(child.cmdline())]
        return []

    def set_disk_full(self, is_full):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
        for process in self._list_processes():
            with suppress(psutil.NoSuchProcess):
                process.rlimit(resource.RLIMIT_FSIZE, (0 if is_full else hard_limit, hard_limit))

    def sample_memory(self):
        """Sample the largest process."""
        rss_bytes = max((process.memory_info().rss for process in self._list_processes()), default=0)
        self.rss_samples_mb.append(rss_bytes / 2**20)

    def _list_processes(self):
        return [psutil.Process(self._process.pid), *self.list_workers()] if self.is_running else []

    def calculate_rss_medians(self):
        sample_count = max(1, len(self.rss_samples_mb) // 3)
        return [
            median(self.rss_samples_mb[start : start + sample_count] or [0])
            for start in (0, sample_count, 2 * sample_count)
        ]

    def describe_memory(self):
        return (
            " → ".join(f"{rss_mb:.1f}" for rss_mb in self.calculate_rss_medians())
            + " MB since its last restart"
        )

    def find_tracebacks(self):
        return [
            f"{self.name}: {line}" for line in self._log_path.read_text().splitlines() if "Traceback" in line
        ]

    async def _copy_log(self, url_future):
        """Copy the output from a pipe to the log, as the process cannot write to a full disk."""
        with self._log_path.open("ab", buffering=0) as log:
            async for line in self._process.stdout:
                log.write(line)
                if line.startswith(b"Serving") and not url_future.done():
                    url_future.set_result(line.split()[-1].decode())
        if not url_future.done():
            url_future.set_exception(
                RuntimeError(f"{self.name} did not start: {self._log_path.read_text()[-2000:]}")
            )

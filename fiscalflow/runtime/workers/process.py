"""The main process's handle on one child worker."""

__lazy_modules__ = ["prometheus_client"]

import asyncio
import os
import socket
import subprocess
import sys
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import IO, cast

from prometheus_client import Metric

from fiscalflow.runtime.settings import Settings
from fiscalflow.runtime.workers.channel import Channel, Procedures

EXIT_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class SharedDescriptors:
    directory_lock: int
    """Children inherit it, so no new server starts while one of them could still send."""
    memory: int
    release_pipe: tuple[int, int]


@dataclass(frozen=True)
class WorkerConfig:
    """What every child gets from the main process. It never reads the settings file, which may change."""

    settings: Settings
    is_sandbox: bool
    worker_count: int
    database_stat: os.stat_result
    descriptors: SharedDescriptors


class WorkerProcess:
    """The child exits at once when its standard input closes, so also when the main process is killed."""

    def __init__(self, index: int, shared: SharedDescriptors) -> None:
        """Start the process, which imports its code and then waits for `serve_until_exit`."""
        self.index = index
        self.channel: Channel | None = None
        """Set while the worker serves."""
        self.latest_metrics: list[Metric] = []
        self._channel_socket, child_channel = socket.socketpair()
        self.handoff, child_handoff = socket.socketpair()
        self.handoff.setblocking(False)
        with child_channel, child_handoff:
            sockets = (child_channel.fileno(), child_handoff.fileno())
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.child", *map(str, (index, *sockets))],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                pass_fds=(*sockets, shared.directory_lock, shared.memory, *shared.release_pipe),
            )
        self.pid, self._input = self._process.pid, cast(IO[bytes], self._process.stdin)
        self.request_stop, self.kill = self._process.terminate, self._process.kill

    async def serve_until_exit(
        self, config: WorkerConfig, procedures: Procedures, ready: asyncio.Event
    ) -> int:
        """Answer the child's calls, set `ready` once it serves, and return its exit code."""

        async def get_config() -> WorkerConfig:
            return config

        async def mark_ready() -> None:
            self.channel = channel
            ready.set()

        with closing(self):
            channel = Channel(*await asyncio.open_unix_connection(sock=self._channel_socket))
            channel.procedures.update(procedures, get_config=get_config, mark_ready=mark_ready)
            await channel.serve_calls()
            self.channel = None
            with suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(self._process.wait, EXIT_TIMEOUT_SECONDS)
        return self._process.wait()

    def close(self) -> None:
        """Kill the process if it still runs, and wait for it."""
        self.kill()
        self._process.wait()
        self.handoff.close()
        self._channel_socket.close()
        self._input.close()

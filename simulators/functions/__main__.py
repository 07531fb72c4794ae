"""Runs the function app in the current directory, prints its URL, and exits when standard input closes."""

import argparse
import asyncio
import logging
import os
import sys
from pathlib import Path

from aiohttp import web

from simulators.functions.host import FunctionHost
from simulators.functions.workers import DirectWorker, MicrosoftWorker


async def main(microsoft: bool, speed: float) -> None:
    worker = MicrosoftWorker() if microsoft else DirectWorker()
    host = FunctionHost(worker, await worker.index_functions(Path.cwd()))
    periods = {
        timer: host.parse_period_seconds(timer) / speed for timer in host.list_functions("timerTrigger")
    }
    runner = web.AppRunner(host.build_application(), access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
    sys.stdout.write(f"http://127.0.0.1:{runner.addresses[0][1]}\n")
    sys.stdout.flush()

    async with asyncio.TaskGroup() as task_group:
        for timer, period_seconds in periods.items():
            task_group.create_task(host.run_timer(timer, period_seconds))
        await asyncio.to_thread(sys.stdin.read)
        # Exit without cleanup, because Azure also terminates workers without it.
        os._exit(0)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--microsoft", action="store_true", help="call through Microsoft's worker library")
parser.add_argument("--speed", type=float, default=1, help="run timers this many times as often")
logging.basicConfig(level=logging.ERROR, format="function app: %(message)s")
asyncio.run(main(**vars(parser.parse_args())))

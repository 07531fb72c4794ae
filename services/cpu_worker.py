"""A child process that runs pickled function calls, one at a time.

It does not use multiprocessing, which imports the parent's `__main__` again (on Azure Functions, Microsoft's
worker), and whose pool fails every job when one process is killed and outlives a killed parent.
"""

import copyreg
import gc
import io
import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import IO, Any, cast, override


class WorkerExitedError(Exception):
    pass


class CpuWorker:
    """The parent's handle. The process exits when its standard input closes, so also when the parent dies."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # Azure Functions adds the app and its packages to sys.path at run time.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            # Ctrl-C must not reach the worker while the server finishes its requests.
            start_new_session=True,
        )
        self._input = cast(IO[bytes], self._process.stdin)
        self._output = cast(IO[bytes], self._process.stdout)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call_function[R](self, function: Callable[..., R], arguments: tuple[object, ...]) -> R:
        """Block until the process returns `function(*arguments)`, or raise the exception that it raised."""
        job = pickle.dumps((function, arguments))
        try:
            pickle.dump(job, self._input)
            self._input.flush()
            reply = pickle.load(self._output)
        except OSError, EOFError, pickle.UnpicklingError:
            self.kill()
            raise WorkerExitedError(f"exit code {self.close()}") from None
        result, error = pickle.loads(reply)
        if error is not None:
            raise error
        return cast(R, result)

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> int:
        """Close the pipes, wait for the process to exit, and return its exit code."""
        with suppress(OSError):
            self._input.close()
        self._output.close()
        return self._process.wait()


class _ReplyPickler(pickle.Pickler):
    @override
    def reducer_override(self, value: Any) -> Any:
        # By default, unpickling calls __init__ with `args`, which fails if it has other parameters.
        if isinstance(value, Exception) and type(value).__reduce__ is BaseException.__reduce__:
            return copyreg.__newobj__, (type(value), *value.args), vars(value)  # type: ignore[attr-defined]
        return NotImplemented


def _encode_reply(result: object, error: Exception | None) -> bytes:
    _ReplyPickler(buffer := io.BytesIO()).dump((result, error))
    return buffer.getvalue()


def _run_job(job: bytes) -> bytes:
    try:
        function, arguments = pickle.loads(job)
        return _encode_reply(function(*arguments), None)
    except Exception as error:
        error.add_note("In the CPU worker:\n" + "".join(traceback.format_tb(error.__traceback__)))
        try:
            return _encode_reply(None, error)
        except pickle.PicklingError, TypeError:
            return _encode_reply(None, RuntimeError(f"{type(error).__name__}: {error}"))


def _read_jobs(jobs: SimpleQueue[bytes]) -> None:
    """Queue jobs until standard input closes, then end the process, even if a job is running."""
    try:
        # Not sys.stdin: the interpreter's shutdown aborts if another thread holds its lock.
        with open(0, "rb", closefd=False) as job_pipe:
            while True:
                jobs.put(pickle.load(job_pipe))
    finally:
        os._exit(0)


def _serve_jobs() -> None:
    # A library that prints must not corrupt the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    gc.set_threshold(20_000)  # A job's objects live until it ends, so frequent collections free nothing.
    jobs: SimpleQueue[bytes] = SimpleQueue()
    Thread(target=_read_jobs, args=(jobs,), daemon=True).start()
    with suppress(BrokenPipeError), replies:
        while True:
            pickle.dump(_run_job(jobs.get()), replies)
            replies.flush()


if __name__ == "__main__":
    _serve_jobs()

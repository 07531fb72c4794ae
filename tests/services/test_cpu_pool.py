"""The pool of worker processes: results, errors, fairness, its bound, and killed processes."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from domain.errors import QuotaExceededError, ServiceUnavailableError
from domain.parsing import MalformedRequestError, read_json
from services.cpu_pool import MAX_INLINE_LENGTH, MAX_QUEUED_JOBS, CpuPool, run_by_size


@pytest.fixture
def pool():
    with closing(CpuPool(2)) as pool:
        yield pool


async def test_only_a_large_input_leaves_the_process():
    assert await run_by_size("a", MAX_INLINE_LENGTH, os.getpid) == os.getpid()
    assert await run_by_size("a", MAX_INLINE_LENGTH + 1, os.getpid) != os.getpid()


async def test_an_exception_keeps_its_type_and_attributes_and_the_worker_is_reused(pool):
    pid = await pool.run_job("a", os.getpid, ())
    with pytest.raises(MalformedRequestError, match="Invalid JSON") as raised:
        await pool.run_job("a", read_json, ("{",))
    assert raised.value.field_errors[0].type == "json_invalid"
    assert await pool.run_job("a", os.write, (1, b"output of a library\n")) == 20
    assert await pool.run_job("a", os.getpid, ()) == pid


async def test_a_tenant_with_a_full_queue_is_refused_and_delays_no_other(pool):
    jobs = [asyncio.create_task(pool.run_job("noisy", signal.pause, ())) for _ in range(MAX_QUEUED_JOBS + 1)]
    await asyncio.sleep(0)
    with pytest.raises(QuotaExceededError, match=f"limit of {MAX_QUEUED_JOBS}"):
        await pool.run_job("noisy", abs, (-1,))
    assert await pool.run_job("quiet", abs, (-1,)) == 1
    assert not any(job.done() for job in jobs)

    for job in jobs:
        job.cancel()
    await asyncio.wait(jobs)
    assert await pool.run_job("noisy", abs, (-2,)) == 2


async def test_a_killed_worker_fails_only_its_own_job(pool):
    killed, queued, other = await asyncio.gather(
        pool.run_job("a", signal.raise_signal, (signal.SIGKILL,)),
        pool.run_job("a", abs, (-1,)),
        pool.run_job("b", abs, (-2,)),
        return_exceptions=True,
    )
    assert isinstance(killed, ServiceUnavailableError)
    assert (str(killed), queued, other) == ("The worker process ended during the job (exit code -9).", 1, 2)


async def test_a_job_that_exits_the_interpreter_fails_and_frees_its_slot(pool):
    with pytest.raises(ServiceUnavailableError, match="ended during the job"):
        await pool.run_job("a", sys.exit, (3,))
    assert await pool.run_job("a", abs, (-1,)) == 1


async def test_a_worker_that_was_killed_while_idle_is_replaced(pool):
    pid = await pool.run_job("a", os.getpid, ())
    os.kill(pid, signal.SIGKILL)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert await pool.run_job("a", os.getpid, ()) != pid


async def test_an_idle_worker_is_stopped(pool, monkeypatch):
    monkeypatch.setattr("services.cpu_pool.IDLE_TIMEOUT_SECONDS", 0)
    pid = await pool.run_job("a", os.getpid, ())
    await asyncio.sleep(0.01)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


async def test_a_job_that_does_not_end_times_out():
    pool = CpuPool(2, timeout_seconds=0.05)
    with pytest.raises(ServiceUnavailableError, match=r"limit of 0\.05 seconds"):
        await pool.run_job("a", signal.pause, ())


def test_a_worker_uses_the_runtime_import_path_and_exits_with_its_killed_parent(tmp_path):
    """As on Azure Functions: the app is only on sys.path, and `__main__` cannot be imported again."""
    (tmp_path / "app_module.py").write_text("def get_answer(): return 42")
    program = f"""
import asyncio, signal, sys
sys.path[:0] = {[str(tmp_path), str(Path(__file__).parents[2])]}
from app_module import get_answer
from services.cpu_pool import run_cpu_bound
print(asyncio.run(run_cpu_bound("a", get_answer)), flush=True)
signal.raise_signal(signal.SIGKILL)
"""
    # The worker inherits stderr, so this returns only after the worker has exited too.
    result = subprocess.run([sys.executable, "-I", "-c", program], capture_output=True, timeout=60)
    assert (result.stdout, result.stderr, result.returncode) == (b"42\n", b"", -signal.SIGKILL)


def test_a_busy_worker_exits_with_its_killed_parent(tmp_path):
    (tmp_path / "app_module.py").write_text("""
import os, signal, sys, time
def kill_parent():
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(10)
    print("The orphaned job finished.", file=sys.stderr)
""")
    program = f"""
import asyncio, sys
sys.path[:0] = {[str(tmp_path), str(Path(__file__).parents[2])]}
from app_module import kill_parent
from services.cpu_pool import run_cpu_bound
asyncio.run(run_cpu_bound("a", kill_parent))
"""
    result = subprocess.run([sys.executable, "-I", "-c", program], capture_output=True, timeout=60)
    assert (result.stderr, result.returncode) == (b"", -signal.SIGKILL)

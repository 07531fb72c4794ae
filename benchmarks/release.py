"""Runs release 0.1.0 from the repository's history, on this interpreter and these libraries."""

import compileall
import io
import os
import subprocess
import tarfile
from contextlib import AbstractContextManager
from pathlib import Path
from unittest.mock import patch

from benchmarks.harness import PROJECT_ROOT

RELEASE_COMMIT = "7b1618a"


def extract_release(directory: Path) -> None:
    archive = subprocess.check_output(["git", "archive", RELEASE_COMMIT], cwd=PROJECT_ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(directory)
    compileall.compile_dir(directory, quiet=2)


def select_release(directory: Path) -> AbstractContextManager[object]:
    """Make the processes that start within the context import the release in `directory`."""
    paths = (directory, PROJECT_ROOT / "benchmarks/release_shim")
    return patch.dict(os.environ, PYTHONSAFEPATH="1", PYTHONPATH=os.pathsep.join(map(str, paths)))

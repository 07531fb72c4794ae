"""Locates third-party test data, which is stored beside the project and never copied into it."""

import os
from pathlib import Path

import pytest

SHARED_DIRECTORY = Path(__file__).resolve().parents[3] / "shared"


def skip_or_fail(reason):
    """Skip the test with `reason`, or fail it in CI."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def require_shared_path(relative_path):
    path = SHARED_DIRECTORY / relative_path
    if not path.exists():
        skip_or_fail(f"needs ../shared/{relative_path}")
    return path

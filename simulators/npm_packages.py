"""Installs the npm packages that a directory's lock file pins."""

import subprocess
from hashlib import sha256
from pathlib import Path

from filelock import FileLock


class NpmInstallError(Exception):
    """`npm ci` failed. The message is its error output."""


def install_npm_packages(npm: str, directory: Path) -> None:
    """Install into `directory` unless it is up to date. Safe to call from concurrent processes."""
    marker_path = directory / "node_modules" / ".installed"
    expected_digest = sha256((directory / "package-lock.json").read_bytes()).hexdigest()
    with FileLock(directory / "install.lock"):
        if marker_path.exists() and marker_path.read_text() == expected_digest:
            return
        command = [npm, "ci", "--ignore-scripts", "--no-audit", "--no-fund", "--loglevel=error"]
        result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
        if result.returncode:
            raise NpmInstallError(result.stderr)
        marker_path.write_text(expected_digest)

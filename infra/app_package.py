"""Builds the zip file that is uploaded to the function app."""

import os
import tomllib
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

PROJECT_ROOT = Path(__file__).resolve().parent.parent


def build_package(target: Path) -> None:
    """Zip only the app's named files and packages, so that no data directory or key is included."""
    project = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    files = [PROJECT_ROOT / name for name in ("function_app.py", "host.json", "requirements.txt")]
    for package in project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]:
        for directory, directories, names in os.walk(PROJECT_ROOT / package):
            directories[:] = (name for name in directories if name not in ("__pycache__", "node_modules"))
            files += (Path(directory, name) for name in names if not name.startswith("."))
    with ZipFile(target, "w", ZIP_DEFLATED, strict_timestamps=False) as archive:
        for file in sorted(files):
            archive.write(file, file.relative_to(PROJECT_ROOT))

"""File system paths used by tests."""

from pathlib import Path

PROJECT_ROOT = Path(__file__).resolve().parents[2]

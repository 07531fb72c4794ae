"""The versioned JSON format of unit.json and onboarding.json."""

from pathlib import Path

import msgspec
from msgspec import Struct

from domain.errors import CommandError

FORMAT_VERSION = 1


def encode_state(content: Struct) -> bytes:
    return msgspec.json.encode({"format": FORMAT_VERSION, "content": content})


def read_state_file[T](path: Path, content_type: type[T]) -> T | None:
    """Return the content of `path`, or None if it does not exist."""
    if not path.exists():
        return None
    try:
        match msgspec.json.decode(path.read_bytes()):
            case {"format": int(version)} if version > FORMAT_VERSION:
                raise CommandError(
                    f"{path} has format {version}, and this fiscalflow reads {FORMAT_VERSION}. Upgrade it."
                )
            case {"content": content}:
                return msgspec.convert(content, content_type)
    except ValueError:
        pass
    raise CommandError(f"{path} is damaged. Delete it, and run `fiscalflow edge onboard` with a new OTP.")

"""The revoked API keys of a host, as positions of its checkpoint, so that a restore cannot revive one."""

from adapters.checkpoint_file import Position
from adapters.sqlite.database import Database

REVOKED_KEY_PREFIX = "revoked key "

_IS_REVOKED = """instr(value, CAST('"revoked":true' AS BLOB))"""


def get_revocation_positions(database: Database) -> dict[str, Position]:
    rows = database.read(f"SELECT key FROM records WHERE kind = 'key' AND {_IS_REVOKED}")
    return {REVOKED_KEY_PREFIX + key_hash: Position(0) for (key_hash,) in rows}


def is_key_valid(database: Database, key_hash: str) -> bool:
    sql = f"SELECT 1 FROM records WHERE kind = 'key' AND key = ? AND NOT {_IS_REVOKED}"
    return bool(database.read(sql, (key_hash,)))

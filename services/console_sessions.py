"""Ends console sessions. A token holds its own state, so only ended ones are stored, until they expire."""

from base64 import urlsafe_b64decode
from datetime import datetime

import msgspec

from handlers.ports import KeyValueStore
from services.accounts import SESSION_TTL, ApiKey
from services.accounts.keys import KeyRepository
from services.records import update_record

_RECORD_KIND = "ended_sessions"

_decode_expiries = msgspec.json.Decoder(dict[str, datetime]).decode


async def find_session_key(records: KeyValueStore, keys: KeyRepository, token: str) -> ApiKey | None:
    """Return the key of the session `token`, or None if the session is invalid, expired or ended."""
    key = await keys.resume_session(token)
    if key is None:
        return None
    record_key, session_id = _locate_session(key, token)
    record = await records.get_record(_RECORD_KIND, record_key)
    return None if record and session_id in _decode_expiries(record) else key


async def end_session(records: KeyValueStore, keys: KeyRepository, token: str, now: datetime) -> None:
    key = await keys.resume_session(token)
    if key is None:
        return
    record_key, session_id = _locate_session(key, token)

    def add_session(record: bytes | None) -> bytes:
        unexpired = {id: expiry for id, expiry in _decode_expiries(record or b"{}").items() if expiry > now}
        # Twice the lifetime, in case the clock of the instance that issued the token is ahead.
        return msgspec.json.encode(unexpired | {session_id: now + 2 * SESSION_TTL})

    await update_record(records, _RECORD_KIND, record_key, add_session)


def _locate_session(key: ApiKey, token: str) -> tuple[str, str]:
    """Return the record key and the session's ID. A key has at most 16 records."""
    # The end of the token's signature, which does not depend on how the token is encoded.
    session_id = urlsafe_b64decode(token.encode())[-12:].hex()
    return f"{key.hash}:{session_id[0]}", session_id

"""Durable storage of cash deposits and withdrawals, by idempotency key."""

import sqlite3
from datetime import datetime
from decimal import Decimal
from enum import StrEnum

import msgspec
from msgspec import Struct

from domain.device_history import CashEntry
from edge_agent.register import (
    CashDirection,
    CashIntent,
    CashMove,
    CashMoved,
    CashOutcome,
    InDoubt,
    Postponed,
    Refused,
)
from edge_agent.storage.buffer import Buffer, encode
from edge_agent.storage.recovery_state import compute_request_hash

_SELECT_SQL = (
    "SELECT number, move, after_sequence, state, intent, cash_in_drawer, reason, requested_at, request_hash "
    "FROM cash_moves"
)
_decode_entry = msgspec.json.Decoder(CashEntry).decode


class CashState(StrEnum):
    BUFFERED = "buffered"
    RECORDED = "recorded"
    REFUSED = "refused"
    UNKNOWN = "unknown"


class BufferedCashMove(Struct, frozen=True):
    number: int
    encoded_move: bytes
    after_sequence: int
    state: str
    encoded_intent: bytes | None
    cash_in_drawer: str | None
    reason: str | None
    requested_at: str
    request_hash: str

    @property
    def requested_unix_time(self) -> float:
        return datetime.fromisoformat(self.requested_at).timestamp()

    @property
    def move(self) -> CashMove:
        return msgspec.json.decode(self.encoded_move, type=CashMove)

    @property
    def intent(self) -> CashIntent | None:
        return msgspec.json.decode(self.encoded_intent, type=CashIntent) if self.encoded_intent else None


def format_shift(drive_serial: str, shift_number: int | None) -> str:
    return f"{drive_serial}:{shift_number}"


class CashQueue:
    def __init__(self, buffer: Buffer) -> None:
        self._database, self._timing = buffer.database, buffer.timing

    async def add_move(self, key: str, move: CashMove) -> BufferedCashMove:
        """Store `move`. If `key` exists, return its move instead."""
        request_hash = compute_request_hash(key, f"{move.direction} {move.amount:.2f}".encode())
        parameters = key, encode(move), self._timing.now().isoformat(), request_hash

        def insert_move(connection: sqlite3.Connection) -> BufferedCashMove:
            connection.execute(
                "INSERT OR IGNORE INTO cash_moves (key, move, requested_at, request_hash, after_sequence) "
                "SELECT ?, ?, ?, ?, coalesce(max(sequence), 0) FROM receipts",
                parameters,
            )
            return BufferedCashMove(*connection.execute(f"{_SELECT_SQL} WHERE key = ?", (key,)).fetchone())

        return await self._database.write(insert_move)

    def find_by_key(self, key: str) -> BufferedCashMove | None:
        return self._find_move("key = ?", key)

    def find_next_move(self) -> BufferedCashMove | None:
        """Return the oldest unfinished move. Only that one can have an intent."""
        return self._find_move("state = 'buffered' ORDER BY number")

    def find_last_move(self) -> BufferedCashMove | None:
        return self._find_move("1 ORDER BY number DESC")

    def reload_move(self, buffered: BufferedCashMove) -> BufferedCashMove:
        return self._find_move("number = ?", buffered.number) or buffered

    async def store_intent(self, buffered: BufferedCashMove, intent: CashIntent) -> None:
        shift = format_shift(intent.counters.drive_serial, intent.counters.open_shift_number)
        await self._update_move(buffered, "intent = ?, shift = ?", encode(intent), shift)

    async def apply_recovered_move(self, buffered: BufferedCashMove) -> bool:
        """Give `buffered` the result that it had in a lost buffer. Return False if the history has none."""
        sql = "SELECT entry FROM recovered_moves WHERE request_hash = ?"
        if not (rows := self._database.read(sql, (buffered.request_hash,))):
            return False
        entry = _decode_entry(rows[0][0])
        assignments = "state = ?, intent = NULL, shift = ?, cash_in_drawer = ?, reason = ?"
        await self._update_move(
            buffered, assignments, entry.state, entry.shift, entry.cash_in_drawer, entry.reason
        )
        return True

    def count_preceding_unknown_moves(self, buffered: BufferedCashMove) -> int:
        """Return how many moves directly before `buffered` are unknown and have its direction and amount."""
        move, move_count = buffered.move, 0
        while (
            previous := self._find_move("number = ? AND state = 'unknown'", buffered.number - move_count - 1)
        ) and (previous.move.direction, previous.move.amount) == (move.direction, move.amount):
            move_count += 1
        return move_count

    def sum_recorded_moves(self, shift: str, direction: CashDirection) -> Decimal:
        """Return the total that this buffer and the history account for in `shift`."""
        moves: dict[str, CashMove | CashEntry] = {}
        for (encoded,) in self._database.read("SELECT entry FROM recovered_moves WHERE shift = ?", (shift,)):
            if (entry := _decode_entry(encoded)).state == CashState.RECORDED:
                moves[entry.request_hash] = entry
        for row in self._database.read(f"{_SELECT_SQL} WHERE shift = ? AND state = 'recorded'", (shift,)):
            buffered = BufferedCashMove(*row)
            moves[buffered.request_hash] = buffered.move
        return sum(
            (Decimal(move.amount) for move in moves.values() if move.direction == direction), Decimal()
        )

    async def record_outcome(self, buffered: BufferedCashMove, outcome: CashOutcome) -> None:
        assignments = "state = ?, intent = NULL, cash_in_drawer = ?, reason = ?"
        match outcome:
            case CashMoved(cash_in_drawer):
                await self._update_move(buffered, assignments, CashState.RECORDED, str(cash_in_drawer), None)
            case Refused(message):
                await self._update_move(buffered, assignments, CashState.REFUSED, None, message)
            case InDoubt(_, message, True):
                await self._update_move(buffered, assignments, CashState.UNKNOWN, None, message)
            case InDoubt(_, message):
                await self._update_move(buffered, "reason = ?", message)
            case Postponed(_, message):
                await self._update_move(buffered, assignments, CashState.BUFFERED, None, message)

    async def _update_move(self, buffered: BufferedCashMove, assignments: str, *values: object) -> None:
        sql = f"UPDATE cash_moves SET {assignments} WHERE number = ?"
        await self._database.execute(sql, (*values, buffered.number))

    def _find_move(self, where: str, *parameters: object) -> BufferedCashMove | None:
        rows = self._database.read(f"{_SELECT_SQL} WHERE {where} LIMIT 1", parameters)
        return BufferedCashMove(*rows[0]) if rows else None

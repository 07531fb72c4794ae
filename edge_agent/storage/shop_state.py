"""The buffer's record of its register's owner and of the last Z report."""

import msgspec

from edge_agent.register import ShiftTotals
from edge_agent.storage.buffer import Buffer, encode


class ShopState:
    def __init__(self, buffer: Buffer) -> None:
        self._database = buffer.database

    def get_inn(self) -> str | None:
        inn: str | None = self._database.read("SELECT inn FROM shop")[0][0]
        return inn

    def get_paused_sequence(self) -> int | None:
        sequence: int | None = self._database.read("SELECT paused_through FROM shop")[0][0]
        return sequence

    async def store_paused_sequence(self, sequence: int | None) -> None:
        await self._database.execute("UPDATE shop SET paused_through = ?", (sequence,))

    def find_closing_totals(self, shift_number: int) -> ShiftTotals | None:
        ((encoded,),) = self._database.read("SELECT closing_totals FROM shop")
        totals = msgspec.json.decode(encoded, type=ShiftTotals) if encoded else None
        return totals if totals and totals.shift_number == shift_number else None

    async def store_closing_totals(self, totals: ShiftTotals) -> None:
        await self._database.execute("UPDATE shop SET closing_totals = ?", (encode(totals),))

"""Paging in both directions, over stores that read in one.

The next page starts at a cursor. The previous one is read from the start of the list, by its offset.
"""

from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import HTTPException
from pydantic import BaseModel, Field, PositiveInt, StringConstraints

from web.console.filters import build_url

PAGE_SIZE = 50
MAX_OFFSET_PAGE = 200

ShortText = Annotated[str, StringConstraints(max_length=500, pattern=r"^[^\x00]*$")]


@dataclass(frozen=True)
class Pager:
    page: int
    first_url: str | None
    previous_url: str | None
    next_url: str | None


class PageQuery(BaseModel):
    page: PositiveInt = Field(1, le=10**6)
    cursor: ShortText | None = None

    @property
    def earlier_count(self) -> int:
        return (self.page - 1) * PAGE_SIZE

    @property
    def skipped_count(self) -> int:
        """The number of items to read and discard before this page."""
        if self.cursor:
            return 0
        if self.page > MAX_OFFSET_PAGE:
            raise HTTPException(
                404, f"A page after {MAX_OFFSET_PAGE} can be opened only from its predecessor."
            )
        return self.earlier_count

    def build_pager(
        self, path: str, parameters: dict[str, Any], next_cursor: str | None, start: str | None = None
    ) -> Pager:
        """`start` fixes the beginning of a growing list, so that offsets do not shift."""
        previous_page = self.page - 1
        return Pager(
            self.page,
            build_url(path, parameters) if self.page > 2 else None,
            build_url(path, parameters, page=previous_page, start=start)
            if 0 < previous_page <= MAX_OFFSET_PAGE
            else None,
            next_cursor and build_url(path, parameters, page=self.page + 1, cursor=next_cursor, start=start),
        )

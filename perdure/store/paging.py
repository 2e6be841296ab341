"""Listings are paged by (time, id), so a page costs the same however many rows there are."""

import re
from collections.abc import Callable, Sequence

from perdure.errors import InvalidInputError
from perdure.results import Page
from perdure.store.database import Row, T

MAX_PAGE = 1000


def checked_limit(limit: int) -> int:
    if not isinstance(limit, int) or not 1 <= limit <= MAX_PAGE:
        raise InvalidInputError(f"limit must be from 1 to {MAX_PAGE}: {limit!r}.")
    return limit


def position(after: str | None, start: float) -> tuple[float, str]:
    if after is None:
        return float(start), ""
    if not (match := re.fullmatch(r"([0-9]{1,12}\.[0-9]+)-([0-9a-f]+)", str(after))):
        raise InvalidInputError(f"{str(after)[:80]!a} is not the `next` value of a page.")
    return float(match[1]), match[2]


def page_of(rows: Sequence[Row], limit: int, item: Callable[[Row], T]) -> Page[T]:
    """`rows` begin with their time and id, and hold one row too many if there is another page."""
    following = f"{rows[limit - 1][0]!r}-{rows[limit - 1][1]}" if len(rows) > limit else None
    return Page(map(item, rows[:limit]), following)

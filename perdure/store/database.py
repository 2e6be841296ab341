"""The seam between the store's logic and a database.

Queries are written once, in PostgreSQL's dialect: `$1`, `= ANY($1)` for a list, `FOR UPDATE [SKIP LOCKED]`.
"""

import asyncio
from collections.abc import Callable, Collection, Coroutine, Iterable, Sequence
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
Row = Sequence[Any]


class Reader(Protocol):
    async def all(self, sql: str, *args: Any) -> Sequence[Row]: ...

    async def one(self, sql: str, *args: Any) -> Row | None: ...


class Tx(Reader, Protocol):
    touched: set[str]
    """Sessions whose listeners, in every process, are to be woken when the transaction commits."""

    async def run(self, sql: str, *args: Any) -> None: ...

    async def many(self, sql: str, rows: Iterable[Row]) -> None: ...

    async def lock_schema(self) -> None:
        """Keep other migrations out until the transaction ends."""


Operation = Callable[[Tx], Coroutine[Any, Any, T]]
"""It awaits nothing but its `Tx` and changes nothing else: it may run twice."""

OnChange = Callable[[Collection[str] | None], None]


class Database(Reader, Protocol):
    """Each method raises `UnavailableError` when the database is out of reach, locked or full."""

    name: str
    """The address for messages, without credentials."""

    async def write(self, operation: Operation[T]) -> T:
        """Run it in a transaction, and return once that is durable."""

    async def read(self, operation: Operation[T]) -> T:
        """Run it on one snapshot."""

    def listen(self, on_change: OnChange) -> None:
        """Until `close`, call back on this loop with the sessions that changed, or None if any may have."""

    async def close(self) -> None: ...


def require_usable(loop: asyncio.AbstractEventLoop, closed: bool) -> None:
    """`loop` is the one that opened the database."""
    if closed:
        raise RuntimeError("This client, or worker, has been closed.")
    if asyncio.get_running_loop() is not loop:
        raise RuntimeError(
            "A client works only on the event loop that connected it. Connect one for each loop."
        )

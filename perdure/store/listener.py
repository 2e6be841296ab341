"""One listener for each process wakes all who wait for a session to change."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple

from perdure.errors import UnavailableError
from perdure.store.database import Database, OnChange
from perdure.store.ledger import gone

RETRY_SECONDS = 0.5


class Mark(NamedTuple):
    """The parts of a session's row that can be waited for."""

    seq: int
    epoch: int
    writer: str | None
    stopping: int


Condition = Callable[[Mark], object]


class Listener:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiters: defaultdict[str, dict[asyncio.Future[None], Condition]] = defaultdict(dict)
        self._stale: set[str] = set()
        self._checking: asyncio.Task[None] | None = None
        self._subscribers: list[OnChange] = []

    def subscribe(self, on_change: OnChange) -> None:
        """Until the store closes, pass on what `Database.listen` reports."""
        if on_change not in self._subscribers:
            self._subscribers.append(on_change)
            if len(self._subscribers) == 1:
                self._database.listen(self._publish)

    def _publish(self, uids: Collection[str] | None) -> None:
        for on_change in self._subscribers:
            on_change(uids)

    async def until(self, uid: str, condition: Condition) -> None:
        """Return once the condition holds, through any outage. Raises if the session is deleted."""
        self.subscribe(self._on_change)
        future = asyncio.get_running_loop().create_future()
        waiters = self._waiters[uid]
        waiters[future] = condition
        self._on_change([uid])
        try:
            await future
        finally:
            del waiters[future]
            if not waiters:
                del self._waiters[uid]

    def _on_change(self, uids: Collection[str] | None) -> None:
        self._stale.update(self._waiters if uids is None else (uid for uid in uids if uid in self._waiters))
        if self._stale and (self._checking is None or self._checking.done()):
            self._checking = asyncio.create_task(self._check())

    async def _check(self) -> None:
        while self._stale:
            uids, self._stale = self._stale, set()
            # Who begins to wait during the read may know of something newer than it finds.
            asked = [(uid, *waiter) for uid in uids for waiter in self._waiters.get(uid, {}).items()]
            try:
                rows = await self._database.all(
                    "SELECT uid, seq, epoch, writer, stopping FROM sessions"
                    " WHERE uid = ANY($1) AND deleted = 0",
                    list(uids),
                )
            except UnavailableError:
                self._stale |= uids
                await asyncio.sleep(RETRY_SECONDS)
                continue
            marks = {row[0]: Mark(*row[1:]) for row in rows}
            for uid, future, condition in asked:
                if future.done():
                    continue
                if uid not in marks:
                    future.set_exception(gone())
                elif condition(marks[uid]):
                    future.set_result(None)

    def close(self) -> None:
        if self._checking:
            self._checking.cancel()
        for waiters in self._waiters.values():
            for future in waiters:
                if not future.done():
                    future.set_exception(RuntimeError("The client was closed while this waited."))

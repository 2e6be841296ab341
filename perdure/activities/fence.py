"""Ends the model calls that may no longer write, because of an interrupt, a deletion or a later attempt."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress

from perdure.errors import PerdureError
from perdure.store import Store, persist, replies
from perdure.store.ledger import Snapshot

PAUSE_SECONDS = 0.015


class Fence:
    """Every batch of tokens is a change too, so one query serves all calls, with a pause before the next."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._calls: dict[Snapshot, asyncio.Timeout] = {}
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def around(self, session: Snapshot, seconds: float | None) -> AsyncIterator[asyncio.Timeout]:
        """A time limit that also expires once the session has another writer."""
        async with asyncio.timeout(seconds) as limit:
            self._calls[session] = limit
            self._changed.set()  # The session was read a moment ago.
            try:
                yield limit
            finally:
                del self._calls[session]

    async def run(self) -> None:
        self._store.subscribe(self._on_change)
        while await self._changed.wait():
            self._changed.clear()
            with suppress(PerdureError):  # The calls' own writes report a store that refuses us.
                for session in await persist(lambda: replies.shut_out(self._store.db, list(self._calls))):
                    if (limit := self._calls.get(session)) and not limit.expired():
                        limit.reschedule(0)
            await asyncio.sleep(PAUSE_SECONDS)

    def _on_change(self, uids: Collection[str] | None) -> None:
        if self._calls and not self._changed.is_set():
            ours = {session.uid for session in self._calls}
            if uids is None or not ours.isdisjoint(uids):
                self._changed.set()

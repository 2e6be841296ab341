"""Ends the model calls that may no longer write, because of an interrupt, a deletion or a later attempt."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from perdure.errors import UnavailableError
from perdure.store import replies
from perdure.store.database import Reader
from perdure.store.ledger import Snapshot

# The store drops what such a call writes, so no turn waits for this. It only saves the provider's tokens.
LOOK_SECONDS = 0.1


class Fence:
    """One query serves all calls. Listening for changes would take one for every batch of tokens."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._calls: dict[Snapshot, asyncio.Timeout] = {}

    @asynccontextmanager
    async def around(self, session: Snapshot, seconds: float | None) -> AsyncIterator[asyncio.Timeout]:
        """A time limit that also expires once the session has another writer."""
        async with asyncio.timeout(seconds) as limit:
            self._calls[session] = limit
            try:
                yield limit
            finally:
                del self._calls[session]

    async def run(self) -> None:
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            if sessions := list(self._calls):
                with suppress(UnavailableError):
                    for session in await replies.shut_out(self._reader, sessions):
                        if (limit := self._calls.get(session)) and not limit.expired():
                            limit.reschedule(0)

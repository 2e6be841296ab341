"""Keeps this worker's claims alive from a thread, so that a tool that blocks the event loop keeps its own."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from perdure.errors import PerdureError
from perdure.log import logger
from perdure.store import claims, connect
from perdure.store.database import Database

RENEW_SECONDS = 0.5
LEASE_SECONDS = 3.0


class Leases:
    def __init__(self, store_url: str) -> None:
        self._url = store_url
        self._held: set[str] = set()
        self._closed = threading.Event()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._renew()), name="perdure-leases", daemon=True
        )
        self._thread.start()

    @contextmanager
    def hold(self, token: str) -> Iterator[None]:
        self._held.add(token)
        try:
            yield
        finally:
            self._held.discard(token)

    async def _renew(self) -> None:
        database: Database | None = None
        while not self._closed.wait(RENEW_SECONDS):  # This loop has nothing else to do, so it may block.
            try:
                database = database or await connect(self._url)
                if tokens := list(self._held):
                    await database.write(partial(claims.renew, tokens=tokens))
            except PerdureError as error:
                if self._held:
                    logger().warning(f"Could not renew the claims of running tools. {error}")
        if database:
            await database.close()

    async def close(self) -> None:
        self._closed.set()
        await asyncio.to_thread(self._thread.join, LEASE_SECONDS)

"""The SQL database that holds inboxes, transcripts, tool claims and events.

Temporal decides what runs next, and the store says what has happened. Each session has a head, which is
where it stands, and a log, which is both its transcript and its events. The modules here are plain
functions that change the two in one transaction, and they are the same for every database.
"""

import asyncio
from collections.abc import Awaitable, Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from perdure.errors import ConfigurationError, UnavailableError
from perdure.log import logger
from perdure.store import schema, turns
from perdure.store.database import Database, T, Tx
from perdure.store.ledger import Ledger, Snapshot, row_of
from perdure.store.listener import Listener
from perdure.store.sqlite import SQLite

Change = Callable[[Ledger], Awaitable[T]]


async def connect(url: str) -> Database:
    if url.startswith("sqlite:///") and (path := url.removeprefix("sqlite:///")) not in ("", ":memory:"):
        return await SQLite.open(Path(path).expanduser().absolute())
    scheme, separator, _ = url.partition("://")  # The rest may hold a password.
    if separator and scheme in ("postgresql", "postgres"):
        if not find_spec("asyncpg"):
            raise ConfigurationError("A PostgreSQL store needs asyncpg. Install Perdure's `postgres` extra.")
        from perdure.store.postgres import Postgres

        return await Postgres.open(url)
    raise ConfigurationError(
        f"The store address {scheme + '://...' if separator else 'has no scheme, so it'} is not usable. "
        "Use sqlite:///relative/path, sqlite:////absolute/path or postgresql://USER:PASSWORD@HOST/DATABASE."
    )


class Store:
    """`id` is random and never changes, which tells two stores apart."""

    def __init__(self, url: str, database: Database, store_id: str) -> None:
        self.url = url
        self.db = database
        self.id = store_id
        self._listener = Listener(database)
        self.until, self.subscribe = self._listener.until, self._listener.subscribe

    @classmethod
    async def open(cls, url: str) -> Self:
        database = await connect(url)
        try:
            store_id = await database.write(schema.migrate)
        except BaseException:
            await database.close()
            raise
        # A relative path would mean another file after a change of directory.
        return cls(database.name if isinstance(database, SQLite) else url, database, store_id)

    async def close(self) -> None:
        self._listener.close()
        await self.db.close()

    async def get(self, uid: str) -> Snapshot:
        return Snapshot(await row_of(self.db, uid))

    async def change(self, uid: str, change: Change[T]) -> tuple[T, Ledger]:
        """Apply a change and all that follows from it. Raises `NotFoundError` if the session is deleted."""

        async def operation(tx: Tx) -> tuple[T, Ledger]:
            return await apply(await Ledger.open(tx, uid), change)

        return await self.db.write(operation)


async def apply(ledger: Ledger, change: Change[T]) -> tuple[T, Ledger]:
    result = await change(ledger)
    await turns.settle(ledger)
    await ledger.save()
    return result, ledger


async def persist(attempt: Callable[[], Awaitable[T]]) -> T:
    """Repeat a read, or a write that is safe to repeat, until the store answers."""
    pause = 0.1
    while True:
        try:
            return await attempt()
        except UnavailableError as error:
            logger().warning(f"{error} Trying again in {pause:g} s.")
            await asyncio.sleep(pause)
            pause = min(pause * 2, 5)

"""SQLite: one thread writes, in group commits, and reads run inline, since WAL readers never wait."""

import asyncio
import json
import queue
import re
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

from perdure.errors import ConfigurationError, UnavailableError, WrongStoreError
from perdure.store.database import OnChange, Operation, Row, T

APPLICATION_ID = 0x50455244
LOCK_SECONDS = 15
MAX_GROUP = 200
# Other processes' commits are found by polling: briskly while there are any, lazily when it is quiet.
BRISK_POLL, LAZY_POLL, QUIET_SECONDS = 0.004, 0.01, 0.2


@cache
def _translated(sql: str) -> str:
    sql = re.sub(r"= ANY\((\$\d+)\)", r"IN (SELECT value FROM json_each(\1))", sql)
    return sql.replace("$", "?").replace(" FOR UPDATE", "").replace(" SKIP LOCKED", "")


class _Tx:
    """Its methods never suspend, so an operation runs to its end without an event loop."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection
        self.touched: set[str] = set()

    def rows(self, sql: str, args: Sequence[Any]) -> list[Row]:
        values = [json.dumps(arg) if isinstance(arg, list) else arg for arg in args]
        return self.connection.execute(_translated(sql), values).fetchall()

    async def all(self, sql: str, *args: Any) -> Sequence[Row]:
        return self.rows(sql, args)

    async def one(self, sql: str, *args: Any) -> Row | None:
        return next(iter(self.rows(sql, args)), None)

    async def run(self, sql: str, *args: Any) -> None:
        self.rows(sql, args)

    async def many(self, sql: str, rows: Iterable[Row]) -> None:
        self.connection.executemany(_translated(sql), rows)

    async def lock_schema(self) -> None:
        """Every write transaction already holds the only lock there is."""

    def perform(self, operation: Operation[T]) -> T:
        with closing(operation(self)) as coroutine:
            try:
                coroutine.send(None)
            except StopIteration as done:
                result: T = done.value
                return result
        raise RuntimeError("A store operation awaited something other than its transaction.")


@dataclass
class _Write:
    operation: Operation[Any]
    future: asyncio.Future[Any]
    result: Any = None
    error: Exception | None = None


def _deliver(writes: list[_Write]) -> None:
    for write in writes:
        if write.future.done():
            continue
        if write.error:
            write.future.set_exception(write.error)
        else:
            write.future.set_result(write.result)


def _connect(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(path, timeout=LOCK_SECONDS, isolation_level=None, check_same_thread=False)


def _when_unlocked(connection: sqlite3.Connection, sql: str) -> None:
    """SQLite's own wait backs off to 100 ms, which would let a busy process starve the others."""
    deadline = time.monotonic() + LOCK_SECONDS
    while True:
        try:
            connection.execute(sql)
            return
        except sqlite3.OperationalError as error:
            if not error.sqlite_errorname.startswith("SQLITE_BUSY") or time.monotonic() > deadline:
                raise
        time.sleep(0.0005)


class SQLite:
    def __init__(self, path: Path) -> None:
        self.name = f"sqlite:///{path}"
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.touch(mode=0o600)
        self._writer = _connect(path)
        self._prepare()
        self._reader = _Tx(_connect(path))
        self._reading = threading.Lock()
        self._writes: queue.SimpleQueue[_Write | None] = queue.SimpleQueue()
        self._listener: tuple[asyncio.AbstractEventLoop, OnChange] | None = None
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="perdure-sqlite", daemon=True)
        self._thread.start()

    @classmethod
    async def open(cls, path: Path) -> Self:
        try:
            return await asyncio.to_thread(cls, path)
        except (OSError, sqlite3.Error) as error:
            raise ConfigurationError(f"Cannot open the store at {path}: {error}.") from None

    def _prepare(self) -> None:
        owner, tables = self._writer.execute(
            "SELECT application_id, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id"
        ).fetchone()
        if owner != APPLICATION_ID and tables:
            self._writer.close()
            raise WrongStoreError(f"{self.name} is another program's database, not a Perdure store.")
        if owner != APPLICATION_ID:
            _when_unlocked(self._writer, f"PRAGMA application_id = {APPLICATION_ID}")
        # FULL, because a claim that a power cut undid would let its tool run twice.
        for pragma in ("journal_mode = WAL", "synchronous = FULL", "secure_delete = ON", "busy_timeout = 0"):
            _when_unlocked(self._writer, f"PRAGMA {pragma}")

    @contextmanager
    def _snapshot(self) -> Iterator[_Tx]:
        with self._reading:
            self._require_open()
            try:
                yield self._reader
            except sqlite3.OperationalError as error:
                raise self._unavailable(error) from error

    def _require_open(self) -> None:
        if self._closed:
            raise RuntimeError("This client, or worker, has been closed.")

    def _unavailable(self, error: sqlite3.Error) -> UnavailableError:
        return UnavailableError(f"The store {self.name} is unavailable: {error}.")

    async def all(self, sql: str, *args: Any) -> Sequence[Row]:
        with self._snapshot() as tx:
            return tx.rows(sql, args)

    async def one(self, sql: str, *args: Any) -> Row | None:
        return next(iter(await self.all(sql, *args)), None)

    async def read(self, operation: Operation[T]) -> T:
        with self._snapshot() as tx:
            tx.connection.execute("BEGIN")
            try:
                return tx.perform(operation)
            finally:
                tx.connection.rollback()

    async def write(self, operation: Operation[T]) -> T:
        self._require_open()
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._writes.put(_Write(operation, future))
        return await future

    def listen(self, on_change: OnChange) -> None:
        self._listener = asyncio.get_running_loop(), on_change
        self._writes.put(None)

    async def close(self) -> None:
        self._closed = True
        self._writes.put(None)
        await asyncio.to_thread(self._thread.join)
        with self._reading:
            self._reader.connection.close()
        self._writer.close()

    def _serve(self) -> None:
        version, changed_at = None, 0.0
        while not (self._closed and self._writes.empty()):
            pause = BRISK_POLL if time.monotonic() - changed_at < QUIET_SECONDS else LAZY_POLL
            if group := self._next_group(pause if self._listener else None):
                self._commit(group)
            if self._listener:
                # Only other connections' commits move this number.
                with suppress(sqlite3.OperationalError):
                    latest = self._writer.execute("PRAGMA data_version").fetchone()
                    if latest != version:
                        version, changed_at = latest, time.monotonic()
                        self._notify(None)

    def _next_group(self, timeout: float | None) -> list[_Write]:
        group = []
        with suppress(queue.Empty):
            group.append(self._writes.get(timeout=timeout))
            while len(group) < MAX_GROUP:
                group.append(self._writes.get_nowait())
        return [write for write in group if write]

    def _commit(self, group: list[_Write]) -> None:
        try:
            self._notify(self._transact(group))
        except sqlite3.Error as error:
            with suppress(sqlite3.Error):
                self._writer.rollback()
            for write in group:
                write.error = self._unavailable(error)
        for loop in {write.future.get_loop() for write in group}:
            with suppress(RuntimeError):  # The loop has closed, so nobody waits.
                loop.call_soon_threadsafe(_deliver, [w for w in group if w.future.get_loop() is loop])

    def _transact(self, group: list[_Write]) -> set[str]:
        tx = _Tx(self._writer)
        _when_unlocked(self._writer, "BEGIN IMMEDIATE")
        for write in group:
            changes = self._writer.total_changes
            try:
                write.result = tx.perform(write.operation)
            except sqlite3.OperationalError:
                raise
            except Exception as error:
                write.error = error
                # Refusals come before any write. For the rare rest, a redo is cheaper than savepoints.
                if isinstance(error, sqlite3.Error) or self._writer.total_changes != changes:
                    self._writer.rollback()
                    return self._transact([other for other in group if not other.error])
        self._writer.commit()
        return tx.touched

    def _notify(self, sessions: set[str] | None) -> None:
        if self._listener and sessions != set():
            loop, on_change = self._listener
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(on_change, sessions)

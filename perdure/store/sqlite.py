"""SQLite, with group commits.

Statements run on the event loop, since in WAL mode they never wait. In a thread, each would have to win
the GIL back while it holds the write lock. Only the commit, which waits for the disk, has a thread.
"""

import asyncio
import json
import queue
import re
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

from perdure.errors import ConfigurationError, UnavailableError, WrongStoreError
from perdure.store.database import OnChange, Operation, Row, T, require_usable

APPLICATION_ID = 0x50455244
LOCK_SECONDS = 15
LOCK_POLL = 0.001  # SQLite's own wait backs off to 100 ms, which would let a busy process starve the others.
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
    asked_at: float = field(default_factory=time.monotonic)

    def deliver(self) -> None:
        if self.future.done():
            return
        if self.error:
            self.future.set_exception(self.error)
        else:
            self.future.set_result(self.result)


def _connect(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(path, timeout=LOCK_SECONDS, isolation_level=None, check_same_thread=False)


def _may_wait(error: sqlite3.OperationalError, since: float) -> bool:
    """Another process has the lock, and has not kept us waiting too long yet."""
    return error.sqlite_errorname.startswith("SQLITE_BUSY") and time.monotonic() - since < LOCK_SECONDS


def _when_unlocked(connection: sqlite3.Connection, sql: str) -> None:
    began = time.monotonic()
    while True:
        try:
            connection.execute(sql)
            return
        except sqlite3.OperationalError as error:
            if not _may_wait(error, began):
                raise
        time.sleep(LOCK_POLL)


class SQLite:
    def __init__(self, path: Path, loop: asyncio.AbstractEventLoop) -> None:
        self.name, self._loop = f"sqlite:///{path}", loop
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.touch(mode=0o600)
        self._writer = _connect(path)
        self._prepare()
        self._reader = _Tx(_connect(path))
        self._waiting: list[_Write] = []
        self._idle = asyncio.Event()
        self._idle.set()
        self._commits: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._on_change: OnChange = lambda sessions: None
        self._closed = False
        threading.Thread(target=self._serve, name="perdure-sqlite", daemon=True).start()

    @classmethod
    async def open(cls, path: Path) -> Self:
        try:
            return await asyncio.to_thread(cls, path, asyncio.get_running_loop())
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
        require_usable(self._loop, self._closed)
        try:
            yield self._reader
        except sqlite3.OperationalError as error:
            raise self._unavailable(error) from error

    def _unavailable(self, error: BaseException) -> UnavailableError:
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
        require_usable(self._loop, self._closed)
        future: asyncio.Future[T] = self._loop.create_future()
        self._waiting.append(_Write(operation, future))
        if self._idle.is_set():
            self._idle.clear()
            self._loop.call_soon(self._begin)  # Not a task, which could be cancelled inside a transaction.
        return await future

    def _begin(self) -> None:
        group = self._waiting[:MAX_GROUP]
        changes = self._writer.total_changes
        try:
            touched = self._transact(group)
        except BaseException as error:  # Even after Ctrl-C, the lock must be given back.
            if isinstance(error, sqlite3.OperationalError) and _may_wait(error, group[0].asked_at):
                self._loop.call_later(LOCK_POLL, self._begin)
                return
            self._fail(group, error)
            self._finish(group, set())
            if not isinstance(error, Exception):
                raise
        else:
            if self._writer.total_changes == changes:  # There is no disk to wait for.
                self._commit(group, touched)
            else:
                self._commits.put(partial(self._commit, group, touched))

    def _transact(self, group: list[_Write]) -> set[str]:
        tx = _Tx(self._writer)
        self._writer.execute("BEGIN IMMEDIATE")
        for write in (write for write in group if not write.error):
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
                    return self._transact(group)
        return tx.touched

    def _serve(self) -> None:
        while commit := self._commits.get():
            commit()

    def _commit(self, group: list[_Write], touched: set[str]) -> None:
        try:
            self._writer.commit()
        except sqlite3.Error as error:
            self._fail(group, error)
        with suppress(RuntimeError):  # The loop has closed, so nobody waits.
            self._loop.call_soon_threadsafe(self._finish, group, touched)

    def _fail(self, group: list[_Write], error: BaseException) -> None:
        with suppress(sqlite3.Error):
            self._writer.rollback()
        for write in group:
            write.error = self._unavailable(error)

    def _finish(self, group: list[_Write], touched: set[str]) -> None:
        del self._waiting[: len(group)]
        for write in group:
            write.deliver()
        self._on_change(touched)
        if self._waiting:
            self._loop.call_soon(self._begin)
        else:
            self._idle.set()

    def listen(self, on_change: OnChange) -> None:
        self._on_change = on_change
        self._poll(None, 0)

    def _poll(self, version: object, changed_at: float) -> None:
        if self._closed:
            return
        with suppress(sqlite3.OperationalError):
            if (latest := self._reader.rows("PRAGMA data_version", ())) != version:
                version, changed_at = latest, self._loop.time()
                self._on_change(None)
        pause = BRISK_POLL if self._loop.time() - changed_at < QUIET_SECONDS else LAZY_POLL
        self._loop.call_later(pause, self._poll, version, changed_at)

    async def close(self) -> None:
        self._closed = True
        await self._idle.wait()
        self._commits.put(None)
        self._reader.connection.close()
        self._writer.close()

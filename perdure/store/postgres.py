"""PostgreSQL, on asyncpg.

Nothing relies on a connection's state: tables are named with their schema, and settings last for one
transaction. So a transaction pooler may stand in between.
"""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import cache, partial
from typing import Any, Self

import asyncpg
from asyncpg.pool import PoolConnectionProxy

from perdure.errors import ConfigurationError, InvalidInputError, PerdureError, UnavailableError
from perdure.store.database import OnChange, Operation, Row, T, require_usable
from perdure.store.postgres_channel import FAILURES, Subscription, announcement
from perdure.store.postgres_url import PostgresUrl, malformed

CONNECT_SECONDS, STATEMENT_SECONDS, CLOSE_SECONDS = 10, 30, 2
PATIENCE_SECONDS = 15
"""How long an operation waits for a free connection, and for locks."""
FROZEN_SECONDS = 5
"""How long a process may be silent in a transaction before it loses its locks."""
IDLE_SECONDS = 10

_UNFREEZE = f"SET LOCAL idle_in_transaction_session_timeout = '{FROZEN_SECONDS}s'"
_BEGIN_READ = f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {_UNFREEZE}"
# Whatever the server's defaults are. A claim that a crash undid would let its tool run twice.
_BEGIN_WRITE = (
    f"BEGIN ISOLATION LEVEL READ COMMITTED; {_UNFREEZE};"
    " SET LOCAL synchronous_commit = on; SET LOCAL lock_timeout = '2s'"
)
# The server's own time-out misses a process that froze in the middle of a statement's messages.
_EVICT_FROZEN = f"""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE (datname, usename, application_name)
        = (current_database(), current_user, current_setting('application_name'))
    AND backend_xid IS NOT NULL AND wait_event_type = 'Client'
    AND state_change < now() - interval '{FROZEN_SECONDS}s'
"""
_CONFLICTS = asyncpg.DeadlockDetectedError, asyncpg.SerializationError, asyncpg.LockNotAvailableError
# What asyncpg raises when it is handed a connection that the server has already ended.
_FOUND_DEAD = asyncpg.InterfaceError, asyncpg.InternalClientError
_HANG_UPS = (
    *_FOUND_DEAD,
    ConnectionResetError,
    BrokenPipeError,
    asyncpg.ConnectionDoesNotExistError,
    asyncpg.AdminShutdownError,
    asyncpg.IdleSessionTimeoutError,
    asyncpg.IdleInTransactionSessionTimeoutError,
)
# Queries write keywords in upper case and tables in lower case.
_TABLE = re.compile(r"\b(FROM|JOIN|INTO|UPDATE|TABLE|EXISTS|INDEX \w+ ON|DROP INDEX) (?=[a-z])")
_CREATE_IF_ABSENT = re.compile(r"CREATE TABLE IF NOT EXISTS (\w+)")


@cache
def _translated(sql: str, schema: str) -> str:
    qualified = _TABLE.sub(rf'\1 "{schema}".', sql)
    if match := _CREATE_IF_ABSENT.match(sql):
        return _unless(f"pg_tables WHERE (schemaname, tablename) = ('{schema}', '{match[1]}')", qualified)
    return qualified


def _unless(found_in: str, create: str) -> str:
    """IF NOT EXISTS needs the right to create even what exists, and only who migrates need have that."""
    return f"DO $$ BEGIN IF NOT EXISTS (SELECT FROM {found_in}) THEN {create}; END IF; END $$"


class _Tx:
    def __init__(self, connection: "PoolConnectionProxy[Any]", schema: str) -> None:
        self._connection, self._schema = connection, schema
        self.touched: set[str] = set()
        self.migrating = False

    async def all(self, sql: str, *args: Any) -> Sequence[Row]:
        return await self._connection.fetch(_translated(sql, self._schema), *args)

    async def one(self, sql: str, *args: Any) -> Row | None:
        return next(iter(await self.all(sql, *args)), None)

    async def run(self, sql: str, *args: Any) -> None:
        await self._connection.execute(_translated(sql, self._schema), *args)

    async def many(self, sql: str, rows: Iterable[Row]) -> None:
        if batch := list(rows):
            await self._connection.executemany(_translated(sql, self._schema), batch)

    async def lock_schema(self) -> None:
        schema = self._schema
        create = _unless(f"pg_namespace WHERE nspname = '{schema}'", f'CREATE SCHEMA "{schema}"')
        lock = f"pg_advisory_xact_lock(hashtext('perdure'), hashtext('{schema}'))"
        self.migrating = True
        # Taking a transaction id marks this as a writer, to be evicted if it freezes.
        await self._connection.execute(f"SELECT txid_current(), {lock}; {create}")


class Postgres:
    """Behind a pooler it keeps no prepared statements, and polls where it would listen."""

    def __init__(self, url: PostgresUrl, pooled: bool) -> None:
        self.name = url.name
        self._url, self._pooled = url, pooled
        self._pool = asyncpg.create_pool(
            **_options(url, pooled),
            min_size=0,
            max_size=url.pool_size,
            max_inactive_connection_lifetime=IDLE_SECONDS,
            reset=_nothing_to_reset,
        )
        self._running: set[asyncio.Task[Any]] = set()
        self._subscription: Subscription | None = None
        self._loop, self._closed = asyncio.get_running_loop(), False

    @classmethod
    async def open(cls, address: str) -> Self:
        url = PostgresUrl.parse(address)
        database = cls(url, await _is_behind_pooler(url))
        await database._pool
        return database

    async def all(self, sql: str, *args: Any) -> Sequence[Row]:
        return await self._perform(lambda tx: tx.all(sql, *args), begin=None)

    async def one(self, sql: str, *args: Any) -> Row | None:
        return await self._perform(lambda tx: tx.one(sql, *args), begin=None)

    async def read(self, operation: Operation[T]) -> T:
        return await self._perform(operation, _BEGIN_READ)

    async def write(self, operation: Operation[T]) -> T:
        return await self._perform(operation, _BEGIN_WRITE)

    def listen(self, on_change: OnChange) -> None:
        connect = None if self._pooled else partial(asyncpg.connect, **_options(self._url, pooled=False))
        if not self._closed:
            self._subscription = Subscription(self._url.schema, on_change, connect)

    async def close(self) -> None:
        self._closed = True
        if self._subscription:
            await self._subscription.close()
        if self._running:
            await asyncio.wait(self._running, timeout=CLOSE_SECONDS)
        self._pool.terminate()

    async def _perform(self, operation: Operation[T], begin: str | None) -> T:
        """It runs to its end even if the caller is cancelled, which leaves the connection fit for use."""
        require_usable(self._loop, self._closed)
        task = asyncio.create_task(self._redo_while_safe(operation, begin))
        self._running.add(task)
        task.add_done_callback(self._forget)
        return await asyncio.shield(task)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled():
            task.exception()  # Its caller may be gone, and asyncio would report the error as unread.

    async def _redo_while_safe(self, operation: Operation[T], begin: str | None) -> T:
        deadline, spare_connections = time.monotonic() + PATIENCE_SECONDS, 1
        while True:
            tx, committing = None, False
            try:
                async with self._connection() as connection:
                    tx = _Tx(connection, self._url.schema)
                    if begin is None:
                        return await operation(tx)
                    await connection.execute(begin)
                    result = await operation(tx)
                    committing = True
                    await self._commit(connection, tx.touched)
                    return result
            except FAILURES as error:
                if committing or time.monotonic() > deadline:  # A commit with no answer may have landed.
                    raise self._explain(error) from None
                if isinstance(error, asyncpg.InsufficientPrivilegeError) and tx and tx.migrating:
                    raise _refused(self._url, error) from None
                if isinstance(error, asyncpg.LockNotAvailableError):
                    await self._evict_frozen()
                elif spare_connections and isinstance(error, _HANG_UPS):
                    # It may have died long ago, unnoticed, and so may the others.
                    spare_connections -= 1
                    await self._pool.expire_connections()
                elif not isinstance(error, _CONFLICTS):
                    raise self._explain(error) from None

    @asynccontextmanager
    async def _connection(self) -> AsyncIterator["PoolConnectionProxy[Any]"]:
        async with self._pool.acquire(timeout=PATIENCE_SECONDS) as connection:
            try:
                yield connection
            except BaseException as error:
                with suppress(*FAILURES):
                    if isinstance(error, (*_HANG_UPS, TimeoutError, asyncio.CancelledError)):
                        connection.terminate()  # It is dead, or in the middle of a statement.
                    elif connection.is_in_transaction():
                        await _roll_back(connection)
                raise

    async def _commit(self, connection: "PoolConnectionProxy[Any]", touched: set[str]) -> None:
        if not touched:
            await connection.execute("COMMIT")
            return
        # One round trip. Inside the transaction, NOTIFY would hold a server-wide lock through the disk flush.
        await connection.execute(f"COMMIT; {announcement(self._url.schema, touched)}")
        if self._subscription:
            self._subscription.committed(touched)

    async def _evict_frozen(self) -> None:
        with suppress(*FAILURES):
            async with self._connection() as connection:
                await connection.execute(_EVICT_FROZEN)

    def _explain(self, error: Exception) -> PerdureError:
        if isinstance(error, asyncpg.DataError | asyncpg.ProgramLimitExceededError):
            return InvalidInputError(f"The store {self.name} cannot hold a value: {_reason(error)}.")
        return _unavailable(self.name, error)


def _options(url: PostgresUrl, pooled: bool) -> dict[str, Any]:
    return {
        "dsn": url.dsn,
        "timeout": CONNECT_SECONDS,
        "command_timeout": STATEMENT_SECONDS,
        "statement_cache_size": 0 if pooled else 200,
        "max_cached_statement_lifetime": 0,
        "server_settings": {"application_name": f"perdure:{url.schema}"},
    }


async def _nothing_to_reset(connection: object) -> None:
    """By default the pool would spend a round trip on each release."""


async def _roll_back(connection: "PoolConnectionProxy[Any]") -> None:
    try:
        await connection.execute("ROLLBACK")
    except BaseException:
        connection.terminate()
        raise


async def _is_behind_pooler(url: PostgresUrl) -> bool:
    """Also the first contact, at which a refusal means a mistake in the settings and not an outage."""
    try:
        connection = await asyncpg.connect(**_options(url, pooled=True))
        try:
            ((pid, encoding),) = await connection.fetch("SELECT pg_backend_pid(), getdatabaseencoding()")
            greeted_by = connection.get_server_pid()  # A pooler makes this number up.
        finally:
            connection.terminate()
    except (ValueError, OverflowError, IndexError) as error:
        if isinstance(error, OSError):  # A certificate that fails its check is both.
            raise _refused(url, error) from None
        raise malformed() from None
    except FAILURES as error:
        if isinstance(error, FileNotFoundError) and "ssl" in url.dsn:  # Else it is the server's socket.
            raise ConfigurationError(f"A certificate or key file for {url.name} does not exist.") from None
        raise (_refused(url, error) if _is_refusal(error) else _unavailable(url.name, error)) from None
    if encoding != "UTF8":
        raise ConfigurationError(f"The store {url.name} has the encoding {encoding}. Perdure needs UTF8.")
    return bool(pid != greeted_by)


def _is_refusal(error: Exception) -> bool:
    """Classes 28, 3D and 42: the login, the database, and a right or a setting. PgBouncer has only words."""
    state = getattr(error, "sqlstate", "")
    return state.startswith(("28", "3D", "42")) or bool(
        re.search(r"authentication failed|no such (database|user)|unsupported startup", str(error))
    )


def _reason(error: Exception) -> str:
    """Only the first line: PostgreSQL's details can quote a row."""
    if isinstance(error, _FOUND_DEAD):
        return f"the connection was lost ({error})"
    return str(error).partition("\n")[0].rstrip(".") or "it did not answer in time"


def _refused(url: PostgresUrl, error: Exception) -> ConfigurationError:
    return ConfigurationError(f"Cannot open the store {url.name}: {_reason(error)}.")


def _unavailable(name: str, error: Exception) -> UnavailableError:
    return UnavailableError(f"The store {name} is unavailable: {_reason(error)}.")

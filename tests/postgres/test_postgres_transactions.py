"""The back end's side of the seam, under contention, cancellation and broken connections."""

import asyncio
import signal
import sys
from contextlib import AsyncExitStack, aclosing, suppress
from urllib.parse import urlsplit

import pytest
from support.agents import script, shop
from support.kit import results_of, shown, stored, until
from support.postgres import PASSWORD, pgbouncer, query, with_new_schema
from support.services import if_installed

from perdure import Client, ConfigurationError, InvalidInputError, UnavailableError, Worker
from perdure.store import Store, postgres, postgres_channel

pytestmark = pytest.mark.postgres_only

APPEND = "UPDATE states SET body = body || $2 WHERE session = $1"


@pytest.fixture
async def open_database(store_url):
    """Each is as another process's. The table `states` has two empty rows, a and b."""
    async with AsyncExitStack() as stack:

        async def start(url=store_url):
            store = await Store.open(url)
            stack.push_async_callback(store.close)
            fill = "INSERT INTO states VALUES ('a', ''), ('b', '') ON CONFLICT DO NOTHING"
            await store.db.write(lambda tx: tx.run(fill))
            return store.db

        yield start


async def bodies(reader):
    return [body for (body,) in await reader.all("SELECT body FROM states ORDER BY session")]


async def backends(store_url, condition="true"):
    name = f"perdure:{store_url.rpartition('=')[2]}"
    sql = f"SELECT pid FROM pg_stat_activity WHERE application_name = $1 AND {condition}"
    return [pid for (pid,) in await query(store_url, sql, name)]


async def hang_up(store_url, pids):
    await query(store_url, "SELECT pg_terminate_backend(pid) FROM unnest($1::int[]) pid", pids)


async def touch(database, sessions):
    async def operation(tx):
        tx.touched.update(sessions)

    await database.write(operation)


async def test_a_read_sees_one_snapshot(open_database):
    database = await open_database()

    async def read_twice(tx):
        before = await bodies(tx)
        await database.write(lambda other: other.run(APPEND, "a", "new"))
        return before, await bodies(tx)

    assert await database.read(read_twice) == (["", ""], ["", ""])
    assert await bodies(database) == ["new", ""]


async def test_the_loser_of_a_deadlock_is_redone(open_database):
    database, runs = await open_database(), []

    async def both(tx, first, second):
        await tx.run(APPEND, first, "x")
        runs.append(first)
        await until(lambda: len(runs) > 1)
        await tx.run(APPEND, second, "x")

    await asyncio.gather(
        database.write(lambda tx: both(tx, "a", "b")), database.write(lambda tx: both(tx, "b", "a"))
    )
    assert len(runs) > 2 and await bodies(database) == ["xx", "xx"]


async def test_a_cancelled_write_lands_whole_and_a_refused_one_not_at_all(open_database, store_url):
    database, begun = await open_database(f"{store_url}&pool_size=1"), asyncio.Event()

    async def slow(tx):
        await tx.run(APPEND, "a", "x")
        begun.set()
        await tx.run("SELECT pg_sleep(0.2)")
        await tx.run(APPEND, "b", "x")

    async def refused(tx):
        await tx.run(APPEND, "a", "y")
        await tx.run(APPEND, "b", "\0")

    writing = asyncio.create_task(database.write(slow))
    await begun.wait()
    writing.cancel()
    with pytest.raises(InvalidInputError):
        await database.write(refused)
    assert await bodies(database) == ["x", "x"]


async def test_a_write_whose_connection_dies_before_its_commit_is_redone(open_database):
    database, runs = await open_database(), []

    async def operation(tx):
        await tx.run(APPEND, "a", "x")
        runs.append(pid := (await tx.one("SELECT pg_backend_pid()"))[0])
        if len(runs) == 1:
            await tx.run("SELECT pg_terminate_backend($1), pg_sleep(10)", pid)

    await database.write(operation)
    assert len(runs) == 2 and await bodies(database) == ["x", ""]


class Cable:
    """A relay to the server that can swallow what it says, with no word to either end."""

    cut = False

    async def relay(self, url):
        self._server = urlsplit(url)
        self.socket = await asyncio.start_server(self._join, "127.0.0.1", 0)
        port = self.socket.sockets[0].getsockname()[1]
        return url.replace(f"{self._server.hostname}:{self._server.port}", f"127.0.0.1:{port}")

    async def _join(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection(self._server.hostname, self._server.port)
        await asyncio.gather(self._copy(reader, far_writer, False), self._copy(far_reader, writer, True))

    async def _copy(self, reader, writer, may_swallow):
        with suppress(ConnectionError):
            while data := await reader.read(65536):
                writer.write(b"" if self.cut and may_swallow else data)
        writer.close()


async def test_a_commit_that_gets_no_answer_is_unavailable_and_not_redone(
    open_database, store_url, monkeypatch
):
    cable, direct = Cable(), await open_database()
    monkeypatch.setattr(postgres, "STATEMENT_SECONDS", 3)
    database = await open_database(await cable.relay(store_url))

    async def operation(tx):
        await tx.run(APPEND, "a", "x")
        cable.cut = True

    with pytest.raises(UnavailableError, match="did not answer in time"):
        await database.write(operation)
    cable.cut = False
    assert await bodies(database) == await bodies(direct) == ["x", ""]
    cable.socket.close()


FREEZER = """
import asyncio, os, signal, sys
from perdure.store import connect

async def hold(tx):
    await tx.run("UPDATE states SET body = 'frozen' WHERE session = 'a'")
    if sys.argv[2] == "within a statement":
        asyncio.ensure_future(tx.run("SELECT $1::int", 1))
        await asyncio.sleep(0)  # It has been sent to be prepared, and is not yet run.
    print(flush=True)
    os.kill(os.getpid(), signal.SIGSTOP)

async def main():
    await (await connect(sys.argv[1])).write(hold)

asyncio.run(main())
"""


@pytest.mark.parametrize("moment", ["between statements", "within a statement"])
async def test_a_frozen_process_loses_its_locks(open_database, store_url, moment):
    database = await open_database()
    frozen = await asyncio.create_subprocess_exec(
        sys.executable, "-c", FREEZER, store_url, moment, stdout=asyncio.subprocess.PIPE
    )
    try:
        assert await frozen.stdout.readline()
        await database.write(lambda tx: tx.run(APPEND, "a", "alive"))
    finally:
        frozen.send_signal(signal.SIGKILL)
        await frozen.wait()
    assert await bodies(database) == ["alive", ""]


async def listening(database, store_url):
    """A list that collects what the listener hears, once it listens."""
    heard = []
    database.listen(lambda sessions: heard.append(sessions and sorted(sessions)))
    await until(lambda: backends(store_url, "state = 'idle' AND query LIKE 'LISTEN%'"))
    return heard


@pytest.fixture
def no_polls(monkeypatch):
    for name in ("SAFETY_POLL", "DEAF_POLL", "PING_SECONDS"):
        monkeypatch.setattr(postgres_channel, name, 1000)


async def test_a_commit_names_its_sessions_or_with_too_many_stands_for_all(
    open_database, store_url, no_polls
):
    writer, heard = await open_database(), await listening(await open_database(), store_url)
    await touch(writer, ["a", "b.c"])
    await until(lambda: ["a", "b.c"] in heard)
    heard.clear()
    await touch(writer, [f"{number:024}" for number in range(400)])
    await until(lambda: heard == [None])


async def test_the_listener_reconnects_and_has_waiters_look_again(open_database, store_url, no_polls):
    writer, heard = await open_database(), await listening(await open_database(), store_url)
    await until(lambda: heard)
    heard.clear()
    await hang_up(store_url, await backends(store_url))
    await until(lambda: heard == [None])
    await touch(writer, ["a"])
    await until(lambda: ["a"] in heard)


async def test_a_change_that_was_never_announced_is_found_by_the_poll(serve, store_url):
    session = (await serve(shop)).session("shop")
    await session.run(script("Hello."))
    store = await Store.open(store_url)
    ((uid,),) = await store.db.all("SELECT uid FROM sessions")
    looks = []
    waiting = asyncio.create_task(store.until(uid, lambda mark: looks.append(mark) or mark.stopping))
    await until(lambda: len(looks) > 1)
    await store.db.write(lambda tx: tx.run("UPDATE sessions SET stopping = 1"))
    await waiting
    await store.close()


@pytest.fixture
def pooled_url(postgres_url):
    with if_installed(), pgbouncer(postgres_url) as url:
        yield with_new_schema(url)


async def test_sessions_run_and_stream_behind_a_transaction_pooler(
    temporal, pooled_url, effects, monkeypatch
):
    monkeypatch.setenv("EFFECTS", str(effects.folder))

    async def converse(session):
        async with aclosing(session.stream(script([["act", {"label": session.id}]], "Done."))) as events:
            assert shown([event async for event in events]) == stored(await session.memory()) == ["Done."]
        return results_of(await session.memory())[0].content

    async with (
        Worker(shop, temporal=temporal, store=pooled_url),
        await Client.connect(temporal, store=pooled_url) as client,
    ):
        names = [f"s{number}" for number in range(8)]
        results = await asyncio.gather(*(converse(client.session("shop", name)) for name in names))
    assert results == [f"did {name}" for name in names] and sorted(effects.lines()) == names
    with pytest.raises(ConfigurationError, match="authentication failed"):
        await Store.open(pooled_url.replace(PASSWORD, "wrong"))

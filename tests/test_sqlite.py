"""SQLite's side of the seam: group commits, and a lock that other processes hold."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from perdure import UnavailableError
from perdure.store import Store, sqlite


@pytest.fixture
async def database(store_url):
    store = await Store.open(store_url)
    yield store.db
    await store.close()


@pytest.fixture
def other(database, tmp_path):
    with closing(sqlite3.connect(tmp_path / "store.db", isolation_level=None, timeout=0)) as connection:
        yield connection


def adding(key, then=None):
    async def operation(tx):
        await tx.run("INSERT INTO states VALUES ($1, '')", key)
        if then:
            raise then

    return operation


def keys(connection):
    return [key for (key,) in connection.execute("SELECT session FROM states ORDER BY session")]


async def test_a_write_that_fails_is_undone_and_the_rest_of_its_group_lands(database, other):
    operations = adding("a"), adding("b", ValueError("no")), adding("a"), adding("c")
    outcomes = await asyncio.gather(*map(database.write, operations), return_exceptions=True)
    assert [type(each) for each in outcomes] == [type(None), ValueError, sqlite3.IntegrityError, type(None)]
    assert keys(other) == ["a", "c"]


async def test_closing_waits_for_every_write_even_if_its_caller_was_cancelled(database, other):
    writes = [asyncio.create_task(database.write(adding(f"{n}"))) for n in range(sqlite.MAX_GROUP * 2 + 1)]
    await asyncio.sleep(0)
    writes[0].cancel()
    await database.close()
    assert len(keys(other)) == len(writes)


async def test_a_write_waits_for_the_lock_while_the_loop_and_reads_go_on(database, other):
    other.execute("BEGIN IMMEDIATE")
    write = asyncio.create_task(database.write(adding("a")))
    for _ in range(20):
        await asyncio.sleep(sqlite.LOCK_POLL)
        assert await database.all("SELECT * FROM states") == [] and not write.done()
    other.rollback()
    await write
    assert keys(other) == ["a"]


async def test_a_lock_that_is_never_given_back_makes_the_store_unavailable(database, other, monkeypatch):
    monkeypatch.setattr(sqlite, "LOCK_SECONDS", 0.01)
    other.execute("BEGIN IMMEDIATE")
    with pytest.raises(UnavailableError, match="locked"):
        await database.write(adding("a"))
    other.rollback()
    await database.write(adding("b"))
    assert keys(other) == ["b"]


def test_ctrl_c_inside_a_write_undoes_it_and_gives_the_lock_back(store_url, tmp_path):
    with asyncio.Runner() as runner:
        store = runner.run(Store.open(store_url))
        with pytest.raises(KeyboardInterrupt):
            runner.run(store.db.write(adding("a", KeyboardInterrupt())))
        runner.run(store.db.write(adding("b")))
        runner.run(store.close())
    with closing(sqlite3.connect(tmp_path / "store.db")) as connection:
        assert keys(connection) == ["b"]

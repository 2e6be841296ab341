"""Releases of different ages, and many processes, on one store."""

import asyncio
import sys
from asyncio.subprocess import PIPE

import pytest

from perdure import PerdureError, WrongStoreError
from perdure.store import Store, schema
from perdure.store.schema import Migration

pytestmark = pytest.mark.both_stores

OPENER = """
import asyncio, sys
from perdure.store import Store, postgres

async def main():
    store = await Store.open(sys.argv[1])
    print(store.id)
    await store.close()

print(flush=True)
input()
asyncio.run(main())
"""


async def store_id(url):
    store = await Store.open(url)
    await store.close()
    return store.id


async def open_as_newer_release(url, migration, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, migration])
        return await store_id(url)


async def test_processes_that_start_together_migrate_once(store_url):
    command = sys.executable, "-c", OPENER, store_url
    processes = [await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE) for _ in range(4)]
    for process in processes:
        await process.stdout.readline()
    outputs = await asyncio.gather(*(process.communicate(b"\n") for process in processes))
    assert [output.decode().strip() for output, _ in outputs] == [await store_id(store_url)] * 4


async def test_an_older_release_refuses_a_schema_that_it_cannot_read(store_url, monkeypatch):
    breaking = Migration("DROP TABLE states", oldest_reader=len(schema.MIGRATIONS) + 1)
    assert await store_id(store_url) == await open_as_newer_release(store_url, breaking, monkeypatch)
    with pytest.raises(WrongStoreError, match="Upgrade Perdure"):
        await store_id(store_url)


async def test_an_older_release_still_opens_a_store_after_a_migration_that_only_adds(store_url, monkeypatch):
    adding = Migration("ALTER TABLE agents ADD COLUMN note TEXT; CREATE INDEX by_note ON agents (note)", 1)
    newer = await open_as_newer_release(store_url, adding, monkeypatch)
    assert newer == await store_id(store_url) == await open_as_newer_release(store_url, adding, monkeypatch)


async def test_a_migration_that_fails_leaves_nothing_behind(store_url, monkeypatch):
    before = await store_id(store_url)
    with pytest.raises(PerdureError, match="missing"):
        await open_as_newer_release(
            store_url, Migration("DROP TABLE states; DROP TABLE missing", 9), monkeypatch
        )
    assert await open_as_newer_release(store_url, Migration("DROP TABLE states", 1), monkeypatch) == before

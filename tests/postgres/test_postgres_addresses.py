"""Opening the store: mistakes get clear errors, and no error holds the password."""

import secrets
import sys
import traceback
from urllib.parse import quote, urlsplit

import pytest
from support.postgres import PASSWORD, query, with_new_schema

from perdure import ConfigurationError, UnavailableError
from perdure.devserver import free_port
from perdure.store import Store, catalog


async def failure_to_open(url, kind):
    with pytest.raises(kind) as caught:
        await Store.open(url)
    assert "sesame" not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


async def new_role(url, password):
    """Its name, and the address at which it logs in."""
    role, server = f"role_{secrets.token_hex(4)}", urlsplit(url)
    await query(url, f"CREATE ROLE {role} LOGIN PASSWORD '{password}'")
    login = f"{role}:{quote(password, safe='')}@{server.hostname}:{server.port}"
    return role, server._replace(netloc=login).geturl()


async def test_a_wrong_password_is_a_configuration_error(postgres_url):
    url = postgres_url.replace(PASSWORD, "sesame-wrong")
    assert "password authentication failed" in await failure_to_open(url, ConfigurationError)


async def test_a_missing_database_is_a_configuration_error(postgres_url):
    assert '_typo" does not exist' in await failure_to_open(f"{postgres_url}_typo", ConfigurationError)


async def test_a_database_that_cannot_hold_every_text_is_refused(postgres_url):
    name = f"{urlsplit(postgres_url).path[1:]}_latin"
    await query(postgres_url, f"CREATE DATABASE {name} ENCODING LATIN1 LOCALE 'C' TEMPLATE template0")
    assert "needs UTF8" in await failure_to_open(f"{postgres_url}_latin", ConfigurationError)


async def test_a_server_that_is_down_is_unavailable():
    port = free_port()
    message = await failure_to_open(f"postgres://me:{PASSWORD}@127.0.0.1:{port}/app", UnavailableError)
    assert message.startswith(f"The store postgresql://127.0.0.1:{port}/app is unavailable")


@pytest.mark.parametrize(
    "rest",
    [
        "me:sesame/x@127.0.0.1:{port}/app",
        "me:x@sesame@127.0.0.1:{port}/app",
        "me:sesame#x@127.0.0.1:{port}/app",
        "me:sesame?x@127.0.0.1:{port}/app",
        "me:[sesame@127.0.0.1:{port}/app",
        "127.0.0.1:sesame/app",
        "me:sesame@127.0.0.1:{port}/app?sslmode=perhaps",
        "me:sesame@127.0.0.1:{port}/app?sslmode=verify-full&sslrootcert=/no/such/file",
        "me:sesame@127.0.0.1:{port}/app?schema=a;b",
        "me:sesame@127.0.0.1:{port}/app?pool_size=0",
    ],
)
async def test_a_malformed_address_is_refused_without_quoting_it(rest):
    await failure_to_open(f"postgresql://{rest.format(port=free_port())}", ConfigurationError)


async def test_without_asyncpg_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "asyncpg", None)
    url = f"postgresql://127.0.0.1:{free_port()}/app"
    assert "`postgres` extra" in await failure_to_open(url, ConfigurationError)


async def test_the_host_applications_tables_of_the_same_names_are_left_alone(postgres_url):
    for table in ("sessions", "meta", "agents"):
        await query(postgres_url, f"CREATE TABLE public.{table} AS SELECT 'theirs' AS owner")
    store = await Store.open(postgres_url)
    assert await catalog.agents(store.db) == []
    await store.close()
    assert await query(postgres_url, "SELECT id FROM perdure.meta") == [(store.id,)]
    assert await query(postgres_url, "SELECT * FROM public.meta") == [("theirs",)]
    assert len(await query(postgres_url, "SELECT FROM pg_tables WHERE schemaname = 'public'")) == 3


async def test_only_the_role_that_migrates_needs_the_right_to_create(postgres_url):
    owners_url = with_new_schema(postgres_url)
    schema = owners_url.rpartition("=")[2]
    role, url = await new_role(owners_url, "sesame@/#?")
    assert "permission denied" in await failure_to_open(url, ConfigurationError)
    await (await Store.open(owners_url)).close()
    await query(postgres_url, f"GRANT USAGE ON SCHEMA {schema} TO {role}")
    await query(
        postgres_url, f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {role}"
    )
    store = await Store.open(url)
    await store.db.write(lambda tx: catalog.purge(tx, "none"))
    await store.close()

import asyncio

import pytest
from support.kit import call, results_of, until
from temporalio.client import Client as TemporalClient

from perdure import (
    Agent,
    Client,
    ConfigurationError,
    ConflictError,
    InvalidInputError,
    NotFoundError,
    Principal,
    TooLargeError,
    ToolContext,
    UnavailableError,
    UnknownAgentError,
    Worker,
    WrongStoreError,
)
from perdure.devserver import free_port
from perdure.store import catalog
from perdure.testing import ScriptedModel

echo = Agent("echo", model=ScriptedModel(lambda messages: f"{len(messages)}:{messages[-1].content[:20]}"))


async def test_concurrent_sends_of_one_id_are_one_turn_that_any_handle_finds(serve):
    client = await serve(echo)
    await asyncio.gather(*(client.session("echo", "s").send("Hi.", id="m") for _ in range(8)))
    assert (await client.session(id="s").turn("m").result()).output == "1:Hi."
    assert len((await client.session("echo", "s").memory()).steps) == 2
    with pytest.raises(NotFoundError, match="no turn 'other'"):
        await client.session("echo", "s").turn("other").result()


async def test_owners_are_separate_whatever_their_ids_hold(serve):
    client = await serve(echo, echo.replace(name="other"))
    long = "é" * 255
    names = [
        (None, None, "a:b:c"),
        ("a", "b", "c"),
        ("a:b", None, "c"),
        ("a", None, "b:c"),
        (None, "a", "b:c"),
    ]
    names += [("a", "b", "../ 100% 😀?#"), (long, long, f"{long}1"), (long, long, f"{long}2")]
    sessions = [
        client.session("echo", name, principal=Principal(tenant, user)) for tenant, user, name in names
    ]
    assert len({session.workflow_id for session in sessions}) == len(names)
    assert [(await session.run("Hi.")).output for session in sessions] == ["1:Hi."] * len(names)
    stranger = client.session("echo", "c", principal=Principal("a", "stranger"))
    await stranger.delete()
    assert not (await stranger.memory()).steps and not await client.sessions(principal=stranger.principal)
    with pytest.raises(NotFoundError):
        await stranger.info()
    assert [info.id for info in await client.sessions()] == ["a:b:c"]
    with pytest.raises(ConflictError, match="belongs to agent 'echo'"):
        await client.session("other", "c", principal=Principal("a", "b")).send("Hi.")


async def test_sessions_are_listed_in_pages_newest_first(serve):
    client = await serve(echo)
    for number in range(5):
        await client.session("echo", f"s{number}").run(f"Title {number}")
    first = await client.sessions(limit=3)
    second = await client.sessions(limit=3, after=first.next, agent="echo")
    assert [info.id for info in first + second] == ["s4", "s3", "s2", "s1", "s0"] and second.next is None
    assert (first[0].title, first[0].status, first[0].agent_name) == ("Title 4", "idle", "echo")
    with pytest.raises(InvalidInputError):
        await client.sessions(after="junk")


async def test_a_deleted_session_leaves_no_row_and_its_id_starts_afresh(serve):
    keys, release = [], asyncio.Event()

    async def work(ctx: ToolContext):
        keys.append(ctx.idempotency_key)
        ctx.state["seen"] = number = len(keys)
        await release.wait()
        return number

    client = await serve(Agent(model=ScriptedModel([call("work"), "Done."]), tools=[work]))
    session = client.session("agent", "s")
    old = await session.send("Go.")
    await until(lambda: keys)
    waiting = asyncio.create_task(old.result())
    await session.delete()
    await session.delete()
    with pytest.raises(NotFoundError):
        await waiting
    for table in ("sessions", "entries", "turns", "calls", "states"):
        assert not await client._link.store.db.all(f"SELECT 1 FROM {table}")
    new = await session.send("Go.")
    await until(lambda: len(keys) == 2)
    release.set()
    await new.result()
    assert keys[0] != keys[1] and [result.content for result in results_of(await session.memory())] == ["2"]


async def test_a_deletion_that_its_client_left_half_done_is_finished(serve):
    client = await serve(echo)
    database = client._link.store.db
    for name in ("reused", "swept"):
        await client.session("echo", name).run("Old.")
        (uid,) = await database.one("SELECT uid FROM sessions WHERE id = $1", name)
        await database.write(lambda tx, uid=uid: catalog.tombstone(tx, uid))
    assert (await client.session("echo", "reused").run("New.")).output == "1:New."

    async def swept():
        return not await database.one("SELECT 1 FROM sessions WHERE id = 'swept'")

    await until(swept)


async def test_bad_input_is_refused_with_its_cause_and_nothing_is_stored(serve):
    client = await serve(echo)
    session = client.session("echo")
    for text, error, cause in [
        (" \n", InvalidInputError, "empty"),
        (None, InvalidInputError, "must be a string"),
        ("a\ud800", InvalidInputError, "lone surrogate at position 1"),
        ("é" * (17 << 20), TooLargeError, "32 MB"),
    ]:
        with pytest.raises(error, match=cause):
            await session.send(text)
    for odd, cause in [
        ("", "not empty"),
        ("a\nb", "control character"),
        ("x" * 257, "limit is 256"),
        (7, "string"),
    ]:
        with pytest.raises(InvalidInputError, match=cause):
            client.session("echo", odd)
    for cursor in ("junk", "-1", "5"):
        with pytest.raises(InvalidInputError, match="cursor"):
            await anext(session.events(after=cursor))
    with pytest.raises(UnknownAgentError, match="Did you mean 'echo'"):
        await client.session("ecko").send("Hi.")
    assert not await client.sessions()
    assert (await session.run("x" * (32 << 20))).status == "completed"


async def test_with_no_worker_a_waiting_client_says_so_and_the_message_keeps(
    client, serve, temporal, store_url, caplog
):
    async with Worker(echo, temporal=temporal, store=store_url):
        pass
    turn = await client.session("echo").send("Hi.")
    with pytest.raises(TimeoutError, match="It goes on"):
        await turn.result(timeout=0.05)
    waiting = asyncio.create_task(turn.result())
    await until(lambda: "No worker is running for the agent 'echo'" in caplog.text)
    await serve(echo)
    assert (await waiting).output == "1:Hi."


@pytest.mark.sqlite_only
async def test_a_client_with_the_wrong_store_is_told_so_and_nothing_runs(serve, temporal, tmp_path):
    stale, model = f"sqlite:///{tmp_path}/stale.db", ScriptedModel(lambda _: "Ran.")
    agent = Agent(model=model)
    async with Worker(agent, temporal=temporal, store=stale):
        pass
    await asyncio.sleep(1)  # Temporal reports polls to the second.
    right = await serve(agent)
    await right.session("agent", "taken").run("Hi.")

    async def refused(store, name):
        async with await Client.connect(temporal, store=store) as wrong:
            with pytest.raises(WrongStoreError, match="PERDURE_STORE"):
                await wrong.session("agent", name).run("Hi.")

    await asyncio.gather(
        refused(f"sqlite:///{tmp_path}/empty.db", "s"), refused(stale, "s"), refused(stale, "taken")
    )
    assert len(model.calls) == 1


@pytest.mark.sqlite_only
async def test_a_stray_worker_with_the_wrong_store_only_delays_a_session(serve, temporal, tmp_path):
    stray = ScriptedModel(lambda _: "Wrong.")
    own = await TemporalClient.connect(
        temporal.service_client.config.target_host, namespace=temporal.namespace
    )
    async with Worker(Agent("echo", model=stray), temporal=own, store=f"sqlite:///{tmp_path}/other.db"):
        client = await serve(echo)
        turns = [await client.session("echo").send("Hi.") for _ in range(4)]
    assert [(await turn.result()).output for turn in turns] == ["1:Hi."] * 4 and not stray.calls


@pytest.mark.sqlite_only
async def test_bad_settings_are_named(temporal, tmp_path, monkeypatch):
    with pytest.raises(UnavailableError, match=r"Cannot reach Temporal at 127\.0\.0\.1"):
        await Client.connect(f"127.0.0.1:{free_port()}")
    (tmp_path / "notes.txt").write_text("not a database " * 100)
    for store in (f"sqlite:///{tmp_path}/notes.txt", "mysql://user:hunter2@host/db", "store.db"):
        with pytest.raises(ConfigurationError, match="store") as raised:
            await Client.connect(temporal, store=store)
        assert "hunter2" not in str(raised.value)
    monkeypatch.delenv("PERDURE_STORE", raising=False)
    with pytest.raises(ConfigurationError, match="Set PERDURE_STORE"):
        await Client.connect(await TemporalClient.connect("temporal.invalid:7233", lazy=True))


async def test_a_client_refuses_another_event_loop_than_its_own(client):
    with pytest.raises(RuntimeError, match="Connect one for each loop"):
        await asyncio.to_thread(asyncio.run, client.agents())
    assert await client.agents() == []

"""The store or Temporal goes away while a tool runs. The turn is delayed, and loses nothing."""

import asyncio
import secrets
import shutil
from contextlib import AsyncExitStack

import pytest
from support.agents import act, script, shop
from support.kit import next_event, results_of, shown, stored, until
from support.postgres import PASSWORD, LocalPostgres, with_new_schema
from support.services import if_installed, limit_files

from perdure import Client, ToolResultEvent, UnavailableError, Worker, tool
from perdure.devserver import dev_server, free_port

ORDER = script([["act", {"label": "refund", "gate": "finish"}]], "Done.")
needs_prlimit = pytest.mark.skipif(
    not shutil.which("prlimit"), reason="Only Linux can limit a running process."
)


@pytest.fixture(autouse=True)
def tools_in_this_process(effects, monkeypatch):
    monkeypatch.setenv("EFFECTS", str(effects.folder))


async def collect(events):
    return [event async for event in events]


async def assert_nothing_lost(session, turn, effects, result="did refund"):
    assert (await turn.result()).output == "Done."
    assert [each.content for each in results_of(await session.memory())] == [result]
    assert effects.lines() == ["refund"]


class TestOnAServerOfItsOwn:
    @pytest.fixture(scope="class")
    @staticmethod
    def server():
        with if_installed(), LocalPostgres() as server:
            yield server

    @pytest.fixture
    def store_url(self, server):
        return with_new_schema(server.url)

    async def test_a_crash_of_postgres_in_mid_turn_only_delays(self, server, serve, effects, caplog):
        session = (await serve(shop)).session("shop")
        turn = await session.send(ORDER)
        viewer = asyncio.create_task(collect(turn.events()))
        await effects.seen("refund")
        await asyncio.to_thread(server.crash)
        effects.open("finish")
        await until(
            lambda: any("is unavailable" in line and "Trying again" in line for line in caplog.messages)
        )
        with pytest.raises(UnavailableError, match=f"127.0.0.1:{server.port}/postgres"):
            await session.send(script("Never accepted."))
        await asyncio.to_thread(server.start)
        await assert_nothing_lost(session, turn, effects)
        assert shown(await viewer) == stored(await session.memory()) == ["Done."]
        assert PASSWORD not in caplog.text

    @needs_prlimit
    async def test_a_result_that_postgres_has_no_room_for_waits_for_room(
        self, server, serve, effects, caplog
    ):
        report = secrets.token_hex(2 << 20)

        @tool(name="act", max_output_chars=None)
        async def act_at_length(label: str, gate: str) -> str:
            await act(label, gate)
            return report

        session = (await serve(shop.replace(tools=[act_at_length]))).session("shop")
        turn = await session.send(ORDER)
        await effects.seen("refund")
        await server.limit_files(2 << 20)  # Above the size of a file of its log, which it cannot do without.
        effects.open("finish")
        await until(lambda: "could not extend file" in caplog.text)
        await server.limit_files(None)
        await assert_nothing_lost(session, turn, effects, report)


@needs_prlimit
async def test_a_worker_that_cannot_write_to_sqlite_waits_for_room(client, spawn, effects, capfd):
    worker, session, log = await spawn("support.agents:shop"), client.session("shop"), []
    turn = await session.send(ORDER)
    await effects.seen("refund")
    limit_files(worker.pid, 32 << 10)  # Room for its own log, and less than the store has.
    effects.open("finish")
    await until(lambda: log.append(capfd.readouterr().err) or "disk I/O error. Trying again" in "".join(log))
    assert results_of(await session.memory()) == []
    limit_files(worker.pid, None)
    await assert_nothing_lost(session, turn, effects)


@pytest.mark.both_stores
async def test_a_tool_that_finishes_while_temporal_is_down_keeps_its_result(store_url, effects, tmp_path):
    database, port = tmp_path / "temporal.db", free_port()
    async with AsyncExitStack() as stack:
        running = await stack.enter_async_context(AsyncExitStack())
        temporal = (await running.enter_async_context(dev_server(database, port=port))).client
        await stack.enter_async_context(Worker(shop, temporal=temporal, store=store_url))
        client = await stack.enter_async_context(await Client.connect(temporal, store=store_url))
        session = client.session("shop")
        turn = await session.send(ORDER)
        await effects.seen("refund")
        await running.aclose()
        effects.open("finish")
        assert (await next_event(turn.events(), ToolResultEvent)).result.content == "did refund"
        await running.enter_async_context(dev_server(database, port=port))
        await assert_nothing_lost(session, turn, effects)

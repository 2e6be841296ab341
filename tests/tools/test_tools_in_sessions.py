"""MCP servers and dependencies, on a real worker."""

from typing import Annotated

import dishka
import pytest
from shop_server import PIXELS, TOKEN
from support.kit import call, history_of, results_of

from perdure import (
    Agent,
    Attachment,
    ConfigurationError,
    Inject,
    Principal,
    RetryPolicy,
    SkillController,
    ToolContext,
    UnavailableError,
    tool,
)
from perdure.testing import ScriptedModel


async def test_ten_mcp_steps_connect_and_list_once_and_store_no_token(serve, shop, temporal, tmp_path):
    script = [*(call("add", a=n, b=1) for n in range(8)), call("photo"), call("echo_token"), "Done."]
    client = await serve(Agent(model=ScriptedModel(script), tools=[shop.http()]))
    session = client.session("agent")
    await session.run("Count.")

    *sums, photo, echo = results_of(await session.memory())
    assert [result.content for result in sums] == [str(n + 1) for n in range(8)]
    assert photo.attachments == [Attachment(PIXELS, "image/png")]
    assert (echo.error_kind, "has expired" in echo.content) == ("validation", True)
    assert [entry for entry in shop.journal if not entry.startswith("call")] == ["connect", "list", "list"]
    history = b"".join(event.SerializeToString() for event in await history_of(temporal, session.workflow_id))
    store = b"".join(file.read_bytes() for file in tmp_path.glob("store.db*"))
    for record in (history, store):
        assert b"has expired" in record
        assert TOKEN.encode() not in record


async def test_an_mcp_server_that_is_down_at_the_first_listing_is_tried_again(serve, shop):
    server, retried = shop.http(), []
    shop.stop()

    def come_back(error, number, delay):
        retried.append((type(error), number))
        shop.start()

    retry = RetryPolicy(base_delay=0.01, on_retry=come_back)
    client = await serve(Agent(model=ScriptedModel(lambda _: "Done."), tools=[server], retry=retry))
    assert (await client.session("agent").run("Go.")).output == "Done."
    assert retried == [(UnavailableError, 1)]


async def test_a_turn_that_finds_the_mcp_server_down_fails_clearly_and_resumes(serve, shop):
    server = shop.http()
    shop.stop()
    model = ScriptedModel(lambda messages: "Done." if messages[-1].role == "tool" else call("add", a=1, b=2))
    client = await serve(Agent(model=model, tools=[server], retry=RetryPolicy(1, base_delay=0.01)))
    session = client.session("agent")
    with pytest.raises(UnavailableError, match=f"MCP server http://127.0.0.1:{shop.port} is unavailable"):
        await session.run("Add.")
    shop.start()
    assert (await (await session.resume()).result()).output == "Done."
    assert [result.content for result in results_of(await session.memory())] == ["3"]


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_a_call_that_kills_the_mcp_server_is_sent_once_and_the_turn_goes_on(serve, shop, transport):
    script = [call("crash"), call("crash"), call("add", a=1, b=2), "Done."]
    client = await serve(Agent(model=ScriptedModel(script), tools=[getattr(shop, transport)()]))
    session = client.session("agent")
    assert (await session.run("Go.")).output == "Done."

    crash, repeat, after = results_of(await session.memory())
    assert (crash.error_kind, repeat.is_error) == ("outcome_unknown", True)
    assert shop.journal.count("call:crash") == 1
    # The worker can start a process again, but not somebody else's HTTP server.
    assert after.content == "3" if transport == "stdio" else "is unavailable" in after.content


async def test_a_worker_injects_by_name_and_from_its_container_for_each_owner(serve):
    closed = []

    def account(ctx: ToolContext):
        yield f"{ctx.user_id}'s account"
        closed.append(ctx.user_id)

    class Bank(SkillController):
        dependencies = {"currency": "EUR"}  # noqa: RUF012

        @tool
        def balance(self, account: str, currency: str, amount: dishka.FromDishka[int]):
            return f"{account}: {amount} {currency}"

    services = dishka.Provider()
    services.provide(lambda: 5, provides=int, scope=dishka.Scope.REQUEST)
    model = ScriptedModel([call("balance", account="the bank's"), call("balance"), "Done."])
    client = await serve(
        Agent(model=model, skills=[Bank]),
        dependencies={"account": account, "currency": "USD"},
        container=dishka.make_async_container(services),
    )
    for user in ("ada", "bob"):
        session = client.session("agent", principal=Principal("acme", user))
        await session.run("What do I have?")
        refused, answered = results_of(await session.memory())
        assert (refused.error_kind, answered.content) == ("validation", f"{user}'s account: 5 EUR")
    assert closed == ["ada", "bob"]
    assert model.calls[0].tools[0].parameters["properties"] == {}


async def test_a_worker_with_a_missing_dependency_refuses_to_start(serve):
    @tool
    def balance(account: Annotated[str, Inject()]): ...

    with pytest.raises(ConfigurationError, match="Tool 'balance', parameter 'account'"):
        await serve(Agent(model=ScriptedModel([]), tools=[balance]))

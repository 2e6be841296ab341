import asyncio
import json
import logging
import os
import signal
import sys
import traceback

import pytest
from shop_server import PIXELS, TOKEN

from perdure.context import ToolContext
from perdure.errors import ConfigurationError, Failure, OutcomeUnknown, ToolCallError, UnavailableError
from perdure.mcp import MCPServer, _safe_names
from perdure.messages import Attachment
from perdure.policies import Approval

both_transports = pytest.mark.parametrize("transport", ["stdio", "http"])


async def tools_of(server):
    return {each.name: each for each in await server.tools()}


async def use(server, name, context=None, **arguments):
    return await (await tools_of(server))[name].execute(arguments, context)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


@both_transports
async def test_concurrent_calls_share_one_connection_and_one_paged_listing(shop, transport):
    server = getattr(shop, transport)()
    sums = await asyncio.gather(*(use(server, "add", a=n, b=1) for n in range(20)))
    assert sums == [str(n + 1) for n in range(20)]
    assert shop.journal == ["connect", "list", "list", *["call:add"] * 20]


@both_transports
async def test_each_kind_of_reply_reaches_the_caller(shop, transport):
    server = getattr(shop, transport)()
    progress = []
    await use(server, "add", ToolContext(on_progress=lambda *report: progress.append(report)), a=1, b=2)
    await until(lambda: progress == [("adding", 0.5)])
    assert await use(server, "photo") == [
        "A shoe.\n[Content of type audio/wav was left out.]",
        Attachment(PIXELS, "image/png"),
    ]
    assert await use(server, "orders_find") == '{"called": "orders.find"}'
    assert len(await use(server, "big")) == 3_000_000
    with pytest.raises(ToolCallError, match="Out of stock"):
        await use(server, "refuse")
    with pytest.raises(ToolCallError, match="No such order"):
        await use(server, "reject")
    with pytest.raises(ToolCallError, match="b: 'two' is not of type 'integer'"):
        await use(server, "add", a=1, b="two")
    assert "broken" not in await tools_of(server)
    assert (shop.journal.count("connect"), shop.journal.count("call:add")) == (1, 1)


@both_transports
async def test_a_server_that_dies_in_a_call_gives_an_unknown_outcome_and_is_not_asked_again(shop, transport):
    server = getattr(shop, transport)()
    with pytest.raises(OutcomeUnknown, match="failed during the call"):
        await use(server, "crash")
    if transport == "http":
        shop.stop()
        shop.start()
    assert await use(server, "add", a=1, b=2) == "3"
    assert shop.journal.count("call:crash") == 1


async def test_a_process_that_died_while_idle_is_started_again(shop):
    server = shop.stdio()
    first = int(await use(server, "pid"))
    (connection,) = server._connections.values()
    os.kill(first, signal.SIGKILL)
    await until(lambda: connection.retired)
    assert int(await use(server, "pid")) != first


async def test_a_cancelled_call_leaves_the_connection_usable(shop):
    server = shop.stdio()
    waiting = asyncio.create_task(use(server, "wait"))
    await until(lambda: "call:wait" in shop.journal)
    waiting.cancel()
    assert await use(server, "add", a=1, b=2) == "3"
    assert shop.journal.count("connect") == 1


async def test_a_server_that_went_down_before_the_call_is_unavailable_and_keeps_its_listing(shop):
    server = shop.http()
    await server.tools()
    shop.stop()
    for _ in range(3):
        with pytest.raises(UnavailableError, match=f"http://127.0.0.1:{shop.port} is unavailable") as down:
            await use(server, "add", a=1, b=2)
        assert down.value.retryable
    shop.start()
    assert await use(server, "add", a=1, b=2) == "3"


async def test_a_session_that_a_restarted_server_forgot_is_renewed(shop):
    shop.start("legacy")
    server = shop.http()
    await server.tools()
    shop.stop()
    shop.start("legacy")
    assert await use(server, "add", a=1, b=2) == "3"
    assert (shop.journal.count("connect"), shop.journal.count("call:add")) == (2, 1)


async def test_a_gateway_timeout_is_an_unknown_outcome(shop):
    server = shop.http()
    await server.tools()
    shop.file.with_suffix(".gateway").touch()
    with pytest.raises(OutcomeUnknown, match="HTTP 504"):
        await use(server, "add", a=1, b=2)


@pytest.mark.parametrize(
    ("command", "args", "cause"),
    [
        ("no-such-mcp-server", [], "No such file"),
        (sys.executable, ["-c", "pass"], "Connection closed"),
        (sys.executable, ["-c", "import sys; sys.stdin.read()"], "did not answer in 1 seconds"),
    ],
)
async def test_a_process_that_never_serves_names_the_cause(command, args, cause):
    server = MCPServer.stdio(command, args, connect_timeout=1 if "answer" in cause else 30)
    with pytest.raises(UnavailableError, match=cause) as failed:
        await server.tools()
    assert failed.value.retryable == (command == sys.executable)


async def test_a_wrong_token_is_not_worth_a_retry_on_the_worker_or_in_the_client(shop):
    with pytest.raises(UnavailableError, match="HTTP 401") as refused:
        await shop.http(token="wrong").tools()
    assert not refused.value.retryable
    assert not Failure.of(refused.value).to_error().retryable


async def test_tokens_stay_out_of_errors_logs_and_reprs(shop, caplog):
    caplog.set_level(logging.INFO)
    wrong = shop.http(token="wrong-0a1b2c", path="/mcp?api_key=query-3d4e5f")
    with pytest.raises(UnavailableError, match="HTTP 401; check the token") as refused:
        await wrong.tools()
    with pytest.raises(ToolCallError, match=r"\[redacted\] has expired") as echoed:
        await use(shop.http(), "echo_token")
    seen = "".join([caplog.text, repr(wrong), *traceback.format_exception(refused.value), str(echoed.value)])
    assert "HTTP Request" in seen
    assert not any(secret in seen for secret in (TOKEN, "wrong-0a1b2c", "query-3d4e5f"))


async def test_only_credentials_in_the_environment_are_redacted(shop):
    server = shop.stdio(env={"SHOP_TOKEN": TOKEN, "SHOP_FOLDER": "/srv/shop"})
    with pytest.raises(ToolCallError, match=r"^\[redacted\] has expired for /srv/shop$"):
        await use(server, "echo_token")


async def test_options_pick_rename_and_mark_tools(shop):
    manager = Approval(role="manager")
    options = {"idempotent": ["add"], "needs_approval": {"crash": manager}, "timeout": 5}
    tools = await tools_of(shop.stdio(prefix="shop", include=["add", "crash"], **options))
    assert {name: (each.idempotent, each.approval, each.timeout) for name, each in tools.items()} == {
        "shop_add": (True, None, 5),
        "shop_crash": (False, manager, 5),
    }
    assert await tools["shop_add"].execute({"a": 1, "b": 1}) == "2"


async def test_a_mistyped_name_in_needs_approval_is_refused(shop):
    with pytest.raises(ConfigurationError, match="needs_approval names crsh, but its tools are add"):
        await shop.stdio(needs_approval=["crsh"]).tools()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: MCPServer.http("localhost/mcp"), "must start with http"),
        (lambda: MCPServer.http("http://localhost", headers={"X-Key": None}), "must be a string"),
        (lambda: MCPServer.http("http://localhost", headers={"X-Key": "a\nb"}), "one line"),
        (lambda: MCPServer.stdio("server", "--flag"), "args must be a list"),
        (lambda: MCPServer.stdio("server", include="add"), "list of tool names"),
        (lambda: MCPServer.stdio("server", needs_approval={"add": "yes"}), "needs_approval must be"),
        (lambda: MCPServer.stdio("server", timeout=0), "above zero"),
        (lambda: MCPServer.stdio("server", prefx="a"), "no option 'prefx'"),
    ],
)
def test_bad_settings_are_refused_when_the_server_is_declared(make, cause):
    with pytest.raises(ConfigurationError, match=cause):
        make()


def test_names_become_valid_distinct_and_independent_of_order():
    names = ["a.b", "a/b", "a_b", "3d", "é", "x" * 80, "x" * 81, "final_answer"]
    safe = _safe_names(names, None)
    assert safe == _safe_names(names[::-1], None)
    assert len(set(safe.values())) == len(names)
    assert (safe["a_b"], safe["3d"]) == ("a_b", "_3d")
    assert all(len(name) <= 64 and name.isascii() and name != "final_answer" for name in safe.values())


async def test_closing_ends_the_process_and_another_event_loop_can_start_again(shop):
    server = shop.stdio()

    async def visit():
        pid = int(await use(server, "pid"))
        await server.aclose()
        return pid

    for pid in (await visit(), await asyncio.to_thread(asyncio.run, visit())):
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


async def test_the_reference_time_server_works():
    server = MCPServer.stdio(sys.executable, ["-m", "mcp_server_time", "--local-timezone", "UTC"])
    try:
        zones = {"source_timezone": "UTC", "target_timezone": "Asia/Tokyo"}
        converted = json.loads(await use(server, "convert_time", time="12:00", **zones))
        assert "T21:00" in converted["target"]["datetime"]
        with pytest.raises(ToolCallError, match="Mars"):
            await use(server, "get_current_time", timezone="Mars/Olympus")
    finally:
        await server.aclose()

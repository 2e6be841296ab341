import asyncio
import threading

import httpx
import pytest
from support.kit import call, results_of, until

from perdure import (
    Agent,
    OutcomeUnknown,
    Principal,
    RetryPolicy,
    ToolCallError,
    ToolContext,
    ToolProgressEvent,
    ToolResultEvent,
    TurnBudget,
    current_tool_context,
    tool,
)
from perdure.testing import ScriptedModel


@pytest.fixture
def results(serve):
    """Run these steps of calls in one turn, and return all the results."""

    async def run(*steps, **settings):
        session = (await serve(Agent(model=ScriptedModel([*steps, "Done."]), **settings))).session("agent")
        assert (await session.run("Go.")).output == "Done."
        return results_of(await session.memory())

    return run


async def test_each_failure_becomes_a_result_of_its_kind_and_the_turn_goes_on(results):
    def number(n: int):
        return {1: object(), 2: "x" * (33 << 20)}.get(n, [n, None])

    def picky():
        raise ToolCallError("Ask for a city.")

    def broken():
        raise KeyError("secret")

    async def quits():
        raise SystemExit(1)

    calls = [call("number", n=n) for n in ("7", "seven", 1, 2)]
    found = await results(
        [*calls, *map(call, ("picky", "broken", "quits", "no such `tool`"))],
        tools=[number, picky, broken, quits],
    )
    assert [result.error_kind for result in found] == [
        *(
            None,
            "validation",
            "execution",
            "execution",
            "validation",
            "execution",
            "execution",
            "unknown_tool",
        ),
    ]
    wanted = [
        "[7, null]",
        "n: ",
        "not JSON",
        "32 MB",
        "Ask for a city.",
        "KeyError: 'secret'",
        "SystemExit",
        "number, picky",
    ]
    assert all(text in result.content for text, result in zip(wanted, found, strict=True))


async def test_output_is_cut_and_errors_are_redacted_as_the_agent_or_the_tool_says(results, caplog):
    def long():
        return "a" * 50 + "z" * 50

    def leak():
        raise ValueError("hunter2")

    tools = [
        long,
        tool(long, name="whole", max_output_chars=None),
        leak,
        tool(leak, name="frank", redact_errors=False),
    ]
    found = await results(
        [call(name) for name in ("long", "whole", "leak", "frank")],
        tools=tools,
        max_tool_output_chars=20,
        redact_errors=True,
    )
    assert [result.content for result in found] == [
        *(
            f"{'a' * 10}\n[... 80 characters cut ...]\n{'z' * 10}",
            long(),
            "ValueError",
            "ValueError: hunter2",
        ),
    ]
    assert "hunter2" in caplog.text


async def test_sync_calls_of_a_step_all_run_at_once_and_results_keep_call_order(results):
    everyone = threading.Barrier(45, timeout=60)

    def meet(n: int):
        everyone.wait()
        return n

    found = await results([call("meet", n=n) for n in range(45)], tools=[meet])
    assert [result.content for result in found] == [str(n) for n in range(45)]


async def test_a_batch_wider_than_one_plan_runs_whole(serve):
    async def echo(n: int):
        return n

    model = ScriptedModel([[call("echo", n=n) for n in range(230)], "Done."])
    session = (await serve(Agent(model=model, tools=[echo], budget=TurnBudget(max_tool_calls=None)))).session(
        "agent"
    )
    await session.run("Go.")
    assert [result.content for result in results_of(await session.memory())] == [str(n) for n in range(230)]


@pytest.mark.parametrize(("safe", "parallel"), [(False, True), (True, False)])
async def test_a_sequential_step_runs_in_order_and_each_call_sees_the_state_before_it(
    results, safe, parallel
):
    async def count(ctx: ToolContext):
        seen = ctx.state.get("count", 0)
        await asyncio.sleep(0.01)
        ctx.state["count"] = seen + 1
        return seen

    tools = [count, tool(count, name="other", parallel_safe=safe)]
    found = await results([call("count"), call("other"), call("count")], tools=tools, parallel_tools=parallel)
    assert [result.content for result in found] == ["0", "1", "2"]


async def test_state_changes_merge_in_call_order_and_only_from_successful_calls(results):
    second_done = asyncio.Event()

    async def put(ctx: ToolContext, key: str, value: str | None = None):
        if value == "first":
            await second_done.wait()
        second_done.set()
        ctx.state[key] = {"set": {1}}.get(value, value)
        if value is None:
            del ctx.state[key]
        if value == "fail":
            raise ValueError

    def get():
        return current_tool_context().state

    found = await results(
        [
            call("put", key="a", value="first"),
            call("put", key="a", value="second"),
            call("put", key="b", value="x"),
        ],
        [call("put", key="c", value="fail"), call("put", key="d", value="set"), call("put", key="b")],
        call("get"),
        tools=[put, get],
    )
    assert "ctx.state['d'] is not JSON" in found[4].content
    assert found[-1].content == '{"a": "second"}'


async def test_a_timeout_spares_the_other_calls_and_is_an_unknown_outcome_unless_idempotent(results):
    async def hang():
        await asyncio.Event().wait()

    tools = [hang, tool(hang, name="read", idempotent=True), tool(lambda: "ok", name="quick", timeout=None)]
    found = await results([call("hang"), call("read"), call("quick")], tools=tools, tool_timeout=0.1)
    assert [result.error_kind for result in found] == ["outcome_unknown", "timeout", None]


@pytest.mark.parametrize(
    "error",
    [
        OutcomeUnknown("no reply"),
        httpx.ReadTimeout("slow"),
        TimeoutError(),
        ExceptionGroup("tasks", [KeyError(), httpx.ReadTimeout("")]),
    ],
)
async def test_after_an_unknown_outcome_neither_retries_nor_the_model_repeat_the_call(serve, error):
    ran = []

    @tool(retry=RetryPolicy(base_delay=0))
    def refund(order: int):
        ran.append(order)
        if len(ran) == 1:
            raise error

    script = [
        call("refund", order=7),
        [call("refund", order="7"), call("refund", order=8)],
        "Sorry.",
        call("refund", order=7),
        "Done.",
    ]
    session = (await serve(Agent(model=ScriptedModel(script), tools=[refund]))).session("agent")
    await session.run("Refund.")
    assert ran == [7, 8]
    await session.run("I checked. Do it again.")
    assert [r.error_kind for r in results_of(await session.memory())] == [
        "outcome_unknown",
        "not_run",
        None,
        None,
    ]


async def test_a_tool_is_retried_by_its_own_policy_with_one_key_and_its_neighbour_is_not(results):
    seen = []

    def work(ctx: ToolContext, failures: int):
        seen.append((ctx.idempotency_key, ctx.attempt))
        if ctx.attempt <= failures:
            raise httpx.ConnectTimeout("not reached")

    tools = [work, tool(work, name="patient", retry=RetryPolicy(max_retries=2, base_delay=0.01))]
    found = await results(
        [call("patient", failures=2), call("patient", failures=3), call("work", failures=1)], tools=tools
    )
    assert [result.error_kind for result in found] == [None, "execution", "execution"]
    assert sorted([attempt for other, attempt in seen if other == key] for key in dict(seen)) == [
        [1],
        [1, 2, 3],
        [1, 2, 3],
    ]


async def test_a_tool_knows_its_principal_and_shows_progress_while_it_runs(serve):
    contexts, release = [], threading.Event()

    def work(ctx: ToolContext):
        contexts.append(ctx)
        ctx.progress("half", 0.5)
        release.wait(60)
        ctx.progress("all")

    client = await serve(Agent(model=ScriptedModel([call("work"), "Done."]), tools=[work]))
    session = client.session(
        "agent", "s", principal=Principal("acme", "u1", roles=["admin"], scopes=["read"])
    )
    seen = []
    async for event in session.stream("Go.", id="t"):
        if isinstance(event, ToolProgressEvent | ToolResultEvent):
            seen.append(getattr(event, "message", "result"))
            release.set()
    assert seen == ["half", "all", "result"]
    (ctx,) = await until(lambda: contexts)
    assert (ctx.tenant_id, ctx.user_id, ctx.roles, ctx.scopes) == ("acme", "u1", ("admin",), ("read",))
    assert (ctx.session_id, ctx.turn_id, ctx.agent_name) == ("s", "t", "agent")


async def test_a_5_mb_result_runs_once_is_kept_and_the_session_lives(serve):
    runs = []

    def dump():
        runs.append(1)
        return "é" * 2_500_000

    model = ScriptedModel([call("dump"), "Big.", "Alive."])
    session = (await serve(Agent(model=model, tools=[dump]))).session("agent")
    await session.run("Dump.")
    assert (await session.run("Still there?")).output == "Alive."
    assert (
        runs == [1]
        and results_of(await session.memory())[0].content
        == model.calls[2].messages[2].content
        == "é" * 2_500_000
    )

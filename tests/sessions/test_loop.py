import asyncio
import logging

import pytest
import structlog
from support.kit import activity_names, call, history_of, results_of, shown, stored, until

from perdure import (
    ActionStep,
    Agent,
    Attachment,
    BudgetExceededError,
    ChatMessage,
    Delta,
    FinalStep,
    ModelAuthError,
    ModelError,
    ModelOutputError,
    ModelOutputTruncatedError,
    ModelRateLimitError,
    ModelServerError,
    ModelTimeoutError,
    NothingToResumeError,
    PerdureError,
    RetryPolicy,
    StepReset,
    TaskStep,
    ToolCall,
    ToolCallDelta,
    TurnBudget,
    Usage,
)
from perdure.adapters import OpenAIChatModel
from perdure.testing import ScriptedModel

QUICK = RetryPolicy(max_retries=2, base_delay=0.01)


def add(a: int, b: int) -> int:
    return a + b


def fragment(arguments, finish=None):
    return Delta(tool_calls=[ToolCallDelta(0, "c", "add", arguments)], finish_reason=finish)


async def test_a_turn_calls_tools_and_answers_with_one_named_activity_for_each_call(serve, model_server):
    client = await serve(Agent(model=OpenAIChatModel("any", base_url=model_server), tools=[add]))
    session = client.session("agent")
    result = await session.run("rounds=2 calls=2 words=2")
    assert (result.output, result.status, result.agent_name) == ("w0 w1 ", "completed", "agent")
    assert result.usage == Usage(30, 15) == await session.usage()
    assert [m.content for m in result.messages if m.role == "tool"] == ["0", "1", "1", "2"]
    assert [type(step) for step in (await session.memory()).steps] == [
        TaskStep,
        ActionStep,
        ActionStep,
        FinalStep,
    ]
    history = await history_of(client.temporal, session.workflow_id)
    assert activity_names(history) == ["model", "tool:add", "tool:add"] * 2 + ["model"]
    summaries = [event.user_metadata.summary.data for event in history if event.user_metadata.summary.data]
    assert b'"agent, step 1"' in summaries and any(b'\\"a\\":1' in summary for summary in summaries)


async def test_events_come_in_order_and_a_later_turn_sees_the_earlier_one(serve):
    model = ScriptedModel([["Let me see.", call("add", a=1, b=2), call("add", a=3, b=4)], "Done.", "Again."])
    session = (await serve(Agent(model=model, instructions="Be brief.", tools=[add]))).session("agent")
    events = [event async for event in session.stream("Add.")]
    assert [event.type for event in events] == [
        *("turn_started", "text_delta", "tool_call", "tool_call", "tool_result", "tool_result", "step"),
        *("text_delta", "step", "final"),
    ]
    assert len({(event.turn_id, event.agent_name) for event in events}) == 1
    assert events[-1].usage is None
    second = await session.run("More.", dynamic_context="It is Monday.")
    assert [message.content for message in second.messages] == ["More.", "Again."]
    assert [m.content for m in model.calls[2].messages] == [
        *("Be brief.\n\nIt is Monday.", "Add.", "Let me see.", "3", "7", "Done.", "More."),
    ]


async def test_attachments_reach_the_model_from_users_and_from_tools(serve):
    image = Attachment(b"\x89PNG\xff\x00", "image/png")
    model = ScriptedModel([call("look"), "Seen."])

    def look():
        return ["A chart.", image]

    await (await serve(Agent(model=model, tools=[look]))).session("agent").run("", attachments=[image])
    assert [(m.content, m.attachments) for m in model.calls[1].messages] == [
        ("", [image]),
        ("", []),
        ("A chart.", [image]),
    ]


async def test_unreadable_calls_get_corrections_that_cost_no_step_and_are_not_kept(serve):
    model = ScriptedModel([["Hm", fragment("{a")], fragment("[1]"), fragment('{"a":1,"b":1}'), "Two."])
    session = (await serve(Agent(model=model, tools=[add], budget=TurnBudget(max_steps=2)))).session("agent")
    events = [event async for event in session.stream("Add.")]
    assert events[-1].status == "completed"
    assert "not a JSON object" in model.calls[2].messages[-1].content
    assert [message.role for message in model.calls[3].messages] == ["user", "assistant", "tool"]
    assert shown(events) == stored(await session.memory()) == ["Two."]


async def test_the_third_unreadable_call_in_a_row_fails_the_turn(serve):
    model = ScriptedModel(lambda _: fragment("[" * 500))
    with pytest.raises(ModelOutputError, match="3 unusable replies"):
        await (await serve(Agent(model=model, tools=[add]))).session("agent").run("Add.")
    assert len(model.calls) == 3


async def test_the_output_cap_fails_a_cut_call_but_not_a_whole_call_or_text(serve):
    script = [
        fragment('{"a":1,"b":1}', "length"),
        Delta("Tw", finish_reason="length"),
        fragment('{"a', "length"),
    ]
    session = (await serve(Agent(model=ScriptedModel(script), tools=[add]))).session("agent")
    result = await session.run("Add.")
    assert (result.output, result.finish_reason, result.messages[2].content) == ("Tw", "length", "2")
    with pytest.raises(ModelOutputTruncatedError):
        await session.run("Again.")


async def test_missing_repeated_and_unstorable_call_ids_are_replaced_and_repeats_are_warned_of(serve):
    batch = [ToolCall(call_id, "add", {"a": 1, "b": 1}) for call_id in ("same", "same", "", "a\0b")]
    session = (await serve(Agent(model=ScriptedModel([batch, batch, "Done."]), tools=[add]))).session("agent")
    await session.run("Add.")
    results = results_of(await session.memory())
    assert len({result.tool_call_id for result in results}) == 8 and results[0].tool_call_id == "same"
    assert ["same calls" in result.content for result in results] == [False] * 4 + [True] * 4


async def test_final_answer_ends_the_turn_without_tool_events_unless_its_arguments_are_bad(serve):
    model = ScriptedModel([call("final_answer", wrong=1), call("final_answer", answer="42")])
    session = (await serve(Agent(model=model, final_answer=True))).session("agent")
    events = [event async for event in session.stream("Answer.")]
    assert events[-1].answer == "42" and shown(events) == ["42"]
    assert not [event for event in events if event.type.startswith("tool")]
    assert model.calls[1].messages[-1].is_error


async def test_retryable_errors_are_retried_after_the_wait_that_the_provider_asks_for(serve, temporal):
    retries = []
    policy = RetryPolicy(base_delay=0.01, jitter=0, on_retry=lambda *args: retries.append(args))
    model = ScriptedModel([ModelServerError("a"), ModelRateLimitError("b", retry_after=0.25), "Fine."])
    session = (await serve(Agent(model=model, retry=policy))).session("agent")
    assert (await session.run("Hi.")).output == "Fine."
    assert [(str(error), number, wait) for error, number, wait in retries] == [("a", 1, 0.01), ("b", 2, 0.25)]
    assert activity_names(await history_of(temporal, session.workflow_id)) == ["model"]


@pytest.mark.parametrize(
    ("error", "retry", "attempts"),
    [
        (ModelRateLimitError("slow down", status=429, retry_after=0.01), QUICK, 3),
        (ModelServerError("down", status=503), None, 1),
        (ModelAuthError("bad key", status=401), QUICK, 1),
    ],
)
async def test_a_failed_turn_raises_the_workers_error_and_can_be_resumed(serve, error, retry, attempts):
    session = (await serve(Agent(model=ScriptedModel([error] * attempts + ["Fine."]), retry=retry))).session(
        "agent"
    )
    with pytest.raises(type(error)) as raised:
        await session.run("Hi.")
    assert (str(raised.value), raised.value.status, raised.value.retryable) == (
        str(error),
        error.status,
        error.retryable,
    )
    assert await session.status() == "failed"
    result = await (await session.resume()).result()
    assert [message.content for message in result.messages] == ["Hi.", "Fine."]
    with pytest.raises(NothingToResumeError):
        await session.resume()


async def test_a_reply_that_dies_halfway_is_withdrawn_so_shown_text_equals_stored_text(serve):
    model = ScriptedModel(
        [["The first ", "try", ModelServerError("cut")], ["Another ", "wording."]], delay=0.01
    )
    session = (await serve(Agent(model=model, retry=QUICK))).session("agent")
    events = [event async for event in session.stream("Hi.")]
    assert any(isinstance(event, StepReset) for event in events)
    assert shown(events) == stored(await session.memory()) == ["Another wording."]


async def test_a_silent_model_times_out_and_a_broken_one_is_a_model_error(serve):
    async def silent(messages):
        if messages[-1].content == "break":
            raise KeyError("oops")
        await asyncio.Event().wait()

    client = await serve(Agent(model=ScriptedModel(silent), model_timeout=0.2, retry=None))
    with pytest.raises(ModelTimeoutError):
        await client.session("agent").run("Hi.")
    with pytest.raises(ModelError, match="KeyError"):
        await client.session("agent").run("break")


async def test_a_missing_key_fails_the_turn_and_names_the_variable(serve, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(ModelAuthError, match="OPENAI_API_KEY"):
        await (await serve(Agent(model="openai:any"))).session("agent").run("Hi.")


async def test_at_max_steps_the_model_is_asked_once_more_without_tools(serve):
    model = ScriptedModel(lambda _, tools: ["Best guess." * (not tools), call("add", a=1, b=1)])
    session = (await serve(Agent(model=model, tools=[add]), budget=TurnBudget(max_steps=2))).session("agent")
    result = await session.run("Loop.")
    assert (result.status, result.output, len(model.calls)) == ("max_steps", "Best guess.", 3)
    with pytest.raises(BudgetExceededError, match="max_steps=1"):
        await session.run("Loop.", budget=TurnBudget(max_steps=1, on_max_steps="fail"))
    assert len(model.calls) == 4


async def test_the_batch_that_would_pass_max_tool_calls_does_not_run(serve):
    pair = [call("add", a=1, b=1), call("add", a=2, b=2)]
    agent = Agent(
        model=ScriptedModel([pair, pair[::-1], pair, "Done."]),
        tools=[add],
        budget=TurnBudget(max_tool_calls=3),
    )
    session = (await serve(agent)).session("agent")
    with pytest.raises(BudgetExceededError, match="max_tool_calls=3"):
        await session.run("Add.")
    assert [result.error_kind for result in results_of(await session.memory())] == [
        None,
        None,
        "not_run",
        "not_run",
    ]
    assert (await (await session.resume()).result()).output == "Done."


async def test_max_tokens_stops_a_turn_before_its_next_tools(serve):
    reply = ChatMessage("assistant", tool_calls=[call("add", a=1, b=1)], usage=Usage(10, 5, 4, 2))
    agent = Agent(model=ScriptedModel(lambda _: reply), tools=[add], budget=TurnBudget(max_tokens=20))
    session = (await serve(agent)).session("agent")
    with pytest.raises(BudgetExceededError, match="max_tokens=20"):
        await session.run("Add.")
    assert await session.usage() == (await session.memory()).usage == Usage(20, 10, 8, 4)


@pytest.mark.parametrize("slow", ["model", "tool"])
async def test_timeout_seconds_cuts_a_call_that_hangs(serve, slow):
    async def hang():
        await asyncio.Event().wait()

    model = ScriptedModel(lambda _: hang() if slow == "model" else call("hang"))
    session = (await serve(Agent(model=model, tools=[hang]))).session("agent")
    with pytest.raises(BudgetExceededError, match="timeout_seconds"):
        await session.run("Go.", budget=TurnBudget(timeout_seconds=0.3))


async def test_nul_is_kept_and_surrogates_from_models_and_tools_are_mended(serve):
    def odd():
        return {"text": "a\0b\ud800"}

    model = ScriptedModel([call("odd"), ["x\0\ud83d", "\ude00 \udc00", " \ud83d"]], delay=0.01)
    session = (await serve(Agent(model=model, tools=[odd]))).session("agent")
    events = [event async for event in session.stream("nul\0here", dynamic_context="\0")]
    memory = await session.memory()
    assert memory.steps[0].task == "nul\0here"
    assert results_of(memory)[0].content == '{"text": "a\\u0000b\ufffd"}'
    assert shown(events) == stored(memory) == ["x\0😀 \ufffd \ufffd"]


async def test_logs_carry_the_ids_and_go_where_the_host_sends_them(serve, caplog, capsys):
    model = ScriptedModel([ToolCall("c1", "add", {"a": 1, "b": 1}), "Done."])
    client = await serve(Agent(model=model, tools=[add]))
    with caplog.at_level(logging.DEBUG, "perdure"):
        await client.session("agent", "s1").run("Add.", id="t1")
    assert ("s1", "t1", "c1") in [
        (r.session_id, r.turn_id, r.call_id) for r in caplog.records if hasattr(r, "call_id")
    ]
    assert not structlog.is_configured() and not capsys.readouterr().out
    try:
        with structlog.testing.capture_logs() as entries:
            await client.session("agent", "s2").run("Add.")
            await until(lambda: any(entry.get("call_id") == "c1" for entry in entries))
    finally:
        structlog.reset_defaults()


@pytest.mark.parametrize("error", [ValueError, asyncio.CancelledError])
async def test_a_model_whose_own_tasks_fail_fails_the_turn_at_its_first_attempt(serve, error):
    async def fail():
        raise error

    async def reply():
        async with asyncio.TaskGroup() as group:
            task = group.create_task(fail())
        yield await task

    model = ScriptedModel(lambda messages: reply())
    with pytest.raises(PerdureError, match="ExceptionGroup" if error is ValueError else "CancelledError"):
        await (await serve(Agent(model=model))).session("agent").run("Talk.")
    assert len(model.calls) == 1

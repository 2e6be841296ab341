import asyncio

import pytest
from pydantic import BaseModel
from support.kit import call, results_of, shown, stored, until

from perdure import Agent, InvalidInputError, ModelBadRequestError, ModelOutputError, ToolContext
from perdure.testing import ScriptedModel


async def test_steering_joins_the_next_step_once_and_too_late_it_starts_a_turn(serve):
    in_tool, in_answer = asyncio.Barrier(2), asyncio.Barrier(2)

    async def work():
        await in_tool.wait()
        await in_tool.wait()

    async def answer():
        await in_answer.wait()
        await in_answer.wait()
        yield "First."

    model = ScriptedModel([call("work"), answer(), "Second.", "Third."])
    session = (await serve(Agent(model=model, tools=[work]))).session("agent")
    turn = await session.send("Go.")
    await in_tool.wait()
    early = [await session.steer("I meant 10.", id="fix") for _ in range(2)]
    await in_tool.wait()
    await in_answer.wait()
    late = await session.steer("And 11.")
    await in_answer.wait()
    assert await early[0].result() == await turn.result()
    assert [m.content for m in (await late.result()).messages] == ["And 11.", "Second."]
    assert [m.content for m in model.calls[1].messages if m.role == "user"] == ["Go.", "I meant 10."]
    assert [m.content for m in model.calls[2].messages if m.role == "user"] == [
        "Go.",
        "I meant 10.",
        "And 11.",
    ]
    assert (await (await session.steer("Idle now.")).result()).output == "Third."


class Triage(BaseModel):
    priority: int


async def test_typed_output_is_repaired_twice_and_otherwise_only_the_turn_fails(serve):
    model = ScriptedModel(
        ["high", '{"priority": "x"}', '```json\n{"priority": 2}\n```', *["no"] * 3, '{"priority": 3}']
    )
    session = (await serve(Agent(model=model, output_type=Triage))).session("agent")
    assert (await session.run("Triage.")).parse(Triage) == Triage(priority=2)
    assert (
        '"priority"' in model.calls[0].messages[0].content
        and "valid integer" in model.calls[2].messages[-1].content
    )
    with pytest.raises(ModelOutputError, match="does not fit the schema"):
        await session.run("Again.")
    assert (await session.run("Once more.")).parse(Triage).priority == 3
    assert shown([event async for event in session.events(follow=False)]) == stored(await session.memory())


async def test_typed_output_can_come_through_final_answer(serve):
    model = ScriptedModel(
        [call("final_answer", answer={"priority": "x"}), call("final_answer", answer={"priority": "4"})]
    )
    client = await serve(Agent(model=model, output_type=Triage, final_answer=True))
    assert (await client.session("agent").run("Triage.")).output == '{"priority":4}'


async def test_a_fork_runs_no_tool_again_and_outlives_its_source(serve):
    ran, release = [], asyncio.Event()

    async def count(ctx: ToolContext):
        ran.append(ctx.session_id)
        if len(ran) == 2:
            await release.wait()
        ctx.state["count"] = ctx.state.get("count", 0) + 1
        return ctx.state["count"]

    model = ScriptedModel(
        lambda messages: call("count") if messages[-1].role == "user" else messages[-1].content[:8]
    )
    session = (await serve(Agent(model=model, tools=[count]))).session("agent", "source")
    await session.run("Count.", id="first")
    cursor = (await session.memory()).cursor
    await session.send("Count.")
    await until(lambda: len(ran) == 2)
    earlier, midway = [await session.fork(at) for at in (3, "first", cursor)], await session.fork(id="midway")
    with pytest.raises(InvalidInputError, match="from 0 to 5"):
        await session.fork(at=9)
    release.set()
    await session.delete()
    assert [len((await fork.memory()).steps) for fork in earlier] == [3, 3, 3]
    assert (await earlier[0].run("Count.")).output.startswith("2")
    await (await midway.resume()).result()
    assert results_of(await midway.memory())[-1].error_kind == "outcome_unknown"
    assert ran == ["source", "source", earlier[0].id]


async def test_a_fork_cut_in_mid_turn_reports_that_turn_and_takes_its_id_again(serve):
    session = (await serve(Agent(model=ScriptedModel(lambda messages: messages[-1].content)))).session(
        "agent"
    )
    await session.run("First wording.", id="m")
    fork = await session.fork(at=1)
    assert (await fork.turn("m").result()).status == "interrupted"
    assert (await fork.run("Second wording.", id="m")).output == "Second wording."


async def test_a_batch_bounds_the_providers_load_reports_failures_and_repeats_nothing(serve):
    asked, load = [], {"now": 0, "peak": 0}
    pair = asyncio.Event()

    async def reply(messages):
        asked.append(text := messages[0].content)
        load["now"] += 1
        load["peak"] = max(load["peak"], load["now"])
        if load["now"] == 2:
            pair.set()
        await pair.wait()
        await asyncio.sleep(0.02)
        load["now"] -= 1
        return ModelBadRequestError("refused") if text == "bad" and asked.count("bad") == 1 else text.upper()

    client = await serve(Agent(model=ScriptedModel(reply)), max_model_calls=2)
    messages = [*"abcdefgha", "bad", ""]
    crashed = aiter(client.map("agent", messages, concurrency=4))
    await anext(crashed)
    await crashed.aclose()
    items = await client.map("agent", messages, concurrency=8)
    assert [item.output for item in items] == [*"ABCDEFGHA", None, None]
    assert [type(item.error) for item in items[-2:]] == [ModelBadRequestError, InvalidInputError]
    assert sorted(asked) == sorted(messages[:-1]) and load["peak"] == 2
    again = await client.map("agent", messages, retry_failed=True)
    assert again[-2].output == "BAD" and len(asked) == len(messages)

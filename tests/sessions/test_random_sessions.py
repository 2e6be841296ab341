"""Seeded walks through everything that can happen to a session, checking the promises after each."""

import asyncio
import itertools
import random
from collections import Counter
from contextlib import suppress

import pytest
from support.kit import assert_well_formed, call, results_of, shown, stored

from perdure import (
    Agent,
    AgentGroup,
    AlreadyDecidedError,
    Delta,
    ModelBadRequestError,
    ModelContextLengthError,
    ModelServerError,
    NothingToResumeError,
    RetryPolicy,
    TaskStep,
    ToolCallDelta,
    ToolContext,
    TurnBudget,
    tool,
)
from perdure.testing import ScriptedModel


class World:
    def __init__(self, seed):
        self.rng, self.ran, self.numbers = random.Random(seed), Counter(), itertools.count()
        self.model = ScriptedModel(self.reply, delay=0.002)
        tools = [
            tool(self.work),
            tool(self.work, name="alone", parallel_safe=False),
            tool(self.work, name="risky", needs_approval=True),
        ]
        common = {"model": self.model, "retry": RetryPolicy(max_retries=1, base_delay=0.01)}
        tools.append(Agent("helper", tools=tools, **common).as_tool())
        hook = self.compact if seed % 2 else None
        lead = Agent(
            tools=tools, compaction_hook=hook, step_callbacks=[self.audit] * (seed % 3 == 0), **common
        )
        self.group = AgentGroup(lead, [Agent("expert", tools=tools, **common)])

    async def work(self, ctx: ToolContext, n: int):
        self.ran[ctx.call_id] += 1
        await asyncio.sleep(self.rng.random() * 0.05)
        if n % 7 == 0:
            raise RuntimeError("bad luck")

    def audit(self, step):
        assert self.rng.random() > 0.1

    def compact(self, messages):
        return messages[self.rng.randrange(len(messages)) :] if len(messages) > 6 else None

    def reply(self, messages):
        rng = self.rng
        text = [f"w{next(self.numbers)} " for _ in range(rng.randrange(5))]
        calls = [
            *(call(name, n=next(self.numbers)) for name in ("work", "work", "alone", "risky", "missing")),
            call("helper", task="Help."),
            call("transfer_to_agent", target_agent="expert"),
        ]
        faults = [
            ModelServerError(),
            ModelBadRequestError(),
            ModelContextLengthError(),
            Delta(tool_calls=[ToolCallDelta(0, "", "work", "{")]),
        ]
        return (
            text
            + rng.choices([["end"], rng.sample(calls, rng.randint(1, 3)), [rng.choice(faults)]], [3, 5, 2])[0]
        )


@pytest.mark.parametrize("seed", range(4))
async def test_any_mix_keeps_requests_well_formed_and_runs_no_body_twice(serve, temporal, seed):
    world, rng = World(seed), random.Random(seed)
    session = (await serve(world.group, max_history_events=60 if seed > 1 else None)).session("agent")
    handle, turns, seen = temporal.get_workflow_handle(session.workflow_id), {}, []

    async def watch():
        async for event in session.events():
            seen.append(event)

    async def say(how):
        budget = rng.choice([None, None, TurnBudget(max_steps=2), TurnBudget(max_tool_calls=2)])
        text = f"message {len(turns)}"
        turns[text] = await how(text, budget=budget)

    async def decide():
        for request in await session.approvals():
            with suppress(AlreadyDecidedError):
                await rng.choice([session.approve, session.approve, session.deny])(request.call_id)

    async def resume():
        with suppress(NothingToResumeError):
            await session.resume()

    viewer = asyncio.create_task(watch())
    await say(session.send)
    moves = [
        lambda: say(session.send),
        lambda: say(session.steer),
        session.interrupt,
        resume,
        resume,
        decide,
        decide,
    ]
    moves += [lambda: handle.signal("interrupt"), lambda: handle.signal("resume")]
    for _ in range(60):
        await rng.choice(moves)()
        await asyncio.sleep(rng.random() * 0.12)
        assert_well_formed((await session.memory()).messages)

    await say(session.send)
    while await turns[f"message {len(turns) - 1}"].status() in ("queued", "running", "waiting_approval"):
        await decide()
        await asyncio.sleep(0.02)
    memory = await session.memory()
    viewer.cancel()
    seen += [event async for event in session.events(seen[-1].cursor, follow=False)]

    assert world.ran and set(world.ran.values()) == {1}
    for each in world.model.calls:
        assert_well_formed(each.messages)
    assert sorted(step.task for step in memory.steps if isinstance(step, TaskStep)) == sorted(turns)
    assert {await turn.status() for turn in turns.values()} <= {
        "completed",
        "interrupted",
        "max_steps",
        "failed",
    }
    assert shown(seen) == stored(memory)
    for result in results_of(memory):
        if result.name in ("work", "alone", "risky"):
            assert (result.tool_call_id in world.ran) == (result.error_kind in (None, "execution"))

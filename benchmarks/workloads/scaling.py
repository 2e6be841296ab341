"""Each feature at a usual size and at ten times that. Growth above 10 is faster than the job's own."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

from benchmarks.figures import Figure, growth
from benchmarks.script import Script, expect, new_id, past
from benchmarks.stack import Stack
from benchmarks.systems import AGENT
from benchmarks.workloads.interfaces import Interfaces
from benchmarks.workloads.timing import Action, elapsed_ms, median_ms
from perdure import Memory, Session

Actions = dict[str, Action]
"""The same job through each interface that offers it. Each checks its own result."""


@dataclass(frozen=True)
class Feature:
    """`variant` is what the worker serves, and `agent` one of the names in it."""

    title: str
    usual: int
    prepare: Callable[[Interfaces, int], Awaitable[Actions]]
    variant: str | None = None
    agent: str = AGENT

    async def measure(self, stack: Stack) -> list[Figure]:
        via, usual = Interfaces(stack), stack.size(self.usual, self.usual // 10)
        await asyncio.gather(stack.start_worker(self.variant, self.agent), via.serve())
        small, large = [await self._times(via, size) for size in (usual, usual * 10)]
        return [growth(f"{name}, {usual:,} -> {usual * 10:,}", small[name], large[name]) for name in small]

    async def _times(self, via: Interfaces, size: int) -> dict[str, float]:
        # A command is a new process each time, so nothing would warm it up.
        return {
            name: await (elapsed_ms(action) if name == "CLI" else median_ms(action, via.stack.size(3, 1)))
            for name, action in (await self.prepare(via, size)).items()
        }


def _turns(
    via: Interfaces, agent: str, scripts: Callable[[], Sequence[Script]], session_id: str | None = None
) -> Actions:
    async def turn(send: Callable[[str, str], Awaitable[str]]) -> None:
        made = scripts()
        via.stack.check(made, [await send(agent, "\n".join(script.prompt for script in made))])

    return {
        "SDK": partial(turn, partial(via.sdk_turn, session_id=session_id)),
        "HTTP": partial(turn, partial(via.http_turn, session_id=session_id)),
        **({} if session_id else {"CLI": partial(turn, via.cli_turn)}),
    }


def _counting(what: str, wanted: int, **counts: Callable[[], Awaitable[int]]) -> Actions:
    async def checked(count: Callable[[], Awaitable[int]]) -> None:
        expect(what, await count(), wanted)

    return {name.upper(): partial(checked, count) for name, count in counts.items()}


async def _imported(via: Interfaces, steps: int) -> Session:
    session = via.sdk.session(AGENT, memory=past(steps))
    await session.info()
    return session


async def tools(via: Interfaces, size: int) -> Actions:
    return _turns(via, f"tools-{size}", lambda: [Script(rounds=3)])


async def skills(via: Interfaces, size: int) -> Actions:
    return _turns(via, f"skills-{size}", lambda: [Script(rounds=3)])


async def wide_batch(via: Interfaces, size: int) -> Actions:
    return _turns(via, AGENT, lambda: [Script(rounds=1, calls=size)])


async def big_result(via: Interfaces, size: int) -> Actions:
    return _turns(via, AGENT, lambda: [Script(rounds=1, tool="sized", id=new_id(size))])


async def next_turn(via: Interfaces, size: int) -> Actions:
    return _turns(via, AGENT, lambda: [Script(rounds=3)], (await _imported(via, size)).id)


async def sub_agents(via: Interfaces, size: int) -> Actions:
    return _turns(via, "lead", lambda: [Script(rounds=1) for _ in range(size)])


async def export(via: Interfaces, size: int) -> Actions:
    session = await _imported(via, size)

    async def sdk() -> int:
        return (await session.memory()).dump_json().count('"turn_id"')

    async def http() -> int:
        return len((await via.http("GET", f"/sessions/{session.id}")).json()["steps"])

    async def cli() -> int:
        return len((await via.cli("sessions", "show", session.id, "--json"))[0]["memory"]["steps"])

    return _counting("steps", size, sdk=sdk, http=http, cli=cli)


async def import_(via: Interfaces, size: int) -> Actions:
    text = past(size).dump_json()

    async def sdk() -> None:
        info = await via.sdk.session(AGENT, memory=Memory.load_json(text)).info()
        expect("the session", (info.status, bool(info.title)), ("idle", True))

    return {"SDK": sdk}


async def fork(via: Interfaces, size: int) -> Actions:
    session = await _imported(via, size)
    expect("steps", len((await (await session.fork()).memory()).steps), size)
    return {"SDK": session.fork, "HTTP": partial(via.http, "POST", f"/sessions/{session.id}/fork", json={})}


async def replay(via: Interfaces, size: int) -> Actions:
    session = await _imported(via, size)

    async def sdk() -> int:
        return sum([event.type == "tool_result" async for event in session.events(follow=False)])

    async def http() -> int:
        response = await via.http("GET", f"/sessions/{session.id}/events?follow=false")
        return response.text.count('"type":"tool_result"')

    return _counting(
        "tool results", sum(step.type == "action" for step in past(size).steps), sdk=sdk, http=http
    )


async def approvals(via: Interfaces, size: int) -> Actions:
    async def sdk() -> int:
        return len(await via.sdk.approvals(limit=1000))

    async def http() -> int:
        return len((await via.http("GET", "/approvals?limit=1000")).json()["items"])

    async def cli() -> int:
        return len((await via.cli("approvals", "--json"))[0])

    for _ in range(size - await sdk()):
        await via.sdk.session(AGENT).send(Script(rounds=1).prompt)
    while await sdk() < size:
        await asyncio.sleep(0.1)
    return _counting("waiting calls", size, sdk=sdk, http=http, cli=cli)


async def map_(via: Interfaces, size: int) -> Actions:
    async def sdk(agent: str, prompts: Sequence[str]) -> list[str]:
        return [str(item.output) for item in await via.sdk.map(agent, prompts)]

    async def batch(send: Callable[[str, Sequence[str]], Awaitable[list[str]]]) -> None:
        scripts = [Script(rounds=1) for _ in range(size)]
        via.stack.check(scripts, await send(AGENT, [script.prompt for script in scripts]))

    return {"SDK": partial(batch, sdk), "CLI": partial(batch, via.cli_batch)}


FEATURES = {
    "tools": Feature("a turn of 3 calls, by the agent's tools", 20, tools, "with_tools", "tools-200"),
    "skills": Feature("a turn of 3 calls, by the agent's skills", 20, skills, "with_skills", "skills-200"),
    "wide-batch": Feature("a turn, by the calls in its one step", 20, wide_batch),
    "big-result": Feature("a turn, by the bytes of its result", 300_000, big_result, "with_big_results"),
    "next-turn": Feature("a turn of 3 calls, by the steps before it", 200, next_turn),
    "export": Feature("exporting a memory, by its steps", 200, export),
    "import": Feature("importing a memory, by its steps", 200, import_),
    "fork": Feature("a fork, by its steps", 200, fork),
    "replay": Feature("replaying a session's events, by its steps", 200, replay),
    "approvals": Feature(
        "listing the approvals inbox, by its waiting calls", 20, approvals, "with_approvals"
    ),
    "map": Feature("a batch of sessions, by its messages", 16, map_),
    "sub-agents": Feature(
        "a turn, by the sub-agents in its one step", 10, sub_agents, "with_sub_agents", "lead"
    ),
}

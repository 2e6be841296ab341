"""Agents for real worker processes. Their tools record side effects in a file, and wait at gates."""

import json
import os
import signal
import time
from pathlib import Path

from perdure import Agent, AgentGroup, RetryPolicy, ToolContext, TurnBudget, tool
from perdure.testing import ScriptedModel
from support.kit import Effects, assert_well_formed, call

# Read at import, as users' modules do. A workflow sandbox would refuse both.
VERSION = os.environ.get("VERSION", "1")
SOURCE = Path(__file__).read_text()


def script(*steps):
    """A message that tells the model what to do at each step: a text, or a list of [tool, arguments]."""
    return json.dumps(steps)


async def obey(messages):
    assert_well_formed(messages)
    start = max(index for index, message in enumerate(messages) if message.role == "user")
    steps = json.loads(messages[start].content)
    step = steps[sum(message.role == "assistant" for message in messages[start:])]
    if isinstance(step, str):
        return say(step.replace("$system", messages[0].content))
    return [call(name, **arguments) for name, arguments in step]


async def say(text):
    """`|gate|` in the text waits for that gate."""
    for index, piece in enumerate(text.split("|")):
        if index % 2:
            await Effects().wait_for(piece)
        else:
            yield piece


@tool
async def act(label: str, gate: str | None = None) -> str:
    effects = Effects()
    effects.record(label)
    if gate:
        await effects.wait_for(gate)
    return f"did {label}"


@tool(idempotent=True)
async def safe(ctx: ToolContext, gate: str) -> str:
    Effects().record(f"attempt {ctx.attempt} with key {ctx.idempotency_key}")
    await Effects().wait_for(gate)
    return "done"


@tool(retry=RetryPolicy(base_delay=0))
async def retried(label: str, gate: str) -> str:
    return await act(label, gate)


@tool
async def block(label: str, gate: str) -> str:
    """Holds up the whole event loop."""
    effects = Effects()
    effects.record(label)
    while not (effects.folder / gate).exists():
        time.sleep(0.02)
    return f"did {label}"


@tool(idempotent=True)
def crash() -> str:
    Effects().record("crash")
    os.kill(os.getpid(), signal.SIGKILL)


@tool
def remember(ctx: ToolContext, key: str, value: str) -> str:
    ctx.state[key] = value
    return "kept"


@tool
def recall(ctx: ToolContext) -> dict:
    return ctx.state


@tool(needs_approval=True)
async def refund(label: str) -> str:
    return await act(label)


@tool(needs_approval=True)
async def retired(label: str) -> str:
    return await act(label)


@tool
def extra() -> str:
    return "extra is here"


@tool
def skilled() -> str:
    return "skilled is here"


model = ScriptedModel(obey)
helper = Agent("helper", model=model, tools=[act, refund])
shop = Agent(
    "shop",
    model=model,
    instructions=f"version {VERSION}",
    tools=[
        act,
        safe,
        retried,
        block,
        crash,
        refund,
        helper.as_tool(),
        *([retired] if VERSION == "1" else []),
    ],
    retry=RetryPolicy(max_retries=int(VERSION)),
)
specialist = Agent(
    "specialist",
    model=model,
    instructions="You are the specialist.",
    tools=[act, remember, recall],
    optional_tools=[extra],
    skills=[Path(__file__).parent / "skill"],
)
desk = AgentGroup(Agent("desk", model=model, budget=TurnBudget(max_tool_calls=7)), [specialist])

"""The agent under test. A message is an order that spells out the calls to make, each with a label."""

import asyncio
import json
import random
import secrets
import time

from support.kit import assert_well_formed, call

from chaos.diary import note
from perdure import (
    Agent,
    ModelBadRequestError,
    ModelConnectionError,
    ModelRateLimitError,
    ModelServerError,
    RetryPolicy,
    ToolContext,
    tool,
)
from perdure.model import current_model_call
from perdure.testing import ScriptedModel

FATAL = ModelBadRequestError
PROVIDER_ERRORS = [ModelServerError, ModelConnectionError, ModelRateLimitError] * 2 + [FATAL]
PROVIDER_ERROR_RATE = 0.06
TOOL_WEIGHTS = {"charge": 8, "ship": 3, "reserve": 2, "look_up": 2, "refund": 1, "helper": 1}


def make_order(rng, label, tools=tuple(TOOL_WEIGHTS)):
    def make_call(label):
        (name,) = rng.choices(tools, [TOOL_WEIGHTS[name] for name in tools])
        if name == "helper":
            return name, {"task": make_order(rng, f"{label}/sub", tools[:-1])}
        # A few calls outlast a heartbeat and a lease.
        (seconds,) = rng.choices([0, 0.05, 0.4, 4], [40, 40, 19, 1])
        return name, {"label": label, "seconds": seconds}

    steps = [
        [make_call(f"{label}.{step}.{place}") for place in range(rng.choice([1, 1, 2, 3]))]
        for step in range(rng.choice([1, 1, 2]))
    ]
    return json.dumps({"label": label, "steps": steps, "seed": rng.random()})


async def fill_order(messages):
    start = max(index for index, message in enumerate(messages) if message.role == "user")
    order = json.loads(messages[start].content)
    try:
        assert_well_formed(messages)
    except AssertionError:
        note("malformed", order["label"])
    rng = random.Random(f"{order['seed']} {current_model_call.get().number}")
    # No two attempts say the same, so a viewer that keeps a dropped attempt's text is found out.
    pieces = [f"{order['label']}: ", *(f"{secrets.token_hex(2)} " for _ in range(rng.randint(2, 12)))]
    step = sum(bool(message.tool_calls) for message in messages[start:])
    if rng.random() < PROVIDER_ERROR_RATE:
        error = rng.choice(PROVIDER_ERRORS)
        note("provider_error", order["label"], error.__name__)
        return [*pieces[: rng.randrange(len(pieces))], error("The campaign made the provider fail.")]
    calls = order["steps"][step] if step < len(order["steps"]) else []
    return [*pieces, *(call(name, **arguments) for name, arguments in calls)]


def receipt_for(label):
    note("end", label, receipt := secrets.token_hex(4))
    return receipt


@tool
async def charge(label: str, seconds: float) -> str:
    note("begin", label)
    await asyncio.sleep(seconds)
    return receipt_for(label)


@tool
def ship(label: str, seconds: float) -> str:
    note("begin", label)
    time.sleep(seconds)
    return receipt_for(label)


@tool(retry=RetryPolicy(base_delay=0.05))
async def reserve(label: str, seconds: float, ctx: ToolContext) -> str:
    """Its first attempt raises before it has any effect, which is the only reason to run it again."""
    if ctx.attempt == 1:
        raise RuntimeError("Out of stock, for now.")
    return await charge(label, seconds)


@tool(needs_approval=True)
async def refund(label: str, seconds: float) -> str:
    return await charge(label, seconds)


@tool(idempotent=True)
async def look_up(label: str, seconds: float, ctx: ToolContext) -> str:
    note("key", label, ctx.idempotency_key)
    await asyncio.sleep(seconds)
    return receipt_for(label)


helper = Agent(
    "helper",
    model=ScriptedModel(fill_order, delay=0.01),
    tools=[charge, ship, reserve, look_up, refund],
    retry=RetryPolicy(max_retries=20, base_delay=0.05, max_delay=0.5),
)
shop = helper.replace(name="shop", tools=[*helper.tools, helper.as_tool()])

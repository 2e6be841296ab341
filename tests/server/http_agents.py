"""The agent that the server's tests talk to. The first word of a message says what it does."""

import asyncio
import json

from support.kit import Effects, call

from perdure import (
    Agent,
    Approval,
    Delta,
    ModelAuthError,
    ModelServerError,
    RetryPolicy,
    ToolContext,
    TurnBudget,
    Usage,
    tool,
)
from perdure.testing import ScriptedModel


@tool(needs_approval=True)
async def refund(order: int) -> str:
    """Refund an order."""
    Effects().record(f"refund {order}")
    return f"refunded {order}"


@tool(needs_approval=Approval(role="finance"))
async def wire(amount: int) -> str:
    """Wire money."""
    return f"wired {amount}"


@tool
async def whoami(ctx: ToolContext) -> str:
    """Say who is calling."""
    who = {"tenant": ctx.tenant_id, "user": ctx.user_id, "roles": ctx.roles, "scopes": ctx.scopes}
    return json.dumps({**who, "request": ctx.request.model_dump()})


async def reply(messages):
    task = next(message for message in reversed(messages) if message.role == "user")
    word, _, rest = task.content.partition(" ")
    if word == "loop":
        yield call("whoami")
    elif messages[-1].role == "tool":
        yield messages[-1].content
    elif word == "refund":
        yield "Checking."
        for order in rest.split():
            yield call("refund", order=int(order))
    elif word == "wire":
        yield call("wire", amount=5)
    elif word == "whoami":
        yield Delta(reasoning="Let me look.")
        yield call("whoami")
    elif word == "hold":
        yield "one "
        await Effects().wait_for(rest)
        yield "two"
    elif word == "flaky" and not Effects().lines():
        Effects().record("failed once")
        yield "wrong words"
        await Effects().wait_for(rest)
        raise ModelServerError("The provider fell over.")
    elif word == "fail":
        raise ModelAuthError("The provider refused the key.")
    elif word == "flood":
        for _ in range(int(rest)):
            yield "x" * 100_000
            await asyncio.sleep(0.002)
    elif word == "files":
        yield " ".join(f"{each.media_type}:{each.data.hex()}" for each in task.attachments)
    elif word == "system":
        yield messages[0].content
    elif word == "count":
        yield str(sum(message.role == "user" for message in messages))
    else:
        yield f"echo {task.content[:200]}"
        yield Delta(usage=Usage(3, 2))


shop = Agent(
    "shop",
    description="Helps with orders.",
    model=ScriptedModel(reply),
    tools=[refund, wire, whoami],
    budget=TurnBudget(max_tool_calls=3),
    retry=RetryPolicy(max_retries=2, base_delay=0.01),
)
other = shop.replace(name="other")

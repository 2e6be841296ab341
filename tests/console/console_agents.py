"""The agents that the console's tests talk to. The first word of a message says what they do."""

import asyncio

from support.kit import Effects, call

from perdure import (
    Agent,
    AgentGroup,
    Delta,
    ModelAuthError,
    ModelServerError,
    RetryPolicy,
    ToolContext,
    Usage,
    tool,
)
from perdure.testing import ScriptedModel

MARKUP = "<script>window.ran = true</script><img src=x onerror='window.ran = true'>"
DOCUMENT = """\
# Plan

Some **bold**, `a < b` &amp; a [link](https://example.com/a), and a [later one][end].

1. First

2. Second
   - nested

```python
one = 1

two = 2
```

| Item | Price |
|---|--:|
| Teapot | 40 |

> Quoted.

[end]: https://example.com/end
"""


@tool(needs_approval=True)
async def refund(order: int) -> str:
    """Refund an order."""
    Effects().record(f"refund {order}")
    return f"refunded {order}"


@tool
async def scan(ctx: ToolContext) -> str:
    """Search the shelves."""
    ctx.progress("Shelf 1 of 2", 0.5)
    await Effects().wait_for("scanned")
    return "on shelf 2"


@tool(max_output_chars=None)
async def repeat(text: str, times: int = 1) -> str:
    """Say it back."""
    return text * times


@tool
async def crash() -> str:
    """Raise."""
    raise RuntimeError("the till is jammed")


async def reply(messages):
    task = next(message for message in reversed(messages) if message.role == "user")
    word, _, rest = task.content.partition(" ")
    effects = Effects()
    if messages[-1].role == "tool":
        yield f"Result: {messages[-1].content[:200]}"
    elif word == "hold":
        for gate in rest.split():
            yield f"{gate} "
            await effects.wait_for(gate)
        yield "end"
    elif word == "document":
        yield Delta(reasoning="Let me think.")
        for start in range(0, len(DOCUMENT), 7):
            yield DOCUMENT[start : start + 7]
            await asyncio.sleep(0.02)
    elif word == "flaky" and not effects.lines():
        effects.record("failed once")
        yield "wrong words"
        await effects.wait_for("fail")
        raise ModelServerError("The provider fell over.")
    elif word == "flaky":
        yield "right words"
        await effects.wait_for("finish")
    elif word == "fail" and not effects.lines():
        effects.record("failed once")
        raise ModelAuthError("The provider refused the key.")
    elif word == "refund":
        for order in rest.split():
            yield call("refund", order=int(order))
    elif word == "repeat":
        yield call("repeat", text=rest)
    elif word == "flood":
        yield call("repeat", text="0123456789", times=500_000)
    elif word == "scan":
        yield call("scan")
    elif word == "delegate":
        yield call("finder", task="scan")
        yield call("crash")
    elif word == "transfer":
        yield call("transfer_to_agent", target_agent="billing", reason="It is about money.")
    else:
        yield rest if word == "say" else f"echo {task.content}"
    yield Delta(usage=Usage(30, 12))


model = ScriptedModel(reply)
shop = Agent(
    "shop",
    description="Helps with orders.",
    model=model,
    tools=[refund, scan, repeat, crash, Agent("finder", model=model, tools=[scan]).as_tool()],
    retry=RetryPolicy(max_retries=2, base_delay=0.01),
)
desk = AgentGroup(Agent("desk", model=model), [Agent("billing", description="Money.", model=model)])

"""The agent and the sessions that recordings are made from. Later releases carry on with the same agent."""

import asyncio
from pathlib import Path

from support.kit import assert_well_formed, call, next_event, until

from perdure import Agent, Delta, ModelServerError, RetryPolicy, TextDelta, ToolContext, Usage, tool
from perdure.model import current_model_call
from perdure.testing import ScriptedModel

RECORDINGS = Path(__file__).with_name("recordings")
ran = []


@tool(retry=RetryPolicy(base_delay=0))
def note(ctx: ToolContext, text: str) -> str:
    if text == "flaky" and ctx.attempt == 1:
        raise ConnectionError("Try again.")
    ran.append(text)
    ctx.state["noted"] = text
    return f"noted {text}"


@tool
def recall(ctx: ToolContext) -> str:
    return ctx.state["noted"]


@tool(needs_approval=True)
def pay(amount: int) -> str:
    ran.append(amount)
    return f"paid {amount}"


async def reply(messages):
    assert_well_formed(messages)
    last, first_call = messages[-1], current_model_call.get().number == 0
    if last.role == "tool":
        yield Delta(f"Done: {last.content}", usage=Usage(7, 3))
        return
    match last.content.split():
        case ["note", *texts]:
            if first_call and "flaky" in texts:
                raise ModelServerError("Overloaded.")
            for text in texts:
                yield call("note", text=text)
        case ["recall"]:
            yield call("recall")
        case ["pay"]:
            yield call("pay", amount=5)
        case ["delegate", *task]:
            yield call("helper", task=" ".join(task))
        case ["stall"] if first_call:
            yield "Half"
            await asyncio.Event().wait()
        case _:
            yield f"Heard: {last.content}"


def compact(messages):
    return "They talked." if messages[-1].content == "Done: noted long" else None


model, at_once = ScriptedModel(reply), RetryPolicy(base_delay=0)
helper = Agent("helper", model=model, tools=[note, pay])
clerk = Agent("clerk", model=model, tools=[note, recall, pay, helper.as_tool()], retry=at_once)
compacting = clerk.replace(name="compacting", compaction_hook=compact, step_callbacks=[lambda step: None])


async def interrupt(session):
    turn = await session.send("stall")
    await next_event(turn.events(), TextDelta)
    await session.interrupt()
    await turn.result()


async def interrupt_and_resume(session):
    await interrupt(session)
    await (await session.resume()).result()


async def await_approval(session, message="pay"):
    turn = await session.send(message)
    (request,) = await until(session.approvals)
    return turn, request


async def approve(session, message="pay"):
    turn, request = await await_approval(session, message)
    await session.approve(request.call_id)
    await turn.result()


async def reading(session):
    """All that a client can read of a session, in a form that no release need change."""
    memory = await session.memory()
    return {
        "status": await session.status(),
        "messages": said(memory),
        "events": [[event.cursor, event.type] async for event in session.events(follow=False)],
    }


def said(memory):
    return [
        [message.role, message.content, [[each.name, each.arguments] for each in message.tool_calls]]
        for message in memory.messages
    ]

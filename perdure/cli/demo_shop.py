"""The demo's agent, and its worker process. Only the model is scripted."""

import asyncio
import itertools
import logging
import os
import re
import sys
from collections.abc import AsyncIterator

from temporalio.client import Client as TemporalClient

from perdure.agent import Agent
from perdure.cli.demo import LAST_WORDS, Effect, Ledger
from perdure.context import ToolContext
from perdure.messages import ChatMessage, ToolCall
from perdure.model import new_call_id
from perdure.testing import ScriptedModel
from perdure.worker import Worker

ledger = Ledger(".")
tellings = itertools.count()


def _record(tool: str, ctx: ToolContext) -> None:
    ledger.append(Effect(call_id=ctx.call_id, tool=tool, pid=os.getpid()))


async def find_order(order: int, ctx: ToolContext) -> str:
    """Look an order up."""
    _record("find_order", ctx)
    return f"Order {order}: one teapot, $40"


async def refund(order: int, ctx: ToolContext) -> str:
    """Pay an order back."""
    _record("refund", ctx)
    await asyncio.sleep(3600)  # The money has moved, and the bank is slow to say so.
    return f"Order {order} is refunded"


async def list_payments(order: int, ctx: ToolContext) -> str:
    """Ask the bank what it has paid."""
    _record("list_payments", ctx)
    return f"Refunds paid for order {order}: {sum(effect.tool == 'refund' for effect in ledger.read())}"


async def ship(item: str, ctx: ToolContext) -> str:
    """Send a parcel."""
    _record("ship", ctx)
    return f"One {item} is on its way"


def _next_move(last: ChatMessage) -> tuple[str, ToolCall | None]:
    def call(tool: str, **arguments: object) -> ToolCall:
        return ToolCall(new_call_id(), tool, arguments)

    match last.name:
        case "find_order":
            return "Found it. Refunding you now.", call("refund", order=7)
        case "refund":
            return "I never heard back about that refund. I'll ask the bank.", call("list_payments", order=7)
        case "list_payments":
            return f"All is well. {last.content}.", None
        case "ship":
            return f"It has shipped. To keep it whole, {LAST_WORDS} then fill it slowly.", None
    if "refund" in last.content:
        return "Sorry to hear that. Let me look.", call("find_order", order=7)
    return "Of course.", call("ship", item="teapot")


async def _reply(messages: list[ChatMessage]) -> AsyncIterator[str | ToolCall]:
    text, call = _next_move(messages[-1])
    # The first telling stalls halfway, so that the interrupt finds it unfinished on any machine.
    head, words, _ = text.partition(LAST_WORDS)
    stalls = bool(words) and next(tellings) == 0
    for word in re.findall(r"\s*\S+", head + words if stalls else text):
        yield word
    if stalls:
        await asyncio.Event().wait()
    if call:
        yield call


agent = Agent(
    "shop", model=ScriptedModel(_reply, delay=0.04), tools=[find_order, refund, list_payments, ship]
)


async def _serve(address: str, store: str) -> None:
    async with Worker(agent, temporal=await TemporalClient.connect(address), store=store):
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.read)
        os._exit(0)  # The pipe has closed, so the demo is gone.


if __name__ == "__main__":
    logging.basicConfig(level=logging.ERROR)  # The demo tells the story itself.
    asyncio.run(_serve(*sys.argv[1:]))

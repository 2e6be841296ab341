"""A backend that returns only whole replies becomes a model through `deltas_of`."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence

from perdure import Agent, ChatMessage, Delta, ToolCall, ToolDefinition, deltas_of, print_events
from perdure.adapters import from_name
from perdure.model import Reply
from perdure.testing import ScriptedModel


class WholeReplyModel:
    async def stream(
        self, messages: Sequence[ChatMessage], tools: Sequence[ToolDefinition] = ()
    ) -> AsyncIterator[Delta]:
        for delta in deltas_of(await complete(messages, tools)):
            yield delta


async def complete(messages: Sequence[ChatMessage], tools: Sequence[ToolDefinition]) -> ChatMessage:
    """Put your backend's call here. This one holds another model's reply back until it is whole."""
    reply = Reply()
    async for delta in backend.stream(messages, tools):
        reply.add(delta)
    return reply.message()


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


name = os.environ.get("PERDURE_MODEL")
script = [ToolCall("c1", "add", {"a": 19, "b": 23}), ["It ", "is ", "42."]]
backend = from_name(name) if name else ScriptedModel(script)

# The timeout is for each chunk, and here the first chunk takes as long as the whole reply.
agent = Agent("sums", model=WholeReplyModel(), tools=[add], model_timeout=600)

if __name__ == "__main__":
    asyncio.run(print_events(agent.run("What is 19 + 23?", stream=True)))

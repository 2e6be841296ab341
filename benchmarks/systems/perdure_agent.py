"""Perdure. Its worker is `perdure worker` on the agent here."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from benchmarks.systems import AGENT, shared
from perdure import Agent, Client, TextDelta, TurnBudget
from perdure.adapters import OpenAIChatModel

agent = Agent(
    AGENT,
    model=OpenAIChatModel(shared.MODEL, base_url=shared.MODEL_URL, api_key=shared.API_KEY),
    instructions=shared.INSTRUCTIONS,
    tools=[shared.echo, shared.page, shared.slow],
    budget=TurnBudget(max_steps=1000, max_tool_calls=1000),
)


class SessionClient:
    def __init__(self, client: Client) -> None:
        self.client = client

    async def turn(self, id: str, prompt: str) -> str:
        return (await self.client.session(AGENT, id).run(prompt)).output

    async def stream(self, id: str, prompt: str) -> AsyncIterator[str]:
        async for event in self.client.session(AGENT, id).stream(prompt):
            if isinstance(event, TextDelta):
                yield event.text


@asynccontextmanager
async def connect() -> AsyncIterator[SessionClient]:
    async with await Client.connect() as client:
        yield SessionClient(client)

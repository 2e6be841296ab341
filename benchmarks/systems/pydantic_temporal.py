"""Pydantic AI on Temporal. It streams through a Workflow Stream, at its default intervals."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pydantic_ai import Agent, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta, Tool
from pydantic_ai.durable_exec.temporal import AgentEventStream, PydanticAIPlugin, TemporalDurability
from temporalio import workflow

from benchmarks.systems import AGENT, shared
from benchmarks.systems.pydantic_model import LIMITS, model
from benchmarks.systems.temporal import HEARTBEAT_TIMEOUT, WorkflowClient, run_worker, temporal_client

agent = Agent(
    model,
    name=AGENT,
    instructions=shared.INSTRUCTIONS,
    tools=[
        shared.echo,
        shared.page,
        Tool(shared.slow, metadata={"temporal": {"heartbeat_timeout": HEARTBEAT_TIMEOUT}}),
    ],
    capabilities=[TemporalDurability()],
)
# A second agent, so that turns which nobody watches do not pay for publishing.
streaming_agent = Agent(
    model,
    name="streaming",
    instructions=shared.INSTRUCTIONS,
    capabilities=[TemporalDurability(event_stream_topic="events")],
)


@workflow.defn
class Turn:
    __pydantic_ai_agents__ = (agent,)

    @workflow.run
    async def run(self, prompt: str) -> str:
        return (await agent.run(prompt, usage_limits=LIMITS)).output


@workflow.defn
class StreamedTurn:
    __pydantic_ai_agents__ = (streaming_agent,)

    @workflow.init
    def __init__(self, prompt: str) -> None:
        self.events = AgentEventStream()

    @workflow.run
    async def run(self, prompt: str) -> str:
        async with self.events:
            return (await streaming_agent.run(prompt)).output


class StreamingClient(WorkflowClient):
    async def stream(self, id: str, prompt: str) -> AsyncIterator[str]:
        handle = await self.client.start_workflow(StreamedTurn.run, prompt, id=id, task_queue=AGENT)
        async for event in TemporalDurability.from_agent(streaming_agent).stream_agent_events(
            self.client, handle
        ):
            match event:
                case PartStartEvent(part=TextPart(content=text)):
                    yield text
                case PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
                    yield text
        await handle.result()


async def work() -> None:
    await run_worker(await temporal_client([PydanticAIPlugin()]), workflows=[Turn, StreamedTurn])


@asynccontextmanager
async def connect() -> AsyncIterator[StreamingClient]:
    yield StreamingClient(await temporal_client([PydanticAIPlugin()]))

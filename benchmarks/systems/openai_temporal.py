"""The OpenAI Agents SDK on Temporal, over chat completions, with its tools as activities."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import wraps

from agents import Agent, OpenAIProvider, RunConfig, Runner
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.openai_agents import ModelActivityParameters, OpenAIAgentsPlugin
from temporalio.openai_agents.workflow import activity_as_tool

from benchmarks.systems import AGENT, shared
from benchmarks.systems.temporal import (
    HEARTBEAT_TIMEOUT,
    TIMEOUT,
    WorkflowClient,
    run_worker,
    temporal_client,
)

echo, page = activity.defn(shared.echo), activity.defn(shared.page)


@activity.defn
@wraps(shared.slow)
async def slow(text: str) -> str:
    body = asyncio.create_task(shared.slow(text))
    while not body.done():
        activity.heartbeat()
        await asyncio.wait([body], timeout=1)
    return body.result()


agent = Agent(
    name=AGENT,
    model=shared.MODEL,
    instructions=shared.INSTRUCTIONS,
    tools=[
        activity_as_tool(echo, start_to_close_timeout=TIMEOUT),
        activity_as_tool(page, start_to_close_timeout=TIMEOUT),
        activity_as_tool(slow, start_to_close_timeout=TIMEOUT, heartbeat_timeout=HEARTBEAT_TIMEOUT),
    ],
)


@workflow.defn
class Turn:
    @workflow.run
    async def run(self, prompt: str) -> str:
        result = await Runner.run(agent, prompt, max_turns=1000, run_config=RunConfig(tracing_disabled=True))
        return str(result.final_output)


async def _client() -> Client:
    provider = OpenAIProvider(base_url=shared.MODEL_URL, api_key=shared.API_KEY, use_responses=False)
    parameters = ModelActivityParameters(start_to_close_timeout=TIMEOUT)
    return await temporal_client([OpenAIAgentsPlugin(parameters, provider, add_temporal_spans=False)])


async def work() -> None:
    await run_worker(await _client(), workflows=[Turn], activities=[echo, page, slow])


@asynccontextmanager
async def connect() -> AsyncIterator[WorkflowClient]:
    yield WorkflowClient(await _client())

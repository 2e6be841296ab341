"""DBOS on SQLite, under Pydantic AI's agent loop, with each tool as a step. It is one process."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from dbos import DBOS, SetWorkflowID
from pydantic_ai import Agent
from pydantic_ai.durable_exec.dbos import DBOSDurability

from benchmarks.systems import AGENT, shared
from benchmarks.systems.pydantic_model import LIMITS, model

DBOS(
    config={"name": AGENT, "system_database_url": f"sqlite:///{shared.FOLDER}/dbos.db", "enable_otlp": False}
)

agent = Agent(
    model,
    name=AGENT,
    instructions=shared.INSTRUCTIONS,
    tools=[DBOS.step()(body) for body in (shared.echo, shared.page, shared.slow)],
    capabilities=[DBOSDurability()],
)


@DBOS.workflow()
async def run_turn(prompt: str) -> str:
    return (await agent.run(prompt, usage_limits=LIMITS)).output


class DBOSClient:
    async def turn(self, id: str, prompt: str) -> str:
        with SetWorkflowID(id):
            return await run_turn(prompt)

    async def resume(self, id: str) -> str:
        """The launch has begun to recover it."""
        return str(await (await DBOS.retrieve_workflow_async(id)).get_result(polling_interval_sec=0.05))


@asynccontextmanager
async def connect() -> AsyncIterator[DBOSClient]:
    DBOS.launch()
    yield DBOSClient()

"""LangGraph's standard agent, with SQLite checkpoints at the default durability. It is one process."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from benchmarks.systems import shared


class GraphClient:
    def __init__(self, checkpointer: AsyncSqliteSaver) -> None:
        self.graph = create_agent(
            ChatOpenAI(model=shared.MODEL, base_url=shared.MODEL_URL, api_key=shared.API_KEY),
            [shared.echo, shared.page, shared.slow],
            system_prompt=shared.INSTRUCTIONS,
            checkpointer=checkpointer,
        )

    async def turn(self, id: str, prompt: str) -> str:
        return await self._invoke(id, {"messages": [("user", prompt)]})

    async def resume(self, id: str) -> str:
        return await self._invoke(id, None)

    async def _invoke(self, id: str, given: dict[str, Any] | None) -> str:
        state = await self.graph.ainvoke(given, {"configurable": {"thread_id": id}, "recursion_limit": 2000})
        return str(state["messages"][-1].content)


@asynccontextmanager
async def connect() -> AsyncIterator[GraphClient]:
    async with AsyncSqliteSaver.from_conn_string(str(shared.FOLDER / "checkpoints.db")) as checkpointer:
        await checkpointer.setup()
        yield GraphClient(checkpointer)

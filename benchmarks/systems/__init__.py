"""The systems under test. Their modules run in their own environments, and import none of the harness."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class System:
    name: str
    title: str
    module: str
    kind: Literal["ours", "temporal", "one process", "floor"]

    @property
    def on_temporal(self) -> bool:
        return self.kind != "one process"


PERDURE = System("perdure", "Perdure", "perdure_agent", "ours")
SYSTEMS = {
    system.name: system
    for system in (
        PERDURE,
        System("pydantic-ai", "Pydantic AI", "pydantic_temporal", "temporal"),
        System("openai-agents", "OpenAI Agents", "openai_temporal", "temporal"),
        System("langgraph", "LangGraph", "langgraph_sqlite", "one process"),
        System("dbos", "DBOS", "pydantic_dbos", "one process"),
        System("floor", "Bare Temporal", "floor", "floor"),
    )
}

AGENT = "bench"
"""The name of each system's agent, and of each peer's task queue."""

"""More agents, for the workloads that only Perdure runs. They are apart, so that its start is not slowed."""

from collections.abc import Sequence

from benchmarks.systems import shared
from benchmarks.systems.perdure_agent import agent
from perdure import ChatMessage, Skill, ToolCall, Worker, tool
from perdure.testing import ScriptedModel

COUNTS = (2, 20, 200)


async def sized(text: str) -> str:
    """Return as many bytes as the number before the first dot."""
    return (await shared.echo(text)).ljust(int(text.partition(".")[0]), ".")


def summarise(messages: list[ChatMessage]) -> str | None:
    """Only as a turn begins, since the scripted model counts a turn's steps in its prompt."""
    return "Tools were called." if len(messages) > 1 and messages[-1].role == "user" else None


def delegate(messages: Sequence[ChatMessage]) -> list[ToolCall] | str:
    """Each line of the message is a sub-agent's task. The answer is theirs, where they agree."""
    if messages[-1].role == "user":
        tasks = messages[-1].content.splitlines()
        return [ToolCall(f"call_{i}", agent.name, {"task": task}) for i, task in enumerate(tasks)]
    return "".join({message.content for message in messages if message.role == "tool"})


def _skill(number: int) -> Skill:
    return Skill(f"skill-{number}", f"How to handle a request of kind {number}.", "Take care. " * 200)


few_slots = Worker(agent, max_activities=2)
compacting = agent.replace(compaction_hook=summarise)
with_big_results = agent.replace(tools=[sized])
with_approvals = agent.replace(tools=[tool(shared.echo, needs_approval=True)])
with_sub_agents = agent.replace(name="lead", model=ScriptedModel(delegate), tools=[agent.as_tool()])
with_tools = [
    agent.replace(
        name=f"tools-{count}",
        tools=[shared.echo, *(tool(shared.page, name=f"page_{i}") for i in range(count - 1))],
    )
    for count in COUNTS
]
with_skills = [agent.replace(name=f"skills-{n}", skills=[_skill(i) for i in range(n)]) for n in COUNTS]

"""One turn with every type of event, from a handoff, a dropped connection and an approved call."""

import asyncio
import os

import perdure
from perdure import Agent, AgentGroup, Delta, ModelConnectionError, ToolCall, ToolContext, tool
from perdure.testing import ScriptedModel


@tool(needs_approval=True)
def restart(service: str, ctx: ToolContext) -> str:
    """Restart a service."""
    ctx.progress(f"Stopping {service}", 0.5)
    return f"{service} is up."


script = [
    ToolCall("c1", "transfer_to_agent", {"target_agent": "operator", "reason": "It needs a restart."}),
    ["I will rest", ModelConnectionError("The connection dropped.")],
    [Delta(reasoning="A restart is safe."), "Restarting.", ToolCall("c2", "restart", {"service": "search"})],
    "Search is back.",
]
model = os.environ.get("PERDURE_MODEL") or ScriptedModel(script)
operator = Agent("operator", model=model, description="Restarts services.", tools=[restart])
agent = AgentGroup(Agent("desk", model=model), [operator])


def describe(event: perdure.Event) -> str:
    match event:
        case perdure.TurnStarted():
            return event.message
        case perdure.TextDelta() | perdure.ReasoningDelta():
            return repr(event.text)
        case perdure.StepReset():
            return "drop this step's text"
        case perdure.ToolCallEvent():
            return f"{event.tool_call.name} {event.tool_call.arguments}"
        case perdure.ApprovalEvent():
            return event.request.status
        case perdure.ToolProgressEvent():
            return event.message
        case perdure.ToolResultEvent():
            return event.result.content
        case perdure.TransferEvent():
            return f"to {event.target_agent}"
        case perdure.StepEvent():
            return event.step.type
        case perdure.FinalEvent():
            return f"{event.status}: {event.error.message if event.error else event.answer}"


async def main() -> None:
    async for event in agent.run("Restart the search service.", stream=True, approve=lambda request: True):
        print(f"{event.type:<16}{event.agent_name:<10}{describe(event)}")


if __name__ == "__main__":
    asyncio.run(main())

"""One session gains a tool and loses it again. The agent, and its other sessions, stay as they are."""

import asyncio
import os
from tempfile import TemporaryDirectory

import perdure
from perdure import Agent, ChatMessage, ToolCall, ToolDefinition, print_events, tool
from perdure.testing import ScriptedModel


@tool
def balance() -> str:
    """The balance of the signed-in customer's account."""
    return "$120"


def reply(messages: list[ChatMessage], tools: list[ToolDefinition]) -> str | ToolCall:
    if messages[-1].role == "tool":
        return f"You have {messages[-1].content}."
    return ToolCall("c1", "balance") if tools else "Please sign in first."


agent = Agent(
    "bank",
    model=os.environ.get("PERDURE_MODEL") or ScriptedModel(reply),
    instructions="Look the balance up each time. If you have no tool for it, ask the customer to sign in.",
    optional_tools=[balance],
)


async def main(folder: str) -> None:
    async with perdure.local(agent, path=folder) as client:
        session = client.session(agent)
        await print_events(session.stream("What is my balance?"))

        print("[signed in]")
        await session.add_tools("balance")
        await print_events(session.stream("What is my balance?"))

        print("[signed out]")
        await session.remove_tools("balance")
        await print_events(session.stream("And now?"))


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        asyncio.run(main(folder))

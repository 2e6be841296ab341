"""A timeout that spares the other calls, a redacted error, a cut result, and calls that run in order."""

import asyncio
import logging
import os

from perdure import Agent, ToolCall, ToolContext, print_events, tool
from perdure.testing import ScriptedModel


# Only an idempotent call plainly times out. For any other, the outcome would be unknown.
@tool(timeout=0.5, idempotent=True)
async def ping() -> str:
    """Ask the old server whether it is up."""
    await asyncio.sleep(3600)
    return "up"


@tool
def count_users() -> int:
    """Count the users in the database."""
    raise ConnectionError("Login failed with the password swordfish.")


@tool(max_output_chars=40)
def read_log() -> str:
    """Read the server's log."""
    return " ".join(f"line-{number}" for number in range(1, 1001))


@tool(parallel_safe=False)
def migrate(version: int, ctx: ToolContext) -> list[int]:
    """Apply one migration, and list all that are applied."""
    ctx.state["applied"] = [*ctx.state.get("applied", []), version]
    return ctx.state["applied"]


script = [
    [ToolCall("c1", "ping"), ToolCall("c2", "count_users"), ToolCall("c3", "read_log")],
    [ToolCall(f"m{version}", "migrate", {"version": version}) for version in (1, 2, 3)],
    "Two checks failed. The migrations are applied.",
]
agent = Agent(
    "upkeep",
    model=os.environ.get("PERDURE_MODEL") or ScriptedModel(script),
    tools=[ping, count_users, read_log, migrate],
    redact_errors=True,
)

if __name__ == "__main__":
    logging.basicConfig(format="[the worker's log, which the model never sees] %(message)s")
    task = "Ping the server, count the users and read the log. Whatever you find, apply migrations 1 to 3."
    asyncio.run(print_events(agent.run(task, stream=True)))

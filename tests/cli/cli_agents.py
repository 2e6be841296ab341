"""An agent that does what the first word of a message says."""

from support.kit import Effects, call

from perdure import Agent, Approval, ModelAuthError, tool
from perdure.testing import ScriptedModel


@tool(needs_approval=True)
async def pay(amount: int) -> str:
    """Pay."""
    Effects().record(f"paid {amount}")
    return f"paid {amount}"


@tool(needs_approval=Approval(role="manager"))
async def wire(amount: int) -> str:
    """Pay, if a manager agrees."""
    return await pay(amount)


async def work() -> str:
    """Work until the gate opens."""
    Effects().record("working")
    await Effects().wait_for("work")
    return "worked"


async def reply(messages):
    effects, last = Effects(), messages[-1]
    if last.role == "tool":
        yield f"The tool said: {last.content}"
        return
    effects.record(f"asked {last.content!a}")
    match last.content.split():
        case ["pay" | "wire" as name, amount]:
            yield call(name, amount=int(amount))
        case ["work"]:
            yield call("work")
        case ["slow"]:
            yield "First half. "
            await effects.wait_for("slow")
            yield "Second half."
        case ["fail"] if not (effects.folder / "mended").exists():
            raise ModelAuthError("The key was refused.")
        case _:
            yield f"echo: {last.content}"


desk = Agent("desk", model=ScriptedModel(reply), tools=[pay, wire, work])

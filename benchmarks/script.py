"""What a turn asks of the scripted model, and so what must come of it."""

import itertools
from dataclasses import dataclass, field

from perdure import ActionStep, ChatMessage, FinalStep, Memory, TaskStep, ToolCall, ToolResult

ANSWER = "w0 w1 w2 w3 w4"
_numbers = itertools.count()


class Failed(Exception):
    """A system did not do the work that it was given."""


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise Failed(f"{what}: expected {wanted!r:.100}, found {found!r:.100}")


def new_id(prefix: object = "turn") -> str:
    return f"{prefix}.{next(_numbers)}"


@dataclass(frozen=True)
class Script:
    """`rounds` replies of `calls` tool calls each, then the answer. `extra` ends the message."""

    rounds: int = 0
    calls: int = 1
    tool: str = "echo"
    extra: str = ""
    id: str = field(default_factory=new_id)

    @property
    def prompt(self) -> str:
        return f"rounds={self.rounds} calls={self.calls} tool={self.tool} tag={self.id} {self.extra}"

    @property
    def effects(self) -> list[str]:
        """What its tool calls record."""
        return [f"{self.id}-{step}-{call}" for step in range(self.rounds) for call in range(self.calls)]


def past(steps: int) -> Memory:
    """A conversation of that many steps, in turns of five, to import: running it would take minutes."""
    made: list[TaskStep | ActionStep | FinalStep] = []
    for number in range(steps):
        turn_id, call = f"past-{number // 5}", ToolCall(f"past_{number}", "echo", {"text": "x"})
        if number % 5 == 0:
            made.append(TaskStep(turn_id=turn_id, task="Look it up."))
        elif number % 5 == 4:
            made.append(FinalStep(turn_id=turn_id, model_message=ChatMessage("assistant", ANSWER)))
        else:
            reply = ChatMessage("assistant", tool_calls=[call])
            result = ToolResult(tool_call_id=call.id, name=call.name, content="x" * 200)
            made.append(ActionStep(turn_id=turn_id, model_message=reply, tool_results=[result]))
    return Memory(steps=made)

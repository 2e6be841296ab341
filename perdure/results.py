"""What the client returns."""

from collections.abc import Iterable
from datetime import datetime
from typing import Literal, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from perdure.errors import ModelOutputError, explain
from perdure.messages import ChatMessage, FinishReason, Usage

T = TypeVar("T")

SessionStatus = Literal["idle", "running", "waiting_approval", "interrupted", "failed"]
TurnStatus = Literal[
    "queued", "running", "waiting_approval", "completed", "interrupted", "max_steps", "failed"
]


class TurnResult(BaseModel, frozen=True):
    """How a turn ended.

    Attributes:
        output: The answer. For an interrupted turn, the text that the interrupt cut short.
        agent_name: The agent that answered.
        finish_reason: Why the last reply ended. `length` means that the output cap cut the answer.
    """

    output: str
    status: Literal["completed", "interrupted", "max_steps"]
    usage: Usage | None
    session_id: str
    turn_id: str
    agent_name: str
    messages: list[ChatMessage]
    finish_reason: FinishReason | None = None

    def parse(self, output_type: type[T]) -> T:
        """The answer as an object, for an agent with an `output_type`."""
        try:
            return TypeAdapter(output_type).validate_json(unfenced(self.output))
        except ValidationError as error:
            raise ModelOutputError(
                f"The answer of this {self.status} turn is not of that type: {explain(error)}."
            ) from None


def unfenced(answer: str) -> str:
    """Models often put JSON in a markdown code block, whatever they are told."""
    text = answer.strip()
    return text[3:-3].removeprefix("json") if text.startswith("```") and text.endswith("```") else text


class SessionInfo(BaseModel, frozen=True):
    id: str
    agent_name: str
    status: SessionStatus
    title: str
    usage: Usage | None
    workflow_id: str
    created_at: datetime
    updated_at: datetime


class AgentInfo(BaseModel, frozen=True):
    """An agent as its latest worker recorded it. `seen_at` is when a worker last reported."""

    name: str
    description: str = ""
    tools: list[str] = []
    optional_tools: list[str] = []
    seen_at: datetime


class Page(list[T]):
    """One page of a listing. Pass `next` as `after=` for the following page; it is None on the last."""

    def __init__(self, items: Iterable[T] = (), next: str | None = None) -> None:
        super().__init__(items)
        self.next = next

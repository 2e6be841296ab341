"""What viewers of a session receive."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from perdure.approvals import ApprovalRequest
from perdure.errors import Failure
from perdure.memory import Step, ToolResult
from perdure.messages import ToolCall, Usage

Ending = Literal["completed", "interrupted", "max_steps", "failed"]


class BaseEvent(BaseModel):
    """Pass `cursor` to `session.events(after=...)` to carry on from just after this event.

    `parent_call_id` is set on the events of a sub-agent, and names the call that started it.
    """

    turn_id: str = ""
    agent_name: str = ""
    cursor: str = ""
    parent_call_id: str | None = None


class TurnStarted(BaseEvent):
    type: Literal["turn_started"] = "turn_started"
    message: str = ""
    resumed: bool = False


class TextDelta(BaseEvent):
    type: Literal["text_delta"] = "text_delta"
    text: str


class ReasoningDelta(BaseEvent):
    type: Literal["reasoning_delta"] = "reasoning_delta"
    text: str


class StepReset(BaseEvent):
    """Drop the text and reasoning of this step so far."""

    type: Literal["step_reset"] = "step_reset"


class ToolCallEvent(BaseEvent):
    type: Literal["tool_call"] = "tool_call"
    tool_call: ToolCall


class ApprovalEvent(BaseEvent):
    """Sent when a call starts to wait, and again when `request.status` is no longer pending."""

    type: Literal["approval"] = "approval"
    request: ApprovalRequest

    @property
    def call_id(self) -> str:
        return self.request.call_id


class ToolProgressEvent(BaseEvent):
    type: Literal["tool_progress"] = "tool_progress"
    call_id: str
    message: str
    fraction: float | None = None


class ToolResultEvent(BaseEvent):
    type: Literal["tool_result"] = "tool_result"
    result: ToolResult


class TransferEvent(BaseEvent):
    """`agent_name` hands the rest of the turn to `target_agent`."""

    type: Literal["transfer"] = "transfer"
    target_agent: str
    reason: str = ""


class StepEvent(BaseEvent):
    """A step is complete: a reply with all its results, or a message that steered the turn."""

    type: Literal["step"] = "step"
    step: Step


class FinalEvent(BaseEvent):
    type: Literal["final"] = "final"
    answer: str
    status: Ending
    usage: Usage | None = None
    error: Failure | None = None


Event = Annotated[
    TurnStarted
    | TextDelta
    | ReasoningDelta
    | StepReset
    | ToolCallEvent
    | ApprovalEvent
    | ToolProgressEvent
    | ToolResultEvent
    | TransferEvent
    | StepEvent
    | FinalEvent,
    Field(discriminator="type"),
]

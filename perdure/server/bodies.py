"""What the routes take and return, besides the client's own types."""

import base64
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, StrictInt, StrictStr, ValidationError, model_validator

from perdure.approvals import ApprovalRequest
from perdure.errors import InvalidInputError, explain
from perdure.memory import Step, TaskStep
from perdure.messages import MEDIA_TYPES, Attachment
from perdure.results import SessionInfo


def decoded(data: str) -> bytes:
    """Either base64 alphabet, with or without padding and line breaks."""
    compact = "".join(data.split()).rstrip("=")
    try:
        return base64.b64decode(compact + "=" * (-len(compact) % 4), b"-_", validate=True)
    except ValueError:
        raise InvalidInputError("An attachment's data is not base64.") from None


def attachment_of(data: bytes, media_type: str, name: str | None = None) -> Attachment:
    try:
        return Attachment(data, media_type, name)
    except ValidationError as error:
        raise InvalidInputError(explain(error).removeprefix("Value error, ")) from None


class Body(BaseModel, extra="forbid"):
    pass


class Upload(Body):
    data: Annotated[str, Field(description="Base64, in either alphabet.")]
    media_type: Annotated[str, Field(description=f"One of {', '.join(MEDIA_TYPES)}.")]
    name: str | None = None

    def attachment(self) -> Attachment:
        return attachment_of(decoded(self.data), self.media_type, self.name)


class MessageRequest(Body):
    message: str
    attachments: list[Upload] = Field(default_factory=list)
    dynamic_context: Annotated[str | None, Field(description="Added to the system prompt for this turn.")] = (
        None
    )


class TurnRequest(MessageRequest):
    session_id: Annotated[str | None, Field(description="Created if it is new. By default, a new one.")] = (
        None
    )
    if_busy: Literal["queue", "reject"] = "queue"


class ForkRequest(Body):
    at: Annotated[
        StrictInt | StrictStr | None, Field(description="A number of steps, a turn's id or a cursor.")
    ] = None
    id: str | None = None


class Decision(Body):
    decision: Literal["approve", "deny"]
    arguments: Annotated[dict[str, Any] | None, Field(description="Run instead of the model's.")] = None
    reason: Annotated[str | None, Field(description="Tells the model why it was denied.")] = None

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if (self.reason if self.decision == "approve" else self.arguments) is not None:
            raise ValueError("`arguments` go with approve, and `reason` with deny")
        return self


class RpcRequest(BaseModel):
    jsonrpc: Literal["2.0"]
    id: StrictStr | StrictInt | None = None
    method: str
    params: dict[str, Any] = Field(default_factory=dict)


class Accepted(BaseModel):
    session_id: str
    turn_id: str
    stream_url: str


class Interruption(BaseModel):
    interrupted: Annotated[bool, Field(description="False if no turn was running.")]


class SessionSummary(SessionInfo, frozen=True):
    url: str
    events_url: str
    workflow_url: Annotated[str | None, Field(description="In the Temporal UI, if its address is known.")]


class SessionDetail(SessionSummary, frozen=True):
    steps: list[Step]
    cursor: Annotated[str, Field(description="The events after it carry on from `steps`.")]
    queued: list[TaskStep]
    approvals: list[ApprovalRequest]


class SessionPage(BaseModel):
    items: list[SessionSummary]
    next: str | None


class ApprovalPage(BaseModel):
    items: list[ApprovalRequest]
    next: str | None


class Health(BaseModel):
    status: Literal["ok"]

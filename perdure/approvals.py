"""A tool call that waits for a person, and what became of it."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel

from perdure.principal import Principal

ApprovalStatus = Literal["pending", "approved", "denied", "expired", "withdrawn"]


class ApprovalRequest(BaseModel, frozen=True):
    """It holds the call and nothing else of the conversation, so a role's holder may see it.

    Attributes:
        id: Unique in the store. `call_id` is unique only in its session.
        user_id: The session's owner.
        arguments: What the model asked for. `edited_arguments` ran instead, if the approver gave any.
    """

    id: str
    call_id: str
    session_id: str
    user_id: str | None = None
    agent_name: str
    tool_name: str
    arguments: dict[str, Any]
    parameters: dict[str, Any]
    role: str | None = None
    requested_at: datetime
    expires_at: datetime | None = None
    status: ApprovalStatus = "pending"
    decided_by: Principal | None = None
    decided_at: datetime | None = None
    reason: str | None = None
    edited_arguments: dict[str, Any] | None = None

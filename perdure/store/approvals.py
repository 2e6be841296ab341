"""Calls that wait for a person."""

import secrets
from datetime import UTC, datetime, timedelta
from typing import Any

from pydantic_core import to_json

from perdure.approvals import ApprovalRequest, ApprovalStatus
from perdure.errors import AlreadyDecidedError, ConflictError, NotAllowedError, NotFoundError
from perdure.events import ApprovalEvent
from perdure.memory import ToolResult
from perdure.messages import ToolCall
from perdure.policies import Approval
from perdure.principal import Principal
from perdure.results import Page
from perdure.store import steps
from perdure.store.database import Reader
from perdure.store.ledger import Ledger
from perdure.store.paging import page_of, position

# A principal sees the requests of its own sessions, and those in its tenant that ask for one of its roles.
_VISIBLE = "tenant_id = $1 AND (user_id = $2 OR role = ANY($3))"
# A session's id means the principal's own session, if it has one.
_IN_SESSION = (
    "session_id = $4 AND (user_id = $2"
    " OR NOT EXISTS (SELECT 1 FROM sessions WHERE tenant_id = $1 AND user_id = $2 AND id = $4))"
)


async def get(reader: Reader, request_id: str) -> ApprovalRequest:
    (row,) = await reader.all("SELECT body FROM approvals WHERE id = $1", request_id)
    return ApprovalRequest.model_validate_json(row[0])


async def ask(
    ledger: Ledger, call: steps.Call, asked: ToolCall, parameters: dict[str, Any], policy: Approval
) -> None:
    now, principal = datetime.now(UTC), ledger.turn.terms.principal
    request = ApprovalRequest(
        id=secrets.token_hex(8),
        call_id=call.id,
        session_id=ledger.root.head.id,
        user_id=principal.user_id,
        agent_name=ledger.turn.agent,
        tool_name=call.name,
        arguments=asked.arguments,
        parameters=parameters,
        role=policy.role,
        requested_at=now,
        expires_at=now + timedelta(seconds=policy.seconds) if policy.seconds else None,
    )
    await ledger.tx.run(
        "INSERT INTO approvals (id, root, session, tenant_id, user_id, session_id, call_id, role, status,"
        " created_at, body) VALUES ($1, $2, $3, $4, $5, $6, $7, $8, 'pending', $9, $10)",
        request.id,
        ledger.root.uid,
        ledger.uid,
        *principal.owner,
        request.session_id,
        call.id,
        policy.role,
        now.timestamp(),
        request.model_dump_json(),
    )
    call.approval = request.id
    await steps.move(ledger, call, "waiting")
    ledger.root.head.approvals += 1
    ledger.announce(ApprovalEvent(request=request))


async def _close(
    ledger: Ledger, request: ApprovalRequest, status: ApprovalStatus, **details: Any
) -> ApprovalRequest:
    closed = request.model_copy(update={"status": status, "decided_at": datetime.now(UTC), **details})
    await ledger.tx.run(
        "UPDATE approvals SET status = $2, body = $3 WHERE id = $1",
        closed.id,
        status,
        closed.model_dump_json(),
    )
    ledger.root.head.approvals -= 1
    ledger.announce(ApprovalEvent(request=closed))
    return closed


async def withdraw(ledger: Ledger, call: steps.Call) -> None:
    """After a resume, the call asks again."""
    assert call.approval
    await _close(ledger, await get(ledger.tx, call.approval), "withdrawn")
    call.approval = None
    await steps.move(ledger, call, "pending")


def seconds_left(request: ApprovalRequest) -> float | None:
    return (request.expires_at - datetime.now(UTC)).total_seconds() if request.expires_at else None


def _is_overdue(request: ApprovalRequest) -> bool:
    return (left := seconds_left(request)) is not None and left <= 0


async def expire_if_overdue(ledger: Ledger, call: steps.Call) -> None:
    if (
        call.state == "waiting"
        and call.approval
        and _is_overdue(request := await get(ledger.tx, call.approval))
    ):
        await _close(ledger, request, "expired")
        text = "The call was denied: nobody approved it in time."
        await steps.add_result(ledger, call, ToolResult.error(call.bare, "denied", text))


def check_open_to(request: ApprovalRequest, principal: Principal) -> None:
    if request.role and request.role not in principal.roles:
        raise NotAllowedError(
            f"Only a holder of the role {request.role!r} can decide call {request.call_id}."
        )
    if request.status != "pending" or _is_overdue(request):
        status = "expired" if request.status == "pending" else request.status
        by = f" by {request.decided_by.user_id}" if request.decided_by and request.decided_by.user_id else ""
        raise AlreadyDecidedError(f"Call {request.call_id} is already settled: {status}{by}.")


async def decide(
    ledger: Ledger,
    request_id: str,
    principal: Principal,
    approve: bool,
    arguments: dict[str, Any] | None,
    reason: str | None,
) -> ApprovalRequest:
    request = await get(ledger.tx, request_id)
    check_open_to(request, principal)
    status: ApprovalStatus = "approved" if approve else "denied"
    request = await _close(
        ledger, request, status, decided_by=principal, reason=reason, edited_arguments=arguments
    )
    call = await steps.get_call(ledger.tx, ledger.uid, request.call_id)
    if approve:
        await steps.move(ledger, call, "pending")
        if arguments is not None:
            await ledger.tx.run(
                "UPDATE calls SET arguments = $3 WHERE root = $1 AND id = $2",
                ledger.root.uid,
                call.id,
                to_json(arguments).decode(),
            )
    else:
        text = f"The call was denied: {reason}" if reason else "The call was denied."
        await steps.add_result(ledger, call, ToolResult.error(call.bare, "denied", text))
    ledger.root.take_ticket()
    ledger.root.needs_waking()
    return request


async def find(reader: Reader, principal: Principal, request_id: str) -> tuple[str, ApprovalRequest]:
    """The request and its session's uid."""
    row = await reader.one(
        f"SELECT session, body FROM approvals WHERE {_VISIBLE} AND id = $4",
        *principal.owner,
        list(principal.roles),
        request_id,
    )
    if row is None:
        raise NotFoundError(f"There is no approval request {request_id!r}.")
    return row[0], ApprovalRequest.model_validate_json(row[1])


async def id_for_call(reader: Reader, principal: Principal, session_id: str, call_id: str) -> str:
    rows = await reader.all(
        f"SELECT user_id, id FROM approvals WHERE {_VISIBLE} AND {_IN_SESSION} AND call_id = $5"
        " ORDER BY created_at",
        *principal.owner,
        list(principal.roles),
        session_id,
        call_id,
    )
    latest: dict[str, str] = {row[0]: row[1] for row in rows}
    if not latest:
        raise NotFoundError(f"No call {call_id!r} has asked for approval in session {session_id!r}.")
    if len(latest) > 1:
        raise ConflictError(
            f"Several users have a session {session_id!r} with a call {call_id!r}. "
            "Decide it through the client, by the request's id."
        )
    return latest.popitem()[1]


async def pending(
    reader: Reader, principal: Principal, session_id: str | None, after: str | None, limit: int
) -> Page[ApprovalRequest]:
    """Oldest first."""
    rows = await reader.all(
        f"SELECT created_at, id, body FROM approvals WHERE {_VISIBLE} AND status = 'pending'"
        f" AND {_IN_SESSION if session_id else 'session_id <> $4'}"
        " AND (created_at, id) > ($5, $6) ORDER BY created_at, id LIMIT $7",
        *principal.owner,
        list(principal.roles),
        session_id or "",
        *position(after, 0),
        limit + 1,
    )
    return page_of(rows, limit, lambda row: ApprovalRequest.model_validate_json(row[2]))

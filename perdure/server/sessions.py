"""Routes that read and control sessions, and decide their approvals."""

from contextlib import aclosing
from typing import Annotated, Any
from urllib.parse import quote

from litestar import Controller, Response
from litestar.params import FromPath, FromQuery, HeaderParameter, JSONBody, QueryParameter

from perdure.approvals import ApprovalRequest
from perdure.events import Event
from perdure.memory import Memory
from perdure.results import SessionInfo
from perdure.server import streams, urls
from perdure.server.bodies import (
    ApprovalPage,
    Decision,
    ForkRequest,
    Interruption,
    SessionDetail,
    SessionPage,
    SessionSummary,
)
from perdure.server.routing import Caller, Calling, OwnSession, answer, route
from perdure.session import Session
from perdure.store.paging import MAX_PAGE

After = Annotated[str | None, QueryParameter(description="The `next` of the page before.")]
Limit = Annotated[int, QueryParameter(ge=1, le=MAX_PAGE)]


class SessionRoutes(Controller):
    @route("GET", "/sessions")
    async def list_sessions(
        self, caller: Calling, agent: FromQuery[str | None] = None, after: After = None, limit: Limit = 100
    ) -> SessionPage:
        """The caller's sessions, newest first."""
        page = await caller.client.sessions(principal=caller.principal, agent=agent, after=after, limit=limit)
        return SessionPage(items=[_summary(caller, info) for info in page], next=page.next)

    @route("GET", "/sessions/{session_id:str}")
    async def get_session(
        self,
        caller: Calling,
        session: OwnSession,
        steps: Annotated[bool, QueryParameter(description="False leaves out the steps.")] = True,
    ) -> SessionDetail:
        """The session with its steps, the cursor that follows them, and its waiting messages and calls."""
        # The memory first: whatever changes during the other reads then also arrives as an event.
        memory = await session.memory() if steps else Memory()
        return SessionDetail(
            **dict(_summary(caller, await session.info())),
            steps=memory.steps,
            cursor=memory.cursor,
            queued=await session.queued(),
            approvals=await session.approvals(),
        )

    @route("DELETE", "/sessions/{session_id:str}", status=204)
    async def delete_session(self, session: OwnSession) -> None:
        """Stop the session and erase it."""
        await session.delete()

    @route("GET", "/sessions/{session_id:str}/events", stream=Event, responses={200: answer(None, "")})
    async def stream_events(
        self,
        caller: Calling,
        session: OwnSession,
        after: Annotated[str | None, QueryParameter(description="A cursor. By default, the start.")] = None,
        last: Annotated[
            str | None, HeaderParameter(name="Last-Event-ID", description="Beats `after`.")
        ] = None,
        turn_id: Annotated[str | None, QueryParameter(description="This turn only, up to its end.")] = None,
        follow: Annotated[bool, QueryParameter(description="False ends after the events so far.")] = True,
    ) -> Response[Any]:
        """Server-sent events, each with its cursor as `id`."""
        cursor = last or after
        if cursor is not None:
            await check_cursor(session, cursor)
        if turn_id is None:
            events = session.events(cursor, follow=follow)
        else:
            turn = session.turn(turn_id)
            await turn.status()  # Raises if there is no such turn.
            events = turn.events(cursor, follow=follow)
        return streams.EventStream(caller.service, streams.frames_of(events))

    @route("POST", "/sessions/{session_id:str}/interrupt")
    async def interrupt(self, session: OwnSession) -> Interruption:
        """Stop the running turn, and hold the queue until a resume or a new message."""
        return Interruption(interrupted=await session.interrupt())

    @route("POST", "/sessions/{session_id:str}/fork", status=201, errors=(409, 413), optional_body=True)
    async def fork(
        self, caller: Calling, session: OwnSession, data: JSONBody[ForkRequest | None] = None
    ) -> Response[SessionSummary]:
        """Start a new session from a copy of this one's memory."""
        data = data or ForkRequest()
        summary = _summary(caller, await (await session.fork(data.at, id=data.id)).info())
        return Response(summary, headers={"Location": summary.url})

    @route("GET", "/approvals")
    async def list_approvals(self, caller: Calling, after: After = None, limit: Limit = 100) -> ApprovalPage:
        """Waiting calls, oldest first: in the caller's sessions, or asking for one of the caller's roles."""
        page = await caller.client.approvals(principal=caller.principal, after=after, limit=limit)
        return ApprovalPage(items=page, next=page.next)

    @route("GET", "/approvals/{approval_id:str}")
    async def get_approval(self, caller: Calling, approval_id: FromPath[str]) -> ApprovalRequest:
        """One request, waiting or settled."""
        return await caller.client.approval(approval_id, principal=caller.principal)

    @route("POST", "/approvals/{approval_id:str}", errors=(409, 413))
    async def decide(
        self, caller: Calling, approval_id: FromPath[str], data: JSONBody[Decision]
    ) -> ApprovalRequest:
        """Approve or deny a waiting call. A second decision is a 409."""
        return await apply_decision(caller, approval_id, data)


async def check_cursor(session: Session, cursor: str) -> None:
    """A wrong one must fail before its stream begins, while the error can still have a status."""
    async with aclosing(session.events(cursor, follow=False)) as probe:
        await anext(probe, None)


async def apply_decision(caller: Caller, approval_id: str, data: Decision) -> ApprovalRequest:
    if data.decision == "approve":
        return await caller.client.approve(approval_id, principal=caller.principal, arguments=data.arguments)
    return await caller.client.deny(approval_id, principal=caller.principal, reason=data.reason)


def _summary(caller: Caller, info: SessionInfo) -> SessionSummary:
    workflow_url = None
    if ui := caller.service.temporal_ui:
        namespace, workflow = (
            quote(part, safe="") for part in (caller.client.temporal.namespace, info.workflow_id)
        )
        workflow_url = f"{ui.rstrip('/')}/namespaces/{namespace}/workflows/{workflow}"
    return SessionSummary(
        **dict(info),
        url=urls.session_url(caller.request, info.id),
        events_url=urls.session_url(caller.request, info.id, "/events"),
        workflow_url=workflow_url,
    )

"""Routes that set a turn going, and the three ways in which they answer."""

import hashlib
import re
from typing import Annotated, Any
from urllib.parse import quote

from litestar import Controller, Response
from litestar.params import FromPath, HeaderParameter, JSONBody

from perdure.errors import UnavailableError
from perdure.events import Event
from perdure.inputs import SendOptions, new_id
from perdure.principal import checked_id
from perdure.results import AgentInfo, TurnResult
from perdure.server import streams, urls
from perdure.server.access import request_info
from perdure.server.bodies import Accepted, MessageRequest, TurnRequest
from perdure.server.problems import about
from perdure.server.routing import Caller, Calling, OwnSession, answer, route
from perdure.turn import Turn

IdempotencyKey = Annotated[
    str | None,
    HeaderParameter(
        name="Idempotency-Key", description="Names the turn. The same key again is the same turn."
    ),
]
Prefer = Annotated[str, HeaderParameter(name="Prefer", description="`respond-async` answers 202 at once.")]


class TurnRoutes(Controller):
    @route("GET", "/agents")
    async def list_agents(self, caller: Calling) -> list[AgentInfo]:
        """The agents that workers have recorded."""
        return await caller.client.agents()

    @route(
        "POST",
        "/agents/{agent:str}/turns",
        errors=(409, 413, 502, 504),
        stream=Event,
        responses={202: answer(Accepted, "The message is durable.")},
    )
    async def send_message(
        self,
        caller: Calling,
        agent: FromPath[str],
        data: JSONBody[TurnRequest],
        key: IdempotencyKey = None,
        prefer: Prefer = "",
    ) -> Response[TurnResult]:
        """Start a turn, and answer with its result, its events or where to find them."""
        await caller.agent(agent)
        options = _options(caller, data, key)
        options["if_busy"], session_id = data.if_busy, data.session_id
        if session_id is None and key is not None:
            session_id = session_for(agent, key)
        session = caller.session(agent, session_id)
        with about(session.id, str(options["id"]), UnavailableError):
            turn = await session.send(data.message, **options)
        if re.search(r"(^|,)\s*respond-async\s*($|[,;])", prefer, re.IGNORECASE):
            return _accepted(caller, turn, {"Preference-Applied": "respond-async"})
        if stream := _stream_if_asked(caller, turn):
            return stream
        with about(session.id, turn.id):
            result = await caller.service.while_wanted(caller.request.receive, turn.result())
        return Response(result, headers=_naming(turn))

    @route("POST", "/sessions/{session_id:str}/steer", status=202, errors=(413,), stream=Event)
    async def steer(
        self, caller: Calling, session: OwnSession, data: JSONBody[MessageRequest], key: IdempotencyKey = None
    ) -> Response[Accepted]:
        """Join the running turn at its next step. With none running, this starts a turn."""
        turn = await session.steer(data.message, **_options(caller, data, key))
        return _stream_if_asked(caller, turn) or _accepted(caller, turn)

    @route("POST", "/sessions/{session_id:str}/resume", status=202, errors=(409,), stream=Event)
    async def resume(self, caller: Calling, session: OwnSession) -> Response[Accepted]:
        """Carry on an interrupted or failed turn."""
        turn = await session.resume()
        return _stream_if_asked(caller, turn) or _accepted(caller, turn)


def session_for(agent: str, key: str) -> str:
    """The session of a message that names none, so that a retry finds it on any server."""
    return hashlib.sha256(f"{agent}\n{key}".encode()).hexdigest()[:24]


def _options(caller: Caller, data: MessageRequest, key: str | None) -> SendOptions:
    return {
        "id": new_id() if key is None else checked_id("Idempotency-Key", key),
        "attachments": [upload.attachment() for upload in data.attachments],
        "dynamic_context": data.dynamic_context,
        "request": request_info(caller.request),
    }


def _naming(turn: Turn) -> dict[str, str]:
    return {"Perdure-Session-Id": quote(turn.session_id, safe=""), "Perdure-Turn-Id": quote(turn.id, safe="")}


def _stream_url(caller: Caller, turn: Turn) -> str:
    return urls.session_url(caller.request, turn.session_id, "/events", turn_id=turn.id)


def _accepted(caller: Caller, turn: Turn, headers: dict[str, str] | None = None) -> Response[Any]:
    body = Accepted(session_id=turn.session_id, turn_id=turn.id, stream_url=_stream_url(caller, turn))
    return Response(
        body, status_code=202, headers={**_naming(turn), "Location": body.stream_url, **(headers or {})}
    )


def _stream_if_asked(caller: Caller, turn: Turn) -> Response[Any] | None:
    if caller.request.accept.best_match(["application/json", streams.MEDIA_TYPE]) != streams.MEDIA_TYPE:
        return None
    headers = {**_naming(turn), "Content-Location": _stream_url(caller, turn)}
    return streams.EventStream(caller.service, streams.frames_of(turn.events()), headers=headers)

"""What all routes share. It is set on each handler, where a subclass of the controller cannot drop it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from litestar import Request
from litestar.di import NamedDependency, Provide
from litestar.handlers import HTTPRouteHandler
from litestar.openapi import ResponseSpec
from litestar.openapi.spec import OpenAPIType, Operation, Schema
from litestar.params import FromPath, QueryParameter, SkipValidation
from litestar.types import Method
from pydantic_core import from_json

from perdure.client import Client
from perdure.errors import InvalidInputError, NotFoundError
from perdure.principal import Principal
from perdure.results import AgentInfo
from perdure.server import problems, streams, urls
from perdure.server.access import Connection
from perdure.server.service import Service
from perdure.session import Session

AnyRequest = Request[Any, Any, Any]

ERRORS = {
    400: "The body, a parameter or a cursor is wrong.",
    401: "The key is missing or wrong.",
    403: "The caller lacks the role, or is not local while there is no authentication.",
    404: "This owner has no such agent, session, turn or request.",
    409: "The session's state rules the request out.",
    413: "The body or the message is too large.",
    500: "The agent's own code or the server failed.",
    501: "The server lacks the `a2a` extra.",
    502: "The model's provider failed. The turn can be resumed.",
    503: "Temporal or the store cannot be reached, or the server is stopping.",
    504: "The turn has spent its budget. It can be resumed.",
}
_STREAM = 299


@dataclass(frozen=True)
class Caller:
    request: AnyRequest
    service: Service
    client: Client
    principal: Principal

    def session(self, agent: str | None, id: str | None) -> Session:
        return self.client.session(agent, id, principal=self.principal)

    async def agent(self, name: str) -> AgentInfo:
        """The client's own error names the store, which is no caller's business."""
        agents = {agent.name: agent for agent in await self.client.agents()}
        if name not in agents:
            raise NotFoundError(f"There is no agent {name!r}. Known agents: {', '.join(agents) or 'none'}.")
        return agents[name]


async def principal_of(request: AnyRequest) -> Principal:
    # Not in the scope's `state`, which a server may share among the requests of a connection.
    scope: Any = request.scope
    if "perdure.principal" not in scope:
        scope["perdure.principal"] = await Service.of(request).access.principal(request)
    principal: Principal = scope["perdure.principal"]
    return principal


async def _caller(request: AnyRequest) -> Caller:
    service = Service.of(request)
    return Caller(request, service, await service.client(), await principal_of(request))


Calling = NamedDependency[SkipValidation[Caller]]


async def _session(
    caller: Calling,
    session_id: FromPath[str],
    id: Annotated[str | None, QueryParameter(description="The session's id, where the path has `-`.")] = None,
) -> Session:
    session = caller.session(None, urls.session_id_from(session_id, id))
    await session.info()
    return session


OwnSession = NamedDependency[SkipValidation[Session]]
"""The session that the path names. Anybody else's is a 404 before the handler runs."""


async def _authenticated(connection: Any, _: object) -> None:
    """A guard, so that a stranger's body is never read."""
    await principal_of(connection)
    if "data" in connection.route_handler.parsed_fn_signature.parameters:
        _check_json(await connection.body(), required=not connection.route_handler.opt.get("optional_body"))


def _check_json(body: bytes, *, required: bool) -> None:
    """Litestar's parser overflows the stack on deep nesting. This one has a limit."""
    try:
        if (body or required) and not isinstance(from_json(body, allow_inf_nan=False), dict):
            raise ValueError("it is another kind of value")
    except ValueError as error:
        raise InvalidInputError(f"The body must be a JSON object: {error}.") from None


async def anyone(connection: Connection, _: object) -> None:
    """The guard of routes that need no key. With no authentication they too are for this machine only."""
    Service.of(connection).access.admit_anyone(connection)


@dataclass
class _Operation(Operation):
    """Litestar describes one media type for each status, and takes every body to be required."""

    def __post_init__(self) -> None:
        responses: Any = self.responses
        body: Any = self.request_body
        if body and getattr(body.content["application/json"].schema, "one_of", None):
            body.required = False  # It is a union with None.
        if stream := responses.pop(str(_STREAM), None):
            content = stream.content[streams.MEDIA_TYPE]
            content.schema = _frame_of(content.schema)
            if "200" in responses:
                stream.content = {**(responses["200"].content or {}), **stream.content}
            responses["200"] = stream


def _frame_of(event: Schema) -> Schema:
    """A stream's schema is that of one frame."""
    data = Schema(type=OpenAPIType.STRING, content_media_type="application/json", content_schema=event)
    cursor = Schema(type=OpenAPIType.STRING, description="The event's cursor.")
    return Schema(type=OpenAPIType.OBJECT, properties={"id": cursor, "data": data}, required=["data"])


def answer(kind: Any, description: str, media_type: str = "application/json") -> ResponseSpec:
    return ResponseSpec(kind, generate_examples=False, description=description, media_type=media_type)


def route(
    method: Method,
    path: str,
    *,
    status: int = 200,
    errors: tuple[int, ...] = (),
    stream: Any = None,
    responses: dict[int, ResponseSpec] | None = None,
    public: bool = False,
    **options: Any,
) -> Callable[[Any], HTTPRouteHandler]:
    """Declare a handler with the shared guard, dependencies, error format and description.

    Args:
        errors: The statuses that it has besides those of every route.
        stream: The type of its server-sent events, if it has any.
    """
    statuses = {403, 503} if public else {400, 401, 403, 500, 503, *errors, *[404] * ("{" in path)}
    described = {code: answer(problems.Problem, ERRORS[code]) for code in sorted(statuses)} | (
        responses or {}
    )
    if stream:
        described[_STREAM] = answer(
            stream, "In a stream, each `data` line holds one event.", streams.MEDIA_TYPE
        )

    def decorate(function: Any) -> HTTPRouteHandler:
        return HTTPRouteHandler(
            path,
            http_method=method,
            status_code=status,
            guards=[anyone if public else _authenticated],
            dependencies={"caller": Provide(_caller), "session": Provide(_session)},
            exception_handlers=problems.HANDLERS,
            request_max_body_size=problems.MAX_BODY,
            description=function.__doc__,
            responses=described,
            operation_class=_Operation,
            security=[{}] if public else None,
            perdure=True,
            **options,
        )(function)

    return decorate

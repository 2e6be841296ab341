"""The one error format, and the status of each error."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

from litestar import MediaType, Request, Response
from litestar.exceptions import HTTPException, ValidationException
from litestar.types import ExceptionHandlersMap
from pydantic import BaseModel

from perdure import errors
from perdure.log import logger
from perdure.text import MAX_BYTES, shorten

MAX_BODY = 3 * MAX_BYTES + (1 << 20)
"""JSON's ASCII escapes can make a message three times as long."""

STATUSES: dict[type[Exception], int] = {
    errors.InvalidInputError: 400,
    errors.NotAllowedError: 403,
    errors.NotFoundError: 404,
    errors.ConflictError: 409,
    errors.NothingToResumeError: 409,
    errors.TooLargeError: 413,
    errors.AgentCodeError: 500,
    errors.ModelError: 502,
    errors.UnavailableError: 503,
    errors.BudgetExceededError: 504,
}
_TYPES = {
    400: "InvalidInputError",
    401: "NotAuthenticatedError",
    403: "NotAllowedError",
    404: "NotFoundError",
    405: "MethodNotAllowedError",
    413: "TooLargeError",
}


class ErrorDetail(BaseModel):
    """`session_id` and `turn_id` are set once a turn exists, so that it can be resumed or followed."""

    type: str
    message: str
    session_id: str | None = None
    turn_id: str | None = None


class Problem(BaseModel):
    error: ErrorDetail


@contextmanager
def about(session_id: str, turn_id: str, kind: type[Exception] = errors.PerdureError) -> Iterator[None]:
    """Have an error name this turn."""
    try:
        yield
    except kind as error:
        vars(error)["turn"] = session_id, turn_id
        raise


def describe(error: Exception) -> tuple[int, Problem]:
    """What the caller may know. The rest goes to the log."""
    kind = next((base for base in type(error).__mro__ if base.__module__ == errors.__name__), None)
    status = next((STATUSES[base] for base in type(error).__mro__ if base in STATUSES), None)
    if kind and status:
        name, message = kind.__name__, str(error)
    elif isinstance(error, HTTPException) and error.status_code != 500:
        status, message = error.status_code, _cause(error)
        name = _TYPES.get(status, "HTTPError")
    else:
        logger().error("A request failed.", exc_info=error)
        status, name, message = 500, "InternalError", "The server failed. Its log has the cause."
    session_id, turn_id = vars(error).get("turn", (None, None))
    detail = ErrorDetail(type=name, message=shorten(message, 8000), session_id=session_id, turn_id=turn_id)
    return status, Problem(error=detail)


def _cause(error: HTTPException) -> str:
    if isinstance(error, ValidationException) and isinstance(error.extra, list):
        faults = (f"{fault.get('key', 'data')}: {fault['message']}" for fault in error.extra[:10])
        return "; ".join(
            fault.replace("data: ", "body: ", 1) if fault[:5] == "data:" else fault for fault in faults
        )
    if error.status_code == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
        return f"The body is over {MAX_BODY >> 20} MB. A message may hold {MAX_BYTES >> 20} MB."
    if error.detail == "Not Found":
        return "There is no such route."
    if error.status_code == HTTPStatus.METHOD_NOT_ALLOWED and error.headers:
        return f"This route takes only {error.headers['allow']}."
    return error.detail


def respond(_: Request[Any, Any, Any], error: Exception) -> Response[str]:
    status, problem = describe(error)
    headers = error.headers if isinstance(error, HTTPException) else None
    return Response(problem.model_dump_json(), status_code=status, headers=headers, media_type=MediaType.JSON)


HANDLERS: ExceptionHandlersMap = dict.fromkeys(
    (Exception, HTTPException, ValidationException, errors.PerdureError), respond
)

"""Checks on what callers send, made before anything is stored."""

import secrets
import sys
from collections.abc import Sequence
from typing import Literal, TypedDict

from perdure.context import RequestInfo
from perdure.errors import InvalidInputError, TooLargeError
from perdure.memory import TaskStep
from perdure.messages import Attachment
from perdure.policies import TurnBudget
from perdure.principal import Principal, checked_id
from perdure.store.head import Terms
from perdure.store.inbox import Message
from perdure.text import MAX_BYTES


class SendOptions(TypedDict, total=False):
    """What `run`, `stream`, `send` and `steer` take.

    Attributes:
        id: Names the turn. A message whose id the session has had is that turn again, whatever its text.
        budget: Replaces the agent's for this turn.
        dynamic_context: Text added to the system prompt for this turn.
        if_busy: Whether a message to a busy session waits its turn, which is the default, or is refused.
        request: What tools find in `ctx.request`.
    """

    id: str | None
    attachments: Sequence[Attachment]
    budget: TurnBudget | None
    dynamic_context: str | None
    if_busy: Literal["queue", "reject"]
    request: RequestInfo | None


def new_id() -> str:
    return secrets.token_hex(8)


def checked_text(what: str, text: str, besides: int = 0) -> str:
    if not isinstance(text, str):
        raise InvalidInputError(f"The {what} must be a string, not {type(text).__name__}.")
    try:
        size = besides + (len(text) if len(text) > MAX_BYTES or text.isascii() else len(text.encode()))
    except UnicodeEncodeError as error:
        raise InvalidInputError(
            f"The {what} has a lone surrogate at position {error.start}, so it is not valid Unicode."
        ) from None
    if size > MAX_BYTES:
        raise TooLargeError(
            f"The {what} is too large: {size:,} bytes, and the limit is {MAX_BYTES >> 20} MB."
        )
    return text


def _traceparent(request: RequestInfo | None) -> str | None:
    """The caller's span if it has one, or else its HTTP caller's, so that the turn joins that trace."""
    carrier = dict(request.headers) if request else {}
    if "opentelemetry.trace" in sys.modules:
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(carrier)
    return carrier.get("traceparent")


def message_of(text: str, principal: Principal, options: SendOptions, *, steer: bool = False) -> Message:
    if unknown := options.keys() - SendOptions.__annotations__.keys():
        raise TypeError(f"A message has no option {unknown.pop()!r}.")
    attachments, budget = list(options.get("attachments", ())), options.get("budget")
    if not all(isinstance(attachment, Attachment) for attachment in attachments):
        raise InvalidInputError("attachments must be a list of Attachment.")
    if not checked_text("message", text, sum(len(a.data) for a in attachments)).strip() and not attachments:
        raise InvalidInputError("The message is empty.")
    if not isinstance(budget, TurnBudget | None):
        raise InvalidInputError(f"budget must be a TurnBudget: {budget!r}.")
    if not isinstance(options.get("request"), RequestInfo | None):
        raise InvalidInputError("request must be a RequestInfo.")
    if (if_busy := options.get("if_busy", "queue")) not in ("queue", "reject"):
        raise InvalidInputError(f"if_busy must be 'queue' or 'reject': {if_busy!r}.")
    extra = checked_text("dynamic_context", options.get("dynamic_context") or "")
    turn_id = new_id() if (given := options.get("id")) is None else checked_id("turn id", given)
    return Message(
        TaskStep(turn_id=turn_id, task=text, attachments=attachments),
        Terms(
            principal=principal,
            budget=budget,
            request=options.get("request"),
            has_dynamic_context=bool(extra),
            traceparent=_traceparent(options.get("request")),
        ),
        extra or None,
        steer=steer,
        reject_if_busy=if_busy == "reject",
    )

"""What an AG-UI run asks of a session: a new turn, one again, or decisions."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Annotated, Any

from ag_ui import core as ui
from pydantic import BaseModel, Field, StrictBool, ValidationError

from perdure.errors import AlreadyDecidedError, InvalidInputError, NotAllowedError, NotFoundError, explain
from perdure.server.access import request_info
from perdure.server.bodies import Decision, attachment_of, decoded
from perdure.server.problems import Problem
from perdure.server.protocols.agui_events import Translator
from perdure.server.protocols.pauses import until_pause
from perdure.server.routing import Caller
from perdure.server.sessions import apply_decision, check_cursor
from perdure.server.streams import EventStream, frame
from perdure.session import Session
from perdure.turn import Turn


class _Answer(BaseModel, extra="forbid"):
    approved: StrictBool
    arguments: Annotated[dict[str, Any] | None, Field(alias="editedArgs")] = None
    reason: str | None = None


async def run(caller: Caller, session: Session, asked: ui.RunAgentInput) -> EventStream:
    messages, turn, cursor = asked.messages, None, None
    for entry in asked.resume or ():
        turn, cursor = await _answer(caller, session, entry)
    last = messages[-1] if messages else None
    if turn is None or (isinstance(last, ui.UserMessage) and last.id != turn.id):
        (turn, messages), cursor = await _begin(caller, session, asked), None

    async def frames() -> AsyncGenerator[str]:
        translator = Translator(asked, turn.id, messages)
        yield "".join(map(_frame, translator.start()))
        async with aclosing(until_pause(session, turn, cursor)) as events:
            async for event in events:
                yield "".join(map(_frame, translator.translate(event)))

    return EventStream(caller.service, frames(), on_error=_error_frame, reconnects=False)


def _frame(event: ui.BaseEvent) -> str:
    return frame(event.model_dump_json(by_alias=True))


def _error_frame(problem: Problem) -> str:
    return _frame(ui.RunErrorEvent(message=problem.error.message, code=problem.error.type))


async def _begin(caller: Caller, session: Session, asked: ui.RunAgentInput) -> tuple[Turn, list[ui.Message]]:
    """The turn of the last user message, and the messages that its events come after."""
    said = [(place, each) for place, each in enumerate(asked.messages) if isinstance(each, ui.UserMessage)]
    if not said:
        raise InvalidInputError("messages: a run needs a user message, or `resume` entries.")
    place, message = said[-1]
    if await _is_resumable(session, message.id):
        kept = list(asked.messages)
        while kept[-1].role in ("assistant", "reasoning") and not getattr(kept[-1], "tool_calls", None):
            kept.pop()  # The model call that was cut short is made again.
        return await session.resume(), kept
    parts = [ui.TextPart(text=message.content)] if isinstance(message.content, str) else message.content
    attachments = []
    for source in (part.source for part in parts if not isinstance(part, ui.TextPart)):
        if not isinstance(source, ui.DataSource):
            raise InvalidInputError("An attachment must be sent as data. The server fetches nothing.")
        attachments.append(attachment_of(decoded(source.value), source.mime_type))
    turn = await session.send(
        "\n".join(part.text for part in parts if isinstance(part, ui.TextPart)),
        id=message.id,
        attachments=attachments,
        dynamic_context="\n".join(f"{each.description}: {each.value}" for each in asked.context or ()),
        request=request_info(caller.request),
    )
    return turn, asked.messages[: place + 1]


async def _is_resumable(session: Session, turn_id: str) -> bool:
    with suppress(NotFoundError):
        if await session.turn(turn_id).status() in ("interrupted", "failed"):
            return (await session.memory()).steps[-1].turn_id == turn_id
    return False


async def _answer(caller: Caller, session: Session, entry: ui.ResumeEntry) -> tuple[Turn, str]:
    """Returns where the last run left off. A request that was settled elsewhere stays as it is."""
    try:
        request_id, cursor, turn_id = entry.interrupt_id.split(":", 2)
    except ValueError:
        raise InvalidInputError(f"{entry.interrupt_id[:80]!r} is not the id of an interrupt.") from None
    turn = session.turn(turn_id)
    await turn.status()
    await check_cursor(session, cursor)
    request = next((each for each in await session.approvals() if each.id == request_id), None)
    with suppress(AlreadyDecidedError):
        if request and entry.status == "cancelled":
            try:
                await apply_decision(caller, request_id, Decision(decision="deny"))
            except NotAllowedError:  # Only the role's holder may deny it, but the owner can stop waiting.
                await turn.interrupt()
        elif request and entry.payload is not None:
            await apply_decision(caller, request_id, _decision(entry.payload))
    return turn, cursor


def _decision(payload: Any) -> Decision:
    try:
        answer = _Answer.model_validate(payload)
    except ValidationError as error:
        raise InvalidInputError(f"The payload of a resume entry is wrong: {explain(error)}.") from None
    if answer.approved:
        return Decision(decision="approve", arguments=answer.arguments)
    return Decision(decision="deny", reason=answer.reason)

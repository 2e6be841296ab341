"""Both protocols end a response where a turn waits for approval, and carry on in the next."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from perdure.approvals import ApprovalRequest
from perdure.events import ApprovalEvent, Event, FinalEvent
from perdure.session import Session
from perdure.turn import Turn


@dataclass(frozen=True)
class Pause:
    requests: list[ApprovalRequest]
    cursor: str


async def so_far(session: Session, turn: Turn, after: str | None) -> AsyncGenerator[Event | Pause]:
    """The events that there are now, and then a `Pause` if calls are waiting."""
    while True:
        # If these are the same before and after, then the events between agree with them.
        waiting = await _waiting(session, turn)
        async with aclosing(turn.events(after, follow=False)) as events:
            async for event in events:
                after = event.cursor
                yield event
                if isinstance(event, FinalEvent):
                    return
        if waiting == await _waiting(session, turn):
            break
    if waiting:
        yield Pause(waiting, after or "0")


async def _waiting(session: Session, turn: Turn) -> list[ApprovalRequest]:
    return await session.approvals() if await turn.status() == "waiting_approval" else []


async def until_pause(session: Session, turn: Turn, after: str | None) -> AsyncGenerator[Event | Pause]:
    """The turn's events, up to its `FinalEvent` or a `Pause`."""
    while True:
        async with aclosing(so_far(session, turn, after)) as items:
            async for item in items:
                yield item
                if isinstance(item, Pause | FinalEvent):
                    return
                after = item.cursor
        async with aclosing(turn.events(after)) as events:
            async for event in events:
                yield event
                after = event.cursor
                if isinstance(event, ApprovalEvent):
                    break
            else:
                return

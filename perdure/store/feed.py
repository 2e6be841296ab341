"""Reading the log as events.

A cursor is an entry's position. Where an entry makes several events, all but the last add their index.
"""

from collections.abc import Sequence

from pydantic import TypeAdapter
from pydantic_core import from_json

from perdure import events as ev
from perdure.errors import InvalidInputError
from perdure.events import Event
from perdure.memory import ActionStep, TaskStep, ToolResult
from perdure.store.database import Reader
from perdure.store.steps import FINAL_ANSWER
from perdure.store.transcript import CURSOR, STEP, read_steps

PAGE = 256
EVENT: TypeAdapter[Event] = TypeAdapter(Event)


class Feed:
    """One viewer's place in a session's log."""

    def __init__(self, uid: str, cursor: str | None = None) -> None:
        match = CURSOR.fullmatch("0" if cursor is None else str(cursor))
        if not match:
            raise InvalidInputError(f"{str(cursor)[:80]!a} is not the cursor of an event or a memory.")
        self.uid = uid
        self.seq = int(match[1]) - bool(match[2])
        self.more = False
        self._skip = int(match[2]) + 1 if match[2] else 0
        # Positions are consecutive, so a gap shows that this step's tokens were pruned.
        self._pruned = bool(self._skip)
        self._may_show_text = self.seq > 0

    def check_within(self, last: int) -> None:
        if self.seq > last:
            raise InvalidInputError(f"The cursor {self.seq} is past the end of the session.")

    async def read(self, reader: Reader) -> list[Event]:
        """The next page of events. `more` says whether another is ready. If it raises, it can be repeated."""
        rows = await reader.all(
            "SELECT seq, kind, turn, agent, body FROM entries WHERE session = $1 AND seq > $2"
            f" ORDER BY seq LIMIT {PAGE}",
            self.uid,
            self.seq,
        )
        closed = {
            seq: await read_steps(reader, self.uid, int(body), seq)
            for seq, kind, _, _, body in rows
            if kind == "close"
        }
        page: list[Event] = []
        for seq, kind, turn, agent, body in rows:
            self._pruned |= seq != self.seq + 1
            made = (
                [ev.StepEvent(step=step) for step in closed[seq]] if seq in closed else self._make(kind, body)
            )
            for index, event in enumerate(made):
                if event and index >= self._skip:
                    event.turn_id, event.agent_name = turn, agent
                    event.cursor = str(seq) if index == len(made) - 1 else f"{seq}.{index}"
                    page.append(event)
            if kind != "late":
                self._may_show_text = kind in ("text", "reasoning")
                self._pruned &= self._may_show_text
            self.seq, self._skip = seq, 0
        self.more = len(rows) == PAGE
        return page

    def _make(self, kind: str, body: str) -> Sequence[Event | None]:
        match kind:
            case "text":
                return [ev.TextDelta(text=from_json(body))]
            case "reasoning":
                return [ev.ReasoningDelta(text=from_json(body))]
            case "reset":
                return [ev.StepReset()]
            case "task":
                return [ev.TurnStarted(message=TaskStep.model_validate_json(body).task)]
            case "steer":
                return [ev.StepEvent(step=TaskStep.model_validate_json(body))]
            case "reply":
                return self._reply(body)
            case "result":
                result = ToolResult.model_validate_json(body)
                return [] if result.name == FINAL_ANSWER else [ev.ToolResultEvent(result=result)]
            case "event" | "final":
                return [EVENT.validate_json(body)]
        return []

    def _reply(self, body: str) -> list[Event | None]:
        """The first three places stand in for pruned tokens. They are always counted, so cursors hold."""
        step = STEP.validate_json(body)
        assert not isinstance(step, TaskStep)
        message = step.model_message
        made: list[Event | None] = [None, None, None]
        if self._pruned:
            made = [
                ev.StepReset() if self._may_show_text else None,
                ev.ReasoningDelta(text=message.reasoning) if message.reasoning else None,
                ev.TextDelta(text=message.content) if message.content else None,
            ]
        if isinstance(step, ActionStep):
            return [
                *made,
                *(ev.ToolCallEvent(tool_call=c) for c in step.tool_calls if c.name != FINAL_ANSWER),
            ]
        return [*made, ev.StepEvent(step=step)]


async def first_ending(reader: Reader, uid: str, after: int) -> tuple[int, ev.FinalEvent] | None:
    row = await reader.one(
        "SELECT seq, agent, body FROM entries WHERE session = $1 AND seq > $2 AND kind = 'final'"
        " ORDER BY seq LIMIT 1",
        uid,
        after,
    )
    if row is None:
        return None
    final = ev.FinalEvent.model_validate_json(row[2])
    final.agent_name = row[1]
    return row[0], final

"""Reading the log as steps: for memory, for a turn's result and for the next prompt."""

import re
from collections.abc import Iterable, Iterator, Sequence

from pydantic import TypeAdapter

from perdure.errors import InvalidInputError
from perdure.memory import ActionStep, Compaction, FinalStep, Memory, Step, TaskStep, ToolResult
from perdure.messages import ChatMessage
from perdure.store import steps
from perdure.store.database import Reader, Row
from perdure.store.ledger import Snapshot, row_of

CURSOR = re.compile(r"([0-9]{1,15})(?:\.([0-9]{1,9}))?")
STEP: TypeAdapter[Step] = TypeAdapter(Step)


async def _rows(reader: Reader, uid: str, first: int, last: int, *extra: str) -> Sequence[Row]:
    return await reader.all(
        "SELECT kind, body FROM entries WHERE session = $1 AND seq >= $2 AND seq <= $3 AND kind = ANY($4)"
        " ORDER BY seq",
        uid,
        first,
        last,
        ["task", "steer", "reply", "result", *extra],
    )


def _fold(rows: Iterable[Row]) -> Iterator[Step | Compaction]:
    action: ActionStep | None = None
    for kind, body in rows:
        if kind == "result":
            if action:  # Without one, the result closes a step from before these rows.
                action.tool_results.append(ToolResult.model_validate_json(body))
            continue
        if action:
            yield _in_call_order(action)
        item = Compaction.model_validate_json(body) if kind == "compaction" else STEP.validate_json(body)
        action = item if isinstance(item, ActionStep) else None
        if not action:
            yield item
    if action:
        yield _in_call_order(action)


def _in_call_order(step: ActionStep) -> ActionStep:
    places = {call.id: place for place, call in enumerate(step.tool_calls)}
    step.tool_results.sort(key=lambda result: places[result.tool_call_id])
    return step


async def read_steps(reader: Reader, uid: str, first: int, last: int) -> list[Step]:
    return [item for item in _fold(await _rows(reader, uid, first, last)) if not isinstance(item, Compaction)]


async def read_result(reader: Reader, uid: str, seq: int) -> ToolResult:
    ((_, body),) = await _rows(reader, uid, seq, seq)
    return ToolResult.model_validate_json(body)


async def read_memory(reader: Reader, uid: str) -> Memory:
    """`reader` must be one snapshot."""
    session = Snapshot(await row_of(reader, uid))
    head = session.head
    record = await read_steps(reader, uid, 1, session.seq)
    if begun := [call.id for call in await steps.open_calls(reader, session) if call.attempts]:
        record[-1] = record[-1].model_copy(update={"running": begun})
    compaction = None
    if head.compacted:
        ((_, body),) = await _rows(reader, uid, head.compacted, head.compacted, "compaction")
        compaction = Compaction.model_validate_json(body)
    return Memory(
        steps=record,
        compaction=compaction,
        added_tools=head.tools.added,
        removed_tools=head.tools.removed,
        cursor=str(session.seq if head.draft is None else head.draft),
    )


async def read_memory_until(reader: Reader, uid: str, at: int | str | None) -> Memory:
    """Up to a number of steps (from the end, if negative), the end of a turn, or a cursor."""
    memory = await read_memory(reader, uid)
    count = len(memory.steps)
    if at is None:
        return memory
    if isinstance(at, int) and -count <= at <= count:
        kept = len(memory.steps[:at])
    elif ends := [number for number, step in enumerate(memory.steps, 1) if step.turn_id == at]:
        kept = ends[-1]
    elif isinstance(at, str) and (cursor := CURSOR.fullmatch(at)) and int(cursor[1]) <= int(memory.cursor):
        (row,) = await reader.all(
            "SELECT count(*) FROM entries WHERE session = $1 AND seq <= $2"
            " AND kind IN ('task', 'steer', 'reply')",
            uid,
            int(cursor[1]),
        )
        kept = row[0]
    else:
        raise InvalidInputError(
            f"Cannot fork at {str(at)[:80]!a}: "
            f"give a number of steps from 0 to {count}, a turn's id or a cursor."
        )
    compaction = memory.compaction if memory.compaction and memory.compaction.steps <= kept else None
    return memory.model_copy(update={"steps": memory.steps[:kept], "compaction": compaction})


class Prompt:
    """The conversation as the model sees it. A worker keeps it, and reads only what has been added."""

    def __init__(self) -> None:
        self.size = 0
        self._seq = 0
        self._messages: list[ChatMessage] = []

    async def catch_up(self, reader: Reader, session: Snapshot) -> None:
        """The session must have no open step."""
        if session.head.compacted > self._seq:
            self._seq, self.size = session.head.compacted - 1, 0
        rows = await _rows(reader, session.uid, self._seq + 1, session.seq, "compaction")
        for item in _fold(rows):
            self._add(item)
        self.size += sum(len(body) for _, body in rows)
        self._seq = max(self._seq, session.seq)

    def _add(self, item: Step | Compaction) -> None:
        if isinstance(item, Compaction):
            self._messages = list(item.messages)
            return
        if not isinstance(item, TaskStep) and self._ends_cut_short():
            self._messages.pop()
        if not (isinstance(item, FinalStep) and item.interrupted and not item.answer):
            self._messages += item.messages

    def _ends_cut_short(self) -> bool:
        """A resume redoes a cut reply. Only a new message makes it part of the conversation."""
        return bool(self._messages) and self._messages[-1].interrupted

    @property
    def messages(self) -> list[ChatMessage]:
        return self._messages[:-1] if self._ends_cut_short() else self._messages[:]

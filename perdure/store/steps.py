"""Adding steps to the log: a reply, its calls, their results, and what those change."""

import hashlib
import json
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic_core import from_json, to_json

from perdure.errors import NotFoundError
from perdure.events import ToolCallEvent, ToolResultEvent, TransferEvent
from perdure.memory import ActionStep, Effects, FinalStep, ToolResult
from perdure.messages import ChatMessage, FinishReason, ToolCall
from perdure.model import new_call_id
from perdure.store.database import Reader
from perdure.store.head import OpenStep, Verdict
from perdure.store.ledger import Ledger, Snapshot, root_of

FINAL_ANSWER = "final_answer"
REPEAT_WARNING = "\n\n[Warning: you made exactly the same calls in the previous step. Try something else.]"

CallState = Literal["pending", "waiting", "running", "delegated", "done"]
LIVE = ("running", "delegated")


@dataclass
class Call:
    """A row of `calls`.

    Attributes:
        state: `waiting` is for approval, `running` is claimed, and `delegated` is with a sub-agent.
        beat: Counts the renewals of the claim.
        attempts, failures: How often the body began, and how often it raised.
        approval: The id of the request that it waits for or that allowed it.
    """

    id: str
    name: str
    step: int
    place: int
    state: CallState
    claim: str | None
    beat: int
    attempts: int
    failures: int
    approval: str | None
    result_seq: int | None

    @property
    def bare(self) -> ToolCall:
        return ToolCall(self.id, self.name)


_SELECT = (
    "SELECT id, name, step, place, state, claim, beat, attempts, failures, approval, result_seq FROM calls"
)


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=repr).encode()).hexdigest()[:24]


def child_uid(parent: str, call_id: str) -> str:
    return f"{parent}.{digest(call_id)[:16]}"


async def get_call(reader: Reader, uid: str, call_id: str) -> Call:
    (row,) = await reader.all(f"{_SELECT} WHERE root = $1 AND id = $2", root_of(uid), call_id)
    return Call(*row)


async def sub_agent_of(reader: Reader, root: str, call_id: str) -> str:
    row = await reader.one("SELECT session FROM calls WHERE root = $1 AND id = $2", root, call_id)
    if not (row and await reader.one("SELECT 1 FROM sessions WHERE uid = $1", child_uid(row[0], call_id))):
        raise NotFoundError(f"No call {call_id!r} has started a sub-agent in this session.")
    return child_uid(row[0], call_id)


async def open_calls(reader: Reader, session: Snapshot) -> list[Call]:
    if not session.head.step:
        return []
    rows = await reader.all(
        f"{_SELECT} WHERE session = $1 AND step = $2 AND state <> 'done' ORDER BY place",
        session.uid,
        session.head.step.seq,
    )
    return [Call(*row) for row in rows]


async def move(ledger: Ledger, call: Call, state: CallState, effects: Effects | None = None) -> None:
    """Save the call in a new state."""
    assert ledger.head.step
    ledger.head.step.live += (state in LIVE) - (call.state in LIVE)
    call.state = state
    await ledger.tx.run(
        "UPDATE calls SET state = $3, claim = $4, attempts = $5, failures = $6, approval = $7,"
        " result_seq = $8, effects = $9 WHERE root = $1 AND id = $2",
        ledger.root.uid,
        call.id,
        state,
        call.claim,
        call.attempts,
        call.failures,
        call.approval,
        call.result_seq,
        effects and effects.model_dump_json(),
    )


async def insert_calls(ledger: Ledger, step: int, calls: list[ToolCall], state: CallState) -> None:
    await ledger.tx.many(
        "INSERT INTO calls (root, id, session, step, place, state, name, arguments)"
        " VALUES ($1, $2, $3, $4, $5, $6, $7, $8)",
        [
            (ledger.root.uid, c.id, ledger.uid, step, place, state, c.name, to_json(c.arguments).decode())
            for place, c in enumerate(calls)
        ],
    )


async def _with_unique_ids(ledger: Ledger, calls: list[ToolCall]) -> list[ToolCall]:
    """An id names one call in the whole family, so that it is enough to approve by."""
    rows = await ledger.tx.all(
        "SELECT id FROM calls WHERE root = $1 AND id = ANY($2)", ledger.root.uid, [call.id for call in calls]
    )
    taken, unique = {row[0] for row in rows}, []
    for call in calls:
        unique.append(replace(call, id=new_call_id()) if call.id in taken else call)
        taken.add(call.id)
    return unique


async def add_action(
    ledger: Ledger, message: ChatMessage, finish_reason: FinishReason | None, sequential: bool
) -> None:
    turn = ledger.turn
    calls = await _with_unique_ids(ledger, message.tool_calls)
    step = ActionStep(
        turn_id=turn.id,
        agent_name=turn.agent,
        model_message=replace(message, tool_calls=calls),
        finish_reason=finish_reason,
    )
    seq = ledger.add("reply", step)
    await insert_calls(ledger, seq, calls, "pending")
    batch = digest([(call.name, call.arguments) for call in calls])
    ledger.head.step = OpenStep(
        seq=seq, open=len(calls), sequential=sequential, repeated=batch == turn.last_calls
    )
    ledger.head.draft, turn.last_calls = None, batch
    if ledger.parent:
        for call in calls:
            if call.name != FINAL_ANSWER:
                ledger.announce(ToolCallEvent(tool_call=call))


def add_final(ledger: Ledger, message: ChatMessage, finish_reason: FinishReason | None = None) -> None:
    turn = ledger.turn
    step = FinalStep(
        turn_id=turn.id, agent_name=turn.agent, model_message=message, finish_reason=finish_reason
    )
    ledger.head.draft = None
    _count_step(ledger, ledger.add("reply", step))


def _count_step(ledger: Ledger, first_seq: int) -> None:
    ledger.head.steps += 1
    if ledger.head.rules.callbacks:
        ledger.head.unreported.append((first_seq, ledger.seq))


async def add_result(ledger: Ledger, call: Call, result: ToolResult) -> None:
    step = ledger.head.step
    assert step
    if notes := await _edit_note(ledger.tx, call) + REPEAT_WARNING * step.repeated:
        result = result.model_copy(update={"content": result.content + notes})
    call.result_seq = ledger.add("result", result)
    await move(ledger, call, "done", result.effects)
    if ledger.parent and call.name != FINAL_ANSWER:
        ledger.announce(ToolResultEvent(result=result))
    step.has_effects |= result.effects is not None
    step.open -= 1
    if not step.open:
        ledger.add("close", str(step.seq))
        _count_step(ledger, step.seq)
        if step.has_effects:
            await _apply_effects(ledger)
        ledger.head.step = None
        ledger.head.compact = ledger.head.rules.compaction_hook


async def give_up(ledger: Ledger, call: Call) -> None:
    """Answer a call that is not live and will not be, so that the record is well formed."""
    result = ToolResult.missing(call.bare, began=call.attempts > call.failures)
    if call.failures and call.attempts == call.failures:
        result = ToolResult.error(call.bare, "execution", "The call failed, and was not tried again.")
    await add_result(ledger, call, result)


async def _edit_note(reader: Reader, call: Call) -> str:
    """The model must not believe that its own arguments ran, if an approver changed them."""
    row = call.approval and await reader.one("SELECT body FROM approvals WHERE id = $1", call.approval)
    edited = from_json(row[0])["edited_arguments"] if row else None
    if edited is None:
        return ""
    return f"\n\n[The approver changed the arguments to {json.dumps(edited, ensure_ascii=False)}.]"


async def _effects(reader: Reader, session: Snapshot, before: int = 2**31 - 1) -> list[tuple[str, Effects]]:
    """The id and effects of the open step's finished calls, in call order."""
    step = session.head.step
    if not (step and step.has_effects):
        return []
    rows = await reader.all(
        "SELECT id, effects FROM calls WHERE session = $1 AND step = $2 AND place < $3"
        " AND effects IS NOT NULL ORDER BY place",
        session.uid,
        step.seq,
        before,
    )
    return [(call_id, Effects.model_validate_json(effects)) for call_id, effects in rows]


async def read_state(reader: Reader, session: Snapshot, call: Call | None = None) -> dict[str, Any]:
    """`ctx.state`. In a sequential step, a call also sees the changes of the calls before it."""
    state: dict[str, Any] = {}
    if session.head.has_state:
        (row,) = await reader.all("SELECT body FROM states WHERE session = $1", session.uid)
        state = from_json(row[0])
    if call and session.head.step and session.head.step.sequential:
        for _, effects in await _effects(reader, session, before=call.place):
            effects.apply_to(state)
    return state


async def write_state(ledger: Ledger, state: dict[str, Any]) -> None:
    ledger.head.has_state = True
    await ledger.tx.run(
        "INSERT INTO states VALUES ($1, $2) ON CONFLICT (session) DO UPDATE SET body = excluded.body",
        ledger.uid,
        to_json(state).decode(),
    )


async def read_arguments(reader: Reader, uid: str, call_id: str) -> dict[str, Any]:
    (row,) = await reader.all(
        "SELECT arguments FROM calls WHERE root = $1 AND id = $2", root_of(uid), call_id
    )
    arguments: dict[str, Any] = from_json(row[0])
    return arguments


async def _apply_effects(ledger: Ledger) -> None:
    head, turn = ledger.head, ledger.turn
    found = await _effects(ledger.tx, ledger)
    if changes := [effects for _, effects in found if effects.state or effects.removed_state]:
        state = await read_state(ledger.tx, ledger)
        for effects in changes:
            effects.apply_to(state)
        await write_state(ledger, state)
    head.skills = list(
        dict.fromkeys([*head.skills, *(effects.skill for _, effects in found if effects.skill)])
    )
    if turn.ending:  # A new message is closing the step of a turn that it leaves behind.
        return
    for _, effects in found:
        if effects.answer is not None:
            ledger.seq += 1  # No tokens showed this answer, and a gap makes viewers take it from the reply.
            add_final(ledger, ChatMessage("assistant", effects.answer), "stop")
            turn.verdict = Verdict(status="completed", answer=effects.answer)
            return
    for call_id, effects in found:
        if effects.transfer_to:
            reason = (await read_arguments(ledger.tx, ledger.uid, call_id)).get("reason", "")
            ledger.announce(TransferEvent(target_agent=effects.transfer_to, reason=reason))
            turn.agent = effects.transfer_to
            return

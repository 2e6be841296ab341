"""The life of a turn: it starts, stops, resumes and ends.

Other modules record what happened. `settle` then draws the consequences, in the same transaction.
"""

import time

from pydantic_core import from_json

from perdure.errors import Failure, PerdureError
from perdure.events import FinalEvent, TurnStarted
from perdure.memory import TaskStep, ToolResult
from perdure.messages import ChatMessage
from perdure.plans import PREVIEW_BYTES, Plan, preview
from perdure.store import approvals, steps
from perdure.store.database import Reader
from perdure.store.head import Effort, EndedRun, Spent, Terms, Turn, Verdict
from perdure.store.ledger import Ledger, Snapshot
from perdure.text import shorten

MAX_UNCOLLECTED = 50
MAX_PLANNED_CALLS = 200
"""A wider batch goes out in slices, which keeps it under Temporal's limits on payloads and activities."""


async def settle(ledger: Ledger) -> None:
    """End the turn if nothing keeps it open, and start the next if one is queued."""
    head = ledger.head
    if head.running and head.step and ledger.turn.verdict:
        await _wind_up(ledger)
    if head.running:
        turn = ledger.turn
        if turn.stopping and not (head.step and head.step.live):
            await end(ledger, Verdict(status="interrupted"))
            if turn.resuming:
                await restart(ledger)
        if head.running and turn.verdict and not head.step and not head.unreported:
            verdict, turn.verdict = turn.verdict, None
            await end(ledger, verdict)
    if head.queued and not head.running and not head.held:
        await _start_queued(ledger)


async def _wind_up(ledger: Ledger) -> None:
    """The budget is spent: begin no more calls, here or in sub-agents, and wait only for running ones."""
    calls = await steps.open_calls(ledger.tx, ledger)
    for call in calls:
        if call.state == "waiting":
            await approvals.withdraw(ledger, call)
        if call.state == "pending":
            await steps.give_up(ledger, call)
    for call in calls:
        if call.state == "delegated":
            child = await ledger.relative(steps.child_uid(ledger.uid, call.id))
            if child.head.running and not child.turn.verdict:
                child.turn.verdict = ledger.turn.verdict
                await settle(child)


async def _start_queued(ledger: Ledger) -> None:
    ((turn_id, ticket, terms, task),) = await ledger.tx.all(
        "SELECT id, ticket, terms, task FROM turns WHERE session = $1 AND first_seq IS NULL"
        " ORDER BY ticket LIMIT 1",
        ledger.uid,
    )
    ledger.head.queued -= 1
    await start(ledger, turn_id, ticket, Terms.model_validate_json(terms), task)
    await ledger.tx.run(
        "UPDATE turns SET first_seq = $3, run_seq = $3, task = NULL WHERE session = $1 AND id = $2",
        ledger.uid,
        turn_id,
        ledger.seq,
    )


async def start(ledger: Ledger, turn_id: str, ticket: int, terms: Terms, task: TaskStep | str) -> None:
    head = ledger.head
    for call in await steps.open_calls(ledger.tx, ledger):
        await steps.give_up(ledger, call)
    head.turn = Turn(id=turn_id, ticket=ticket, first_seq=ledger.seq + 1, agent=head.agent, terms=terms)
    head.turn.spent.clock_start = ledger.root.turn.spent.clock
    head.steps += 1
    head.compact = head.rules.compaction_hook
    ledger.add("task", task)


async def stop(ledger: Ledger) -> None:
    """Let no more work begin in the running turn or its sub-agents."""
    turn = ledger.turn
    turn.stopping, turn.resuming = True, False
    calls = await steps.open_calls(ledger.tx, ledger)
    for call in calls:
        if call.state == "waiting":
            await approvals.withdraw(ledger, call)
    for call in calls:
        if call.state == "delegated":
            await stop(await ledger.relative(steps.child_uid(ledger.uid, call.id)))
    await settle(ledger)


async def restart(ledger: Ledger) -> None:
    """Carry on an interrupted or failed turn, with a fresh budget."""
    turn = ledger.turn
    turn.ending, turn.resuming, turn.spent, turn.effort = None, False, Spent(), Effort()
    turn.started_at = time.time()
    turn.spent.clock_start = ledger.root.turn.spent.clock
    if turn.verdict and turn.verdict.status == "failed":
        turn.verdict = None
    if not ledger.parent:
        ledger.announce(TurnStarted(resumed=True))
        await ledger.tx.run(
            "UPDATE turns SET run_seq = $3 WHERE session = $1 AND id = $2", ledger.uid, turn.id, ledger.seq
        )


def failed(error: PerdureError) -> Verdict:
    return Verdict(status="failed", error=Failure.of(error))


async def end(ledger: Ledger, verdict: Verdict) -> None:
    turn = ledger.turn
    shown = await _keep_shown_text(ledger)
    final = FinalEvent(
        answer=verdict.answer or shown, status=verdict.status, usage=turn.usage, error=verdict.error
    )
    ledger.add("final", final)
    run = EndedRun(
        uid=ledger.uid,
        session_id=ledger.head.id,
        turn_id=turn.id,
        agent=ledger.head.agent,
        epoch=ledger.epoch,
        status=verdict.status,
        error_type=verdict.error.type if verdict.error else None,
        usage=turn.usage,
        started_at=turn.started_at,
        ended_at=time.time(),
        traceparent=turn.terms.traceparent,
    )
    ledger.root.head.ended = [*ledger.root.head.ended[-MAX_UNCOLLECTED:], run]
    turn.ending, turn.stopping = verdict.status, False
    ledger.epoch += 1
    ledger.writer = None
    if ledger.parent:
        await _answer_parent(ledger, ledger.parent, verdict)


async def _keep_shown_text(ledger: Ledger) -> str:
    """Store the tokens of an unfinished reply as a step that is marked as cut short."""
    draft, ledger.head.draft = ledger.head.draft, None
    if draft is None or draft == ledger.seq:
        return ""
    await ledger.save()
    rows = await ledger.tx.all(
        "SELECT kind, body FROM entries WHERE session = $1 AND seq > $2 ORDER BY seq", ledger.uid, draft
    )
    text, reasoning = (
        "".join(from_json(body) for kind, body in rows if kind == wanted) for wanted in ("text", "reasoning")
    )
    if text or reasoning:
        steps.add_final(ledger, ChatMessage("assistant", text, reasoning=reasoning, interrupted=True))
    return text


async def _answer_parent(child: Ledger, parent: Ledger, verdict: Verdict) -> None:
    assert child.head.parent
    call = await steps.get_call(parent.tx, parent.uid, child.head.parent.call_id)
    if verdict.status == "interrupted":
        await steps.move(parent, call, "pending")
    elif verdict.error:
        fault = f"The agent failed. {verdict.error.type}"
        fault += "" if child.head.parent.redact else f": {verdict.error.message}"
        await steps.add_result(parent, call, ToolResult.error(call.bare, "execution", fault))
    else:
        result = ToolResult(tool_call_id=call.id, name=call.name, content=verdict.answer)
        await steps.add_result(parent, call, result)
    await settle(parent)


async def plan(reader: Reader, session: Snapshot) -> Plan:
    head = session.head
    due: Plan = {"next": head.due, "epoch": session.epoch, "ticket": head.ticket, "status": head.status}
    if head.due == "model":
        turn = session.turn
        due["label"] = f"{turn.agent}, step {turn.spent.steps + (not turn.effort.counted)}"
    elif head.step and head.due == "tools":
        rows = await reader.all(
            "SELECT id, name, substr(arguments, 1, $3) FROM calls WHERE session = $1 AND step = $2"
            f" AND state = ANY($4) ORDER BY place LIMIT {MAX_PLANNED_CALLS}",
            session.uid,
            head.step.seq,
            PREVIEW_BYTES + 1,
            [*steps.LIVE] if session.turn.stopping else ["pending", "waiting", *steps.LIVE],
        )
        due["calls"] = [
            {"id": call_id, "name": shorten(name, 64), "arguments": preview(arguments)}
            for call_id, name, arguments in rows
        ]
        if head.step.sequential:
            due["sequential"] = True
    return due

"""Starting a session from a memory: an import or a fork."""

import secrets

from perdure.events import FinalEvent
from perdure.memory import ActionStep, Compaction, FinalStep, Memory, TaskStep
from perdure.principal import Principal
from perdure.prompts import repaired
from perdure.store import steps
from perdure.store.head import Terms, ToolChanges, Turn
from perdure.store.ledger import Ledger


async def seed(ledger: Ledger, memory: Memory, principal: Principal) -> None:
    """No call in the memory will run: one that lacks a result is given one that says so."""
    head = ledger.head
    head.tools = ToolChanges(added=memory.added_tools, removed=memory.removed_tools)
    head.skills, head.usage, head.steps = memory.skills, memory.usage, len(memory.steps)
    if state := memory.state:
        await steps.write_state(ledger, state)
    turn: Turn | None = None
    for index in range(len(memory.steps) + 1):
        if memory.compaction and memory.compaction.steps == index:
            compaction = Compaction(steps=index, messages=repaired(memory.compaction.messages, "compaction"))
            head.compacted = ledger.add("compaction", compaction, by=("", head.agent))
        if index == len(memory.steps):
            break
        step = memory.steps[index]
        if starts := turn is None or (isinstance(step, TaskStep) and step.turn_id != turn.id):
            turn_id = step.turn_id or secrets.token_hex(8)
            terms = Terms(principal=principal)
            head.turn = Turn(id=turn_id, ticket=0, first_seq=ledger.seq + 1, agent=head.agent, terms=terms)
        turn = ledger.turn
        step = step.model_copy(update={"turn_id": turn.id})
        if isinstance(step, TaskStep):
            head.title = head.title or step.task[:80]
            ledger.add("task" if starts else "steer", step)
            continue
        ledger.seq += 1  # A gap tells viewers that no tokens came before the reply.
        if isinstance(step, ActionStep):
            await _add_action(ledger, step)
        else:
            ledger.add("reply", step, by=(turn.id, step.agent_name))
    if turn:
        last = memory.steps[-1]
        turn.ending = "completed" if isinstance(last, FinalStep) and not last.interrupted else "interrupted"
        if turn.resumable:
            ledger.add("final", FinalEvent(answer="", status="interrupted"))
            await ledger.tx.run(
                "INSERT INTO turns (session, id, ticket, first_seq, run_seq, terms)"
                " VALUES ($1, $2, 0, $3, $3, $4)",
                ledger.uid,
                turn.id,
                turn.first_seq,
                turn.terms.model_dump_json(),
            )


async def _add_action(ledger: Ledger, step: ActionStep) -> None:
    turn, by = ledger.turn, (ledger.turn.id, step.agent_name)
    seq = ledger.add("reply", step.model_copy(update={"tool_results": [], "running": []}), by=by)
    await steps.insert_calls(ledger, seq, step.tool_calls, "done")
    results = step.settled_results
    for call, result in zip(step.tool_calls, results, strict=True):
        ledger.add("result", result, by=by)
        if result.error_kind == "outcome_unknown":
            turn.unknown.append(steps.digest(call.name, call.arguments))
    ledger.add("close", str(seq), by=by)
    transfers = (result.effects.transfer_to for result in results if result.effects)
    turn.agent = next(filter(None, transfers), turn.agent)

"""What a tool call writes. Its body starts only after a claim here, which is why it runs at most once."""

from dataclasses import dataclass

from perdure.events import ToolProgressEvent
from perdure.memory import TaskStep, ToolResult
from perdure.messages import ToolCall
from perdure.plans import Child
from perdure.store import budget, steps, turns
from perdure.store.database import Tx
from perdure.store.head import Head, Parent, Rules, Terms
from perdure.store.ledger import Ledger, Snapshot, create
from perdure.store.replies import Grant
from perdure.store.steps import Call

MAX_LOST_ATTEMPTS = 5
MAX_DEPTH = 5


@dataclass(frozen=True)
class Claim:
    """`token` names one attempt. A call that is safe to repeat has no `fingerprints`."""

    token: str
    fingerprints: frozenset[str]


def may_begin(session: Snapshot, epoch: int, call: Call) -> bool:
    return call.state == "pending" and session.epoch == epoch and not session.turn.stopping


async def claim(ledger: Ledger, call: Call, epoch: int, claim: Claim) -> Grant | None:
    if call.state == "running" and call.claim == claim.token:  # The answer to our first try was lost.
        return Grant.of(ledger)
    if not may_begin(ledger, epoch, call):
        return None
    if not claim.fingerprints.isdisjoint(ledger.root.turn.unknown):
        text = (
            "The call was refused: an earlier one with the same arguments has an unknown outcome, "
            "so it may already have taken effect. Check by other means, or tell the user."
        )
        await steps.add_result(ledger, call, ToolResult.error(call.bare, "not_run", text))
        return None
    if (left := budget.seconds_left(ledger)) is not None and left <= 0:
        await steps.add_result(ledger, call, ToolResult.missing(call.bare, began=False))
        return None
    call.claim, call.attempts = claim.token, call.attempts + 1
    await steps.move(ledger, call, "running")
    return Grant.of(ledger)


async def finish(ledger: Ledger, call: Call, claim: Claim, until: float, result: ToolResult) -> None:
    if call.claim != claim.token:
        ledger.add("late", result)
    elif call.state == "running":
        budget.charge(ledger, until)
        await _conclude(ledger, call, claim.fingerprints, result)


async def _conclude(ledger: Ledger, call: Call, fingerprints: frozenset[str], result: ToolResult) -> None:
    if result.error_kind == "outcome_unknown":
        ledger.root.turn.unknown += fingerprints
    await steps.add_result(ledger, call, result)


async def release(ledger: Ledger, call: Call, claim: Claim, until: float) -> None:
    """The body raised, and its author asked for retries."""
    if call.state == "running" and call.claim == claim.token:
        budget.charge(ledger, until)
        call.failures += 1
        await steps.move(ledger, call, "pending")


async def renew(tx: Tx, tokens: list[str]) -> None:
    # One locked row must not hold up the rest. Its session is locked too, so nobody can reap it meanwhile.
    await tx.run(
        "UPDATE calls SET beat = beat + 1 WHERE (root, id) IN"
        " (SELECT root, id FROM calls WHERE state = 'running' AND claim = ANY($1) FOR UPDATE SKIP LOCKED)",
        tokens,
    )


async def reap(ledger: Ledger, call: Call, seen: Call, fingerprints: frozenset[str]) -> None:
    """Take away a claim that has not been renewed since it was `seen`."""
    if call.state != "running" or (call.claim, call.beat) != (seen.claim, seen.beat):
        return
    call.claim = None
    if not fingerprints and call.attempts - call.failures < MAX_LOST_ATTEMPTS:
        await steps.move(ledger, call, "pending")
        return
    text = (
        "The worker was lost while this call ran, so its outcome is unknown: "
        "it may or may not have taken effect. Do not repeat it."
    )
    await _conclude(ledger, call, fingerprints, ToolResult.error(call.bare, "outcome_unknown", text))


async def show_progress(ledger: Ledger, call: Call, events: list[ToolProgressEvent]) -> None:
    for event in events if call.state == "running" else ():
        ledger.announce(event)


async def delegate(
    ledger: Ledger,
    call: Call,
    asked: ToolCall,
    agent: str,
    rules: Rules,
    redact: bool,
    traceparent: str | None,
) -> None:
    """Give the call to a sub-agent, or resume the one that an interrupt stopped. Its ending is the result."""
    if len(ledger.lineage) > MAX_DEPTH:
        text = f"Sub-agents may nest at most {MAX_DEPTH} deep. Do this task yourself."
        await steps.add_result(ledger, call, ToolResult.error(call.bare, "not_run", text))
        return
    uid, turn = steps.child_uid(ledger.uid, call.id), ledger.turn
    path = [
        *(ledger.head.parent.path if ledger.head.parent else ()),
        (turn.agent, call.name, ledger.head.skills),
    ]
    head = Head(
        id=ledger.head.id,
        agent=agent,
        workflow_id=_child_workflow_id(ledger, call),
        parent=Parent(uid=ledger.uid, call_id=call.id, path=path, redact=redact),
        rules=rules,
    )
    await create(ledger.tx, uid, turn.terms.principal.owner, head)
    call.attempts += 1
    await steps.move(ledger, call, "delegated")
    child = await ledger.relative(uid)
    terms = Terms(principal=turn.terms.principal, request=turn.terms.request, traceparent=traceparent)
    if child.head.turn:
        child.turn.terms = terms
        await turns.restart(child)
        await turns.settle(child)
    else:
        await turns.start(child, turn.id, 0, terms, TaskStep(turn_id=turn.id, task=asked.arguments["task"]))


def _child_workflow_id(parent: Snapshot, call: Call) -> str:
    return f"{parent.head.workflow_id[:160]}/{call.name}/{steps.digest(parent.uid, call.id)}"


def child_of(parent: Snapshot, call: Call, store: str) -> Child:
    return {
        "workflow_id": _child_workflow_id(parent, call),
        "start": {"session": steps.child_uid(parent.uid, call.id), "store": store, "ticket": 0},
    }

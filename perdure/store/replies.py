"""What a model call writes. Each attempt becomes the session's one writer, shutting out those before it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic_core import to_json

from perdure.errors import (
    ModelConnectionError,
    ModelContextLengthError,
    ModelOutputError,
    PerdureError,
)
from perdure.memory import Compaction
from perdure.messages import ChatMessage, FinishReason, Usage
from perdure.plans import Work
from perdure.policies import RetryPolicy
from perdure.store import budget, inbox, steps, turns
from perdure.store.database import Reader, Tx
from perdure.store.head import Effort, Verdict
from perdure.store.ledger import ADD_ENTRY, Ledger, Snapshot, root_of

MAX_LOST_ATTEMPTS = 10
MAX_FAULTS = 3

Token = tuple[Literal["text", "reasoning"], str]


@dataclass(frozen=True)
class Grant:
    """Leave to do one piece of work: the turn's clock at its start, and the time that the budget allows."""

    clock: float
    seconds_left: float | None

    @classmethod
    def of(cls, ledger: Ledger) -> "Grant":
        return cls(budget.clock(ledger), budget.seconds_left(ledger))


@dataclass(frozen=True)
class Spending:
    """What an attempt has used, and the tokens that it has not stored yet."""

    until: float
    usage: Usage | None = None
    tokens: Sequence[Token] = ()


@dataclass(frozen=True)
class Tokens:
    uid: str
    writer: str
    turn_id: str
    agent: str
    tokens: Sequence[Token]


async def begin(ledger: Ledger, work: Work, epoch: int, writer: str) -> Grant | None:
    """None if that work is no longer due, or the turn cannot afford it."""
    head = ledger.head
    if ledger.epoch != epoch or head.due != work:
        return None
    effort = ledger.turn.effort
    effort.lost += ledger.writer is not None
    if effort.lost >= MAX_LOST_ATTEMPTS:
        error = ModelConnectionError(f"The model call was lost with its worker {effort.lost} times.")
        ledger.turn.verdict = turns.failed(error)
        return None
    if not budget.afford(ledger, steps=int(work == "model" and not effort.counted)):
        return None
    ledger.writer = writer
    _drop_draft(ledger)
    if work == "model":
        await inbox.take_steering(ledger)
        effort.counted, head.draft, head.offered = True, ledger.seq, head.tools
    return Grant.of(ledger)


def count_call(ledger: Ledger, model: str) -> int:
    number = ledger.head.model_calls.get(model, 0)
    ledger.head.model_calls[model] = number + 1
    return number


def _drop_draft(ledger: Ledger) -> None:
    if ledger.head.draft not in (None, ledger.seq):
        ledger.add("reset", "")
    ledger.head.draft = None


async def add_tokens(tx: Tx, batch: Sequence[Tokens]) -> None:
    """Store the tokens of many sessions at once. Those of an attempt that was shut out are dropped."""
    by_writer: Mapping[str, Tokens] = {item.writer: item for item in batch}
    # A family is locked through its root, and one order keeps two such batches from a deadlock.
    rows = await tx.all(
        "SELECT writer, seq FROM sessions WHERE uid = ANY($1) ORDER BY uid FOR UPDATE",
        [uid for item in batch for uid in {root_of(item.uid), item.uid}],
    )
    current = [(by_writer[writer], seq) for writer, seq in rows if writer in by_writer]
    await tx.many(
        "UPDATE sessions SET seq = $2 WHERE uid = $1", [(i.uid, seq + len(i.tokens)) for i, seq in current]
    )
    await tx.many(
        ADD_ENTRY,
        [
            (item.uid, position, kind, item.turn_id, item.agent, to_json(text).decode())
            for item, seq in current
            for position, (kind, text) in enumerate(item.tokens, seq + 1)
        ],
    )
    tx.touched.update(item.uid for item, _ in current)


async def shut_out(reader: Reader, sessions: Sequence[Snapshot]) -> list[Snapshot]:
    """Those that no longer have the writer that they show."""
    rows = await reader.all(
        "SELECT writer FROM sessions WHERE uid = ANY($1)", [each.uid for each in sessions]
    )
    writers = {row[0] for row in rows}
    return [each for each in sessions if each.writer not in writers]


def release(ledger: Ledger, writer: str, spending: Spending) -> bool:
    """End an attempt. False if it was shut out, and so may record nothing."""
    if ledger.writer != writer:
        return False
    ledger.writer = None
    budget.charge(ledger, spending.until, spending.usage)
    for kind, text in spending.tokens:
        ledger.add(kind, to_json(text).decode())
    return True


async def accept(
    ledger: Ledger, message: ChatMessage, finish_reason: FinishReason | None, sequential: bool
) -> None:
    turn = ledger.turn
    last, turn.effort = turn.effort.last, Effort()
    if not message.tool_calls:
        steps.add_final(ledger, message, finish_reason)
        turn.verdict = Verdict(status="max_steps" if last else "completed", answer=message.content)
        return
    await steps.add_action(ledger, message, finish_reason, sequential)
    budget.afford(ledger, tool_calls=sum(call.name != steps.FINAL_ANSWER for call in message.tool_calls))


async def discard(ledger: Ledger, fault: str) -> None:
    """Drop a reply that cannot be used, and have the model told why."""
    _drop_draft(ledger)
    faults = ledger.turn.effort.faults
    faults.append(fault)
    if len(faults) >= MAX_FAULTS:
        error = ModelOutputError(f"The model gave {len(faults)} unusable replies in a row. {fault}")
        ledger.turn.verdict = turns.failed(error)


def fail(
    ledger: Ledger, error: PerdureError, policy: RetryPolicy | None, may_summarise: bool
) -> float | None:
    """Record a failed attempt. Returns the wait before the next, if there is to be one."""
    head, effort = ledger.head, ledger.turn.effort
    if isinstance(error, ModelContextLengthError) and may_summarise and not effort.overflowed:
        effort.overflowed = head.compact = True
        return None
    effort.failures += 1
    if policy and error.retryable:
        delay = policy.delay(effort.failures, error.retry_after)
        if delay is not None:
            return delay
    ledger.turn.verdict = turns.failed(error)
    return None


async def compact(ledger: Ledger, messages: list[ChatMessage] | None) -> None:
    """From now on `messages` stand for the steps so far. None leaves the prompt as it is."""
    head = ledger.head
    head.compact, ledger.turn.effort.failures = False, 0
    if messages is not None:
        # A hook may compact at every step, and only the latest copy is of use.
        await ledger.tx.run(
            "UPDATE entries SET kind = 'void', body = '' WHERE session = $1 AND seq = $2",
            ledger.uid,
            head.compacted,
        )
        head.compacted = ledger.add("compaction", Compaction(steps=head.steps, messages=messages))


async def begin_report(ledger: Ledger) -> bool:
    """False once callbacks have been lost with their worker so often that they must be the cause."""
    ledger.head.report_attempts += bool(ledger.head.unreported)
    return ledger.head.report_attempts <= MAX_LOST_ATTEMPTS


async def reported(ledger: Ledger, spans: list[tuple[int, int]], error: PerdureError | None) -> None:
    """Callbacks have seen these steps. If one raised, the turn fails, and keeps its answer for a resume."""
    head = ledger.head
    if spans and spans[0] in head.unreported:  # Otherwise another attempt has finished first.
        head.unreported, head.report_attempts = [span for span in head.unreported if span not in spans], 0
        if error and head.due != "tools" and head.running and spans[-1][0] >= ledger.turn.first_seq:
            await turns.end(ledger, turns.failed(error))

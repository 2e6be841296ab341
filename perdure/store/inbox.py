"""What people ask of a session. Order, duplicates and refusals are settled here, before any signal."""

from dataclasses import dataclass

from pydantic_core import from_json, to_json

from perdure.errors import NotFoundError, NothingToResumeError, SessionBusyError
from perdure.memory import TaskStep
from perdure.principal import Principal
from perdure.store import turns
from perdure.store.database import Reader
from perdure.store.head import Terms, ToolChanges
from perdure.store.ledger import Ledger, Snapshot, row_of


@dataclass(frozen=True)
class Message:
    task: TaskStep
    terms: Terms
    dynamic_context: str | None = None
    steer: bool = False
    reject_if_busy: bool = False


async def send(ledger: Ledger, message: Message) -> None:
    head, task = ledger.head, message.task
    key = "FROM turns WHERE session = $1 AND id = $2", ledger.uid, task.turn_id
    if known := await ledger.tx.one(f"SELECT ticket {key[0]}", *key[1:]):
        if known[0] or head.running:
            return
        await ledger.tx.run(f"DELETE {key[0]}", *key[1:])  # An imported turn was never sent to this session.
    if message.reject_if_busy and (head.running or head.queued):
        raise SessionBusyError(f"Session {head.id!r} is busy with an earlier message.")
    ticket, was_running = ledger.take_ticket(), head.running
    steers = ledger.turn.id if message.steer and head.running and not ledger.turn.stopping else None
    queued = head.running or head.queued > 0
    if queued:
        head.queued += 1
    else:
        await turns.start(ledger, task.turn_id, ticket, message.terms, task)
    await ledger.tx.run(
        "INSERT INTO turns (session, id, ticket, steers, first_seq, run_seq, terms, dynamic_context, task)"
        " VALUES ($1, $2, $3, $4, $5, $5, $6, $7, $8)",
        ledger.uid,
        task.turn_id,
        ticket,
        steers,
        None if queued else ledger.seq,
        message.terms.model_dump_json(),
        message.dynamic_context and to_json(message.dynamic_context).decode(),
        task.model_dump_json() if queued else None,
    )
    head.title = head.title or task.task[:80]
    head.held = False
    if not was_running:
        await offer_anew(ledger)


async def queued(reader: Reader, uid: str) -> list[TaskStep]:
    rows = await reader.all(
        "SELECT task FROM turns WHERE session = $1 AND first_seq IS NULL ORDER BY ticket", uid
    )
    return [TaskStep.model_validate_json(task) for (task,) in rows]


async def take_steering(ledger: Ledger) -> None:
    """Join the messages that were sent to steer this turn. Any that come too late are turns of their own."""
    if not ledger.head.queued:
        return
    mine = "session = $1 AND first_seq IS NULL AND steers = $2"
    rows = await ledger.tx.all(
        f"SELECT task FROM turns WHERE {mine} ORDER BY ticket", ledger.uid, ledger.turn.id
    )
    for (task,) in rows:
        ledger.add("steer", TaskStep.model_validate_json(task).model_copy(update={"turn_id": ledger.turn.id}))
        ledger.head.queued -= 1
        ledger.head.steps += 1
    if rows:
        await ledger.tx.run(
            f"UPDATE turns SET joined = steers, first_seq = 0, task = NULL WHERE {mine}",
            ledger.uid,
            ledger.turn.id,
        )


async def interrupt(ledger: Ledger, ticket: int | None = None) -> bool:
    """`ticket` is the last request that came before the interrupt, if that reached us by a signal."""
    head = ledger.head
    ticket = head.ticket if ticket is None else ticket
    if not head.running or ledger.turn.ticket > ticket:
        return False
    head.held = head.ticket <= ticket
    await turns.stop(ledger)
    return True


async def interrupt_turn(ledger: Ledger, turn_id: str) -> bool:
    return ledger.turn.id == turn_id and await interrupt(ledger)


async def take_up(ledger: Ledger, chain: str) -> None:
    """A workflow has heard of every request so far. If another had the turn, that one was terminated."""
    head = ledger.head
    if head.running and head.chain not in (None, chain) and not ledger.turn.stopping:
        await turns.stop(ledger)
    head.chain, head.unseen = chain, False


async def offer_anew(ledger: Ledger) -> None:
    """Let whichever workflow comes next take up the turn."""
    ledger.head.chain = None
    ledger.needs_waking()


def nothing_to_resume(session_id: str) -> NothingToResumeError:
    return NothingToResumeError(f"Session {session_id!r} has no interrupted or failed turn to resume.")


async def resume(ledger: Ledger, principal: Principal | None = None) -> str:
    """`principal` is None for a bare signal, which keeps its order among signals and needs no ticket."""
    head, turn = ledger.head, ledger.head.turn
    if turn is None or not (head.running or turn.resumable):
        raise nothing_to_resume(head.id)
    if principal:
        turn.ticket = ledger.take_ticket()
        turn.terms = turn.terms.model_copy(update={"principal": principal})
        await offer_anew(ledger)
    head.held, turn.resuming = False, turn.stopping
    if turn.resumable:
        await turns.restart(ledger)
    return turn.id


async def change_tools(ledger: Ledger, add: list[str], remove: list[str]) -> None:
    tools = ledger.head.tools
    ledger.head.tools = ToolChanges(
        added=sorted({*tools.added, *add} - {*remove}), removed=sorted({*tools.removed, *remove} - {*add})
    )


@dataclass(frozen=True)
class Place:
    """Where a turn's entries begin, and where its latest run does. None until that run has begun."""

    session: Snapshot
    turn_id: str
    first_seq: int | None
    run_seq: int | None


async def locate(reader: Reader, uid: str, turn_id: str) -> Place:
    row = await reader.one(
        "SELECT joined, first_seq, run_seq FROM turns WHERE session = $1 AND id = $2", uid, turn_id
    )
    session = Snapshot(await row_of(reader, uid))
    if row is None:
        raise NotFoundError(f"Session {session.head.id!r} has no turn {turn_id!r}.")
    joined, first_seq, run_seq = row
    if joined:
        return await locate(reader, uid, joined)
    about_to_resume = session.turn.id == turn_id and session.turn.resuming
    return Place(session, turn_id, first_seq, None if about_to_resume else run_seq)


async def dynamic_context(reader: Reader, session: Snapshot) -> str:
    if not session.turn.terms.has_dynamic_context:
        return ""
    (row,) = await reader.all(
        "SELECT dynamic_context FROM turns WHERE session = $1 AND id = $2", session.uid, session.turn.id
    )
    return str(from_json(row[0]))

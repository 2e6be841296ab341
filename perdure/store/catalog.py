"""Which agents and sessions exist, and their upkeep."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from urllib.parse import quote

from perdure.errors import ConflictError, NotFoundError
from perdure.memory import Memory
from perdure.principal import Principal
from perdure.results import AgentInfo, Page, SessionInfo
from perdure.store.database import Reader, Row, Tx
from perdure.store.head import Head
from perdure.store.ledger import CHECK_SECONDS, COLUMNS, Ledger, Snapshot, create
from perdure.store.paging import page_of, position
from perdure.store.seeding import seed
from perdure.store.steps import digest

MAX_WORKFLOW_ID = 255  # The width of the column in Temporal's SQL schemas.
MAX_CHECK_SECONDS = 300

_BY_ID = "FROM sessions WHERE tenant_id = $1 AND user_id = $2 AND id = $3"
_INFO = "created_at, uid, updated_at, head"


@dataclass(frozen=True)
class Address:
    """How clients name a session. With no agent, it is whichever the session has."""

    principal: Principal
    id: str
    agent: str | None

    @cached_property
    def workflow_id(self) -> str:
        parts = [*self.principal.owner, self.id] if any(self.principal.owner) else [self.id]
        full = ":".join(["perdure", *(quote(part, safe="@") for part in parts)])
        return full if len(full) <= MAX_WORKFLOW_ID else f"{full[:200]}#{digest(full)}"

    def check(self, head: Head) -> None:
        if self.agent not in (None, head.agent):
            raise ConflictError(f"Session {self.id!r} belongs to agent {head.agent!r}, not {self.agent!r}.")


class BeingDeleted(Exception):
    """The id is free only once the deletion is finished, which anyone may do."""

    def __init__(self, session: Snapshot) -> None:
        self.session = session


async def find(reader: Reader, address: Address, *, deleted_too: bool = False) -> Snapshot | None:
    row = await reader.one(f"SELECT deleted, {COLUMNS} {_BY_ID}", *address.principal.owner, address.id)
    if row is None or (row[0] and not deleted_too):
        return None
    session = Snapshot(row[1:])
    address.check(session.head)
    return session


async def open_or_create(tx: Tx, address: Address, memory: Memory | None = None, key: str = "") -> Ledger:
    """`key` is a digest of the memory, so that starting twice from the same one is harmless."""
    query = f"SELECT deleted, {COLUMNS} {_BY_ID} FOR UPDATE", *address.principal.owner, address.id
    row, uid = await tx.one(*query), None
    if row is None:
        if address.agent is None:
            raise NotFoundError(f"There is no session {address.id!r}.")
        uid = secrets.token_hex(12)
        head = Head(id=address.id, agent=address.agent, workflow_id=address.workflow_id, seed=key)
        await create(tx, uid, address.principal.owner, head)
        (row,) = await tx.all(*query)
    ledger = Ledger(tx, row[1:])
    if row[0]:
        raise BeingDeleted(ledger)
    address.check(ledger.head)
    if memory is not None and ledger.uid == uid:
        await seed(ledger, memory, address.principal)
    elif memory is not None and ledger.head.seed != key:
        raise ConflictError(f"Session {address.id!r} already exists, and a memory can only start a new one.")
    return ledger


def _info(row: Row) -> SessionInfo:
    head = Head.model_validate_json(row[3])
    return SessionInfo(
        id=head.id,
        agent_name=head.agent,
        status=head.status,
        title=head.title,
        usage=head.usage,
        workflow_id=head.workflow_id,
        created_at=datetime.fromtimestamp(row[0], UTC),
        updated_at=datetime.fromtimestamp(row[2], UTC),
    )


async def describe(reader: Reader, address: Address) -> SessionInfo | None:
    row = await reader.one(f"SELECT {_INFO} {_BY_ID} AND deleted = 0", *address.principal.owner, address.id)
    return _info(row) if row else None


async def sessions(
    reader: Reader, principal: Principal, agent: str | None, after: str | None, limit: int
) -> Page[SessionInfo]:
    """Newest first."""
    rows = await reader.all(
        f"SELECT {_INFO} FROM sessions WHERE tenant_id = $1 AND user_id = $2 AND (created_at, uid) < ($3, $4)"
        f" AND root = uid AND deleted = 0{' AND agent = $6' if agent else ''}"
        " ORDER BY created_at DESC, uid DESC LIMIT $5",
        *principal.owner,
        *position(after, 1e18),
        limit + 1,
        *([agent] if agent else []),
    )
    return page_of(rows, limit, _info)


async def tombstone(tx: Tx, uid: str) -> None:
    """Nothing more can be read or written. If the deleter dies now, a worker finishes the job."""
    # The root first, as in every write.
    await tx.run(
        "UPDATE sessions SET deleted = 1, check_at = $2 WHERE uid = $1", uid, time.time() + CHECK_SECONDS
    )
    rows = await tx.all("UPDATE sessions SET deleted = 1, writer = NULL WHERE root = $1 RETURNING uid", uid)
    tx.touched.update(row[0] for row in rows)


async def expire(tx: Tx, agents: list[str], seconds: float, limit: int) -> int:
    """Mark sessions that have been at rest for that long as deleted, for the sweep to finish."""
    rows = await tx.all(
        "SELECT uid FROM sessions WHERE agent = ANY($1) AND created_at < $2 AND updated_at < $2"
        " AND check_at IS NULL AND root = uid LIMIT $3 FOR UPDATE SKIP LOCKED",
        agents,
        time.time() - seconds,
        limit,
    )
    for (uid,) in rows:
        await tombstone(tx, uid)
    return len(rows)


async def purge(tx: Tx, uid: str) -> None:
    for table in ("entries", "turns", "states"):
        await tx.run(f"DELETE FROM {table} WHERE session IN (SELECT uid FROM sessions WHERE root = $1)", uid)
    for table in ("calls", "approvals", "sessions"):
        await tx.run(f"DELETE FROM {table} WHERE root = $1", uid)


async def prune(ledger: Ledger) -> None:
    """Delete the tokens of finished turns. Their replies hold the same text."""
    head = ledger.head
    end = ledger.turn.first_seq if head.running else ledger.seq
    if end > head.pruned:
        await ledger.tx.run(
            "DELETE FROM entries WHERE session = $1 AND seq > $2 AND seq <= $3"
            " AND kind IN ('text', 'reasoning')",
            ledger.uid,
            head.pruned,
            end,
        )
        head.pruned = end


async def unfinished(reader: Reader) -> list[Snapshot]:
    rows = await reader.all(f"SELECT {COLUMNS} FROM sessions WHERE check_at IS NOT NULL AND deleted = 0")
    return [Snapshot(row) for row in rows]


@dataclass(frozen=True)
class Stalled:
    session: Snapshot
    deleted: bool


async def take_stalled(tx: Tx, agents: list[str], limit: int) -> list[Stalled]:
    """Sessions that have work due and stand still. The longer one has, the later it comes up again."""
    now = time.time()
    rows = await tx.all(
        f"SELECT updated_at, deleted, {COLUMNS} FROM sessions WHERE check_at < $1 AND agent = ANY($2)"
        " ORDER BY check_at LIMIT $3 FOR UPDATE SKIP LOCKED",
        now,
        agents,
        limit,
    )
    await tx.many(
        "UPDATE sessions SET check_at = $2 WHERE uid = $1 AND check_at IS NOT NULL",
        [(row[2], now + min(max((now - row[0]) / 2, CHECK_SECONDS), MAX_CHECK_SECONDS)) for row in rows],
    )
    return [
        Stalled(Snapshot(row[2:]), bool(row[1])) for row in rows if row[1] or now - row[0] >= CHECK_SECONDS
    ]


async def register(tx: Tx, agents: Sequence[AgentInfo]) -> None:
    await tx.many(
        "INSERT INTO agents VALUES ($1, $2, $3)"
        " ON CONFLICT (name) DO UPDATE SET info = excluded.info, seen_at = excluded.seen_at",
        sorted((agent.name, agent.model_dump_json(), time.time()) for agent in agents),
    )


async def report_alive(tx: Tx, agents: list[str]) -> None:
    await tx.many(
        "UPDATE agents SET seen_at = $2 WHERE name = $1", [(a, time.time()) for a in sorted(agents)]
    )


async def agents(reader: Reader) -> list[AgentInfo]:
    return [
        AgentInfo.model_validate_json(info).model_copy(update={"seen_at": datetime.fromtimestamp(seen, UTC)})
        for info, seen in await reader.all("SELECT info, seen_at FROM agents ORDER BY name")
    ]

"""A session inside one transaction: its head, and the entries being added to its log."""

import time
from typing import Literal

from pydantic import BaseModel

from perdure.errors import NotFoundError
from perdure.events import BaseEvent
from perdure.store.database import Reader, Row, Tx
from perdure.store.head import EndedRun, Head, Turn

CHECK_SECONDS = 2.0
"""How long a session with work due may stand still before a worker asks Temporal about it."""

Kind = Literal[
    "task",  # A TaskStep that starts a turn.
    "steer",  # A TaskStep that joins one.
    "text",  # Tokens, as a JSON string. They are pruned later, and the reply stands in for them.
    "reasoning",
    "reset",  # The tokens since the last reply are void.
    "reply",  # A FinalStep, or an ActionStep without its results.
    "result",
    "close",  # The step whose reply is at the given position has all its results.
    "compaction",
    "void",  # A compaction that a later one replaced.
    "event",  # An event that adds nothing to the transcript.
    "final",
    "late",  # A result that came after its call was given up. Only operators read it.
]
ADD_ENTRY = "INSERT INTO entries (session, seq, kind, turn, agent, body) VALUES ($1, $2, $3, $4, $5, $6)"
COLUMNS = "uid, seq, epoch, writer, check_at, head"


def root_of(uid: str) -> str:
    return uid.partition(".")[0]


def gone() -> NotFoundError:
    return NotFoundError("The session has been deleted.")


class Snapshot:
    """A session's row.

    Attributes:
        seq: The position of the last entry in its log.
        epoch: How many times a turn has ended.
        writer: The one model attempt that may add tokens and a reply.
    """

    uid: str
    seq: int
    epoch: int
    writer: str | None
    check_at: float | None

    def __init__(self, row: Row) -> None:
        self.uid, self.seq, self.epoch, self.writer, self.check_at, head = row
        self.head = Head.model_validate_json(head)

    @property
    def turn(self) -> Turn:
        assert self.head.turn, "The session has had no turn."
        return self.head.turn


async def row_of(reader: Reader, uid: str, lock: str = "") -> Row:
    row = await reader.one(f"SELECT {COLUMNS} FROM sessions WHERE uid = $1 AND deleted = 0{lock}", uid)
    if row is None:
        raise gone()
    return row


class Ledger(Snapshot):
    """A session and its sub-agents are one family, which is locked through its root and saved together."""

    def __init__(self, tx: Tx, row: Row, parent: "Ledger | None" = None) -> None:
        super().__init__(row)
        self.tx = tx
        self.parent = parent
        self.lineage: list[Ledger] = [self, *(parent.lineage if parent else ())]
        self.root = self.lineage[-1]
        self._family: dict[str, Ledger] = parent._family if parent else {}
        self._family[self.uid] = self
        self._stored = tuple(row[1:])
        self._entries: list[Row] = []
        self.collected: list[EndedRun] | None = None
        """Where a worker has set a list, saving moves the family's endings into it."""

    @staticmethod
    async def open(tx: Tx, uid: str) -> "Ledger":
        root = Ledger(tx, await row_of(tx, root_of(uid), " FOR UPDATE"))
        return await root.relative(uid)

    async def relative(self, uid: str) -> "Ledger":
        """A sub-agent's uid is its parent's, a dot, and a key."""
        if uid not in self._family:
            parent = await self.relative(uid.rpartition(".")[0])
            Ledger(self.tx, await row_of(self.tx, uid), parent)
        return self._family[uid]

    def add(self, kind: Kind, body: BaseModel | str, *, by: tuple[str, str] | None = None) -> int:
        """Append an entry under the current turn and agent, or those of `by`. Returns its position."""
        text = body if isinstance(body, str) else body.model_dump_json()
        self.seq += 1
        self._entries.append((self.uid, self.seq, kind, *(by or (self.turn.id, self.turn.agent)), text))
        return self.seq

    def announce(self, event: BaseEvent) -> None:
        """Show an event to viewers, who follow the root's log."""
        event.parent_call_id = self.head.parent.call_id if self.head.parent else None
        self.root.add("event", event, by=(self.root.turn.id, self.turn.agent))

    def take_ticket(self) -> int:
        self.head.ticket += 1
        return self.head.ticket

    def needs_waking(self) -> None:
        """Have workers wake the workflow soon, in case the client dies before its signal."""
        self.head.unseen = True
        self.check_at = time.time() + CHECK_SECONDS

    async def save(self) -> None:
        if self.collected is not None:
            self.collected += self.root.head.ended
            self.root.head.ended = []
        for ledger in self._family.values():
            await ledger._save_own()

    async def _save_own(self) -> None:
        head, now = self.head, time.time()
        watched = head.due != "rest" and not self.parent
        self.check_at = (self.check_at or now + CHECK_SECONDS) if watched else None
        row = self.seq, self.epoch, self.writer, self.check_at, head.model_dump_json()
        if row == self._stored:
            return
        if self._entries:
            await self.tx.many(ADD_ENTRY, self._entries)
        await self.tx.run(
            "UPDATE sessions SET seq = $2, epoch = $3, writer = $4, check_at = $5, head = $6,"
            " stopping = $7, updated_at = $8 WHERE uid = $1",
            self.uid,
            *row,
            int(bool(head.turn and head.turn.stopping)),
            now,
        )
        self._stored, self._entries = row, []
        self.tx.touched.add(self.uid)


async def create(tx: Tx, uid: str, owner: tuple[str, str], head: Head) -> None:
    """Does nothing if the owner has a session of that id. A sub-agent has no id to be found by."""
    await tx.run(
        "INSERT INTO sessions (uid, root, tenant_id, user_id, id, agent, created_at, updated_at, head)"
        " VALUES ($1, $2, $3, $4, $5, $6, $7, $7, $8) ON CONFLICT DO NOTHING",
        uid,
        root_of(uid),
        *owner,
        None if head.parent else head.id,
        head.agent,
        time.time(),
        head.model_dump_json(),
    )

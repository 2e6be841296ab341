"""Where a session stands. It is stored as JSON in the session's row, and its size does not grow with age."""

import time

from pydantic import BaseModel, Field

from perdure.context import RequestInfo
from perdure.errors import Failure
from perdure.events import Ending
from perdure.messages import Usage
from perdure.plans import Work
from perdure.policies import TurnBudget
from perdure.principal import Principal
from perdure.results import SessionStatus


class Terms(BaseModel, frozen=True):
    """What travels with a message."""

    principal: Principal = Principal()
    budget: TurnBudget | None = None
    request: RequestInfo | None = None
    has_dynamic_context: bool = False
    traceparent: str | None = None


class Rules(BaseModel, frozen=True):
    """What the store must know of the agent's code. Workers refresh it, so a deploy takes effect."""

    budget: TurnBudget | None = None
    callbacks: bool = False
    compaction_hook: bool = False


class Spent(BaseModel):
    """`clock` runs on the root only. A sub-agent notes in `clock_start` where that stood when it began."""

    steps: int = 0
    tool_calls: int = 0
    tokens: int = 0
    clock: float = 0
    clock_start: float = 0


class Verdict(BaseModel, frozen=True):
    """How a turn will end, once its open step is closed and its callbacks have run."""

    status: Ending
    answer: str = ""
    error: Failure | None = None


class Effort(BaseModel):
    """The attempts at the next reply.

    Attributes:
        counted: The budget has been charged for this step.
        last: No steps are left, so tools are off.
        faults: What was wrong with discarded replies. The model is told.
        overflowed: The prompt was too long once already.
    """

    counted: bool = False
    last: bool = False
    lost: int = 0
    failures: int = 0
    faults: list[str] = Field(default_factory=list)
    overflowed: bool = False


class Turn(BaseModel):
    """The turn that started last.

    Attributes:
        ticket: The request that last set it going. An older interrupt is not meant for it.
        stopping: It was interrupted, and ends when its running tools have.
        resuming: A resume came while it was stopping.
        last_calls: A digest of the previous step's calls.
        unknown: Digests of calls with unknown outcomes, which may not be repeated.
    """

    id: str
    ticket: int
    first_seq: int
    agent: str
    terms: Terms
    started_at: float = Field(default_factory=time.time)
    ending: Ending | None = None
    stopping: bool = False
    resuming: bool = False
    verdict: Verdict | None = None
    spent: Spent = Field(default_factory=Spent)
    effort: Effort = Field(default_factory=Effort)
    usage: Usage | None = None
    last_calls: str = ""
    unknown: list[str] = Field(default_factory=list)

    @property
    def resumable(self) -> bool:
        return self.ending in ("interrupted", "failed")


class EndedRun(BaseModel, frozen=True):
    """An ending, kept until one worker collects it for metrics and traces. Clients end turns too."""

    uid: str
    session_id: str
    turn_id: str
    agent: str
    epoch: int
    status: Ending
    error_type: str | None
    usage: Usage | None
    started_at: float
    ended_at: float
    traceparent: str | None


class OpenStep(BaseModel):
    """A reply whose calls do not all have results. `live` counts those that are being carried out."""

    seq: int
    open: int
    live: int = 0
    sequential: bool = False
    repeated: bool = False
    has_effects: bool = False


class Parent(BaseModel, frozen=True):
    """The call that started a sub-agent. `path` leads there from the root: (agent, tool, skills) a level."""

    uid: str
    call_id: str
    path: list[tuple[str, str, list[str]]]
    redact: bool = False


class ToolChanges(BaseModel, frozen=True):
    added: list[str] = Field(default_factory=list)
    removed: list[str] = Field(default_factory=list)


class Head(BaseModel):
    """A session, apart from its log.

    Attributes:
        seed: A digest of the memory that the session started from.
        ticket: The number of requests accepted.
        unseen: The workflow may not have heard of the latest request.
        chain: The first run of the workflow that took up the turn. Any other means that it was terminated.
        held: An interrupt holds the queue.
        draft: The position after which tokens belong to a reply that is not stored yet.
        unreported: The first and last positions of steps that callbacks have not seen.
        compacted, pruned: The latest compaction, and the end of the stretch whose tokens are deleted.
        offered: `tools` as it was for the latest model call.
        model_calls: Attempts so far, for each model.
    """

    id: str
    agent: str
    workflow_id: str
    parent: Parent | None = None
    title: str = ""
    seed: str = ""
    rules: Rules = Rules()
    ticket: int = 0
    unseen: bool = False
    chain: str | None = None
    queued: int = 0
    held: bool = False
    turn: Turn | None = None
    step: OpenStep | None = None
    steps: int = 0
    draft: int | None = None
    approvals: int = 0
    ended: list[EndedRun] = Field(default_factory=list)
    unreported: list[tuple[int, int]] = Field(default_factory=list)
    report_attempts: int = 0
    compact: bool = False
    compacted: int = 0
    pruned: int = 0
    has_state: bool = False
    skills: list[str] = Field(default_factory=list)
    tools: ToolChanges = ToolChanges()
    offered: ToolChanges = ToolChanges()
    model_calls: dict[str, int] = Field(default_factory=dict)
    usage: Usage | None = None

    def adopt(self, rules: Rules) -> None:
        self.compact |= rules.compaction_hook and not self.rules.compaction_hook
        self.rules = rules

    @property
    def running(self) -> bool:
        return self.turn is not None and self.turn.ending is None

    @property
    def status(self) -> SessionStatus:
        if self.running:
            return "waiting_approval" if self.approvals else "running"
        if self.turn and (self.turn.ending == "interrupted" or self.turn.ending == "failed"):
            return self.turn.ending
        return "idle"

    @property
    def due(self) -> Work:
        if self.running and self.step:
            return "tools"
        if self.unreported:
            return "callbacks"
        if not self.running:
            return "rest"
        return "compact" if self.compact else "model"

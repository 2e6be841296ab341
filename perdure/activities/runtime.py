"""What all the activities of one worker process share."""

import asyncio
import contextvars
import math
import sys
import time
from collections import OrderedDict, deque
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from perdure.activities.fence import Fence
from perdure.activities.leases import Leases
from perdure.activities.telemetry import Telemetry
from perdure.activities.tokens import TokenPump
from perdure.context import ToolContext
from perdure.log import logger
from perdure.messages import ChatMessage
from perdure.plans import preview
from perdure.store import Change, Store, steps
from perdure.store.database import T
from perdure.store.ledger import Ledger, Snapshot
from perdure.store.transcript import Prompt

HEARTBEAT_SECONDS = 0.75
CACHED_BYTES, CACHED_SESSIONS = 128 << 20, 1000
RESTING_RUNS = 500  # Half of what Temporal's worker caches. One that it evicts is replayed just to complete.


@dataclass(frozen=True)
class Settings:
    """The worker's options that its activities need."""

    max_model_calls: int | None
    idle_seconds: float
    max_history_events: int
    previews: bool


class Runtime:
    def __init__(self, store: Store, telemetry: Telemetry, settings: Settings) -> None:
        self.store, self.telemetry, self.settings = store, telemetry, settings
        self.tokens = TokenPump(store)
        self.fence = Fence(store)
        self.leases = Leases(store.url)
        self.model_slots = asyncio.Semaphore(settings.max_model_calls or sys.maxsize)
        self.closing = False
        self.tool_runs: set[asyncio.Task[Any]] = set()
        self._model_calls: set[asyncio.Task[Any]] = set()
        self._beating: dict[object, contextvars.Context] = {}
        self._prompts: OrderedDict[str, Prompt] = OrderedDict()
        self._cached_bytes = 0
        self._wakings: deque[float] = deque(maxlen=RESTING_RUNS)

    def quiet_spell(self) -> float:
        """How long a run that has just woken may rest. At a high rate it is cut, so that few rest at once."""
        self._wakings.append(now := time.monotonic())
        lately = now - self._wakings[0] if len(self._wakings) == RESTING_RUNS else math.inf
        return min(self.settings.idle_seconds, max(lately, 1))

    async def change(self, uid: str, change: Change[T]) -> tuple[T, Ledger]:
        """As `Store.change`, and report the turns that have ended. Only one worker gets each."""

        async def collecting(ledger: Ledger) -> T:
            ledger.collected = []
            return await change(ledger)

        result, ledger = await self.store.change(uid, collecting)
        for run in ledger.collected or ():
            logger(session_id=run.session_id, turn_id=run.turn_id, agent=run.agent).info(
                "turn ended", status=run.status
            )
            self.telemetry.turn_ended(run)
        return result, ledger

    async def keep_heartbeats(self) -> None:
        """One timer for all activities: a stalled model sends nothing, and a short activity needs no beat."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            for context in self._beating.values():
                with suppress(asyncio.QueueFull):
                    context.run(activity.heartbeat)

    @contextmanager
    def heartbeats(self) -> Iterator[None]:
        key = object()
        if not (info := activity.info()).is_local:
            self._beating[key] = contextvars.copy_context()
            if (
                time.time() - info.started_time.timestamp() > HEARTBEAT_SECONDS
            ):  # A busy loop kept it waiting.
                activity.heartbeat()
        try:
            yield
        finally:
            self._beating.pop(key, None)

    def own(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run it apart from its activity, so that no cancellation by Temporal reaches it."""
        task = asyncio.create_task(work)
        self.tool_runs.add(task)
        task.add_done_callback(self._disown)
        return task

    def _disown(self, task: asyncio.Task[Any]) -> None:
        self.tool_runs.discard(task)
        if not task.cancelled():
            task.exception()  # Its activity may be gone, and asyncio would report the error as unread.

    @contextmanager
    def safe_to_redo(self) -> Iterator[None]:
        """Marks an activity that shutdown need not wait for."""
        task = asyncio.current_task()
        assert task
        self._model_calls.add(task)
        try:
            yield
        finally:
            self._model_calls.discard(task)

    def abandon_model_calls(self) -> None:
        for task in self._model_calls:
            task.cancel()

    async def context(self, session: Snapshot) -> ToolContext:
        return context_of(session, state=await steps.read_state(self.store.db, session))

    async def conversation(self, session: Snapshot) -> list[ChatMessage]:
        # It leaves the cache while it catches up, so that two attempts never add to one prompt.
        prompt = self._evict(session.uid) or Prompt()
        await prompt.catch_up(self.store.db, session)
        self._evict(session.uid)
        self._prompts[session.uid] = prompt
        self._cached_bytes += prompt.size
        while len(self._prompts) > 1 and (
            self._cached_bytes > CACHED_BYTES or len(self._prompts) > CACHED_SESSIONS
        ):
            self._evict(next(iter(self._prompts)))
        return prompt.messages

    def _evict(self, uid: str) -> Prompt | None:
        prompt = self._prompts.pop(uid, None)
        self._cached_bytes -= prompt.size if prompt else 0
        return prompt


def context_of(session: Snapshot, **call: Any) -> ToolContext:
    turn = session.turn
    return ToolContext(
        principal=turn.terms.principal,
        session_id=session.head.id,
        turn_id=turn.id,
        agent_name=turn.agent,
        request=turn.terms.request,
        **call,
    )


def try_again(kind: str, message: str, delay: float) -> ApplicationError:
    """Has Temporal retry the activity after `delay`. Being benign keeps the SDK from logging a traceback."""
    return ApplicationError(
        preview(message),
        type=kind,
        next_retry_delay=timedelta(seconds=max(delay, 0.001)),  # Zero would mean "as the policy says".
        category=ApplicationErrorCategory.BENIGN,
    )

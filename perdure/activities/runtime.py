"""What all the activities of one worker process share."""

import asyncio
import contextvars
from collections import OrderedDict
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from perdure.activities.leases import Leases
from perdure.activities.tokens import TokenPump
from perdure.context import ToolContext
from perdure.messages import ChatMessage
from perdure.plans import preview
from perdure.store import Store
from perdure.store.database import T
from perdure.store.ledger import Snapshot
from perdure.store.transcript import Prompt

HEARTBEAT_SECONDS = 0.75
CACHED_BYTES, CACHED_SESSIONS = 128 << 20, 1000


class Runtime:
    def __init__(
        self, store: Store, max_model_calls: int, idle_seconds: float, max_events: int | None
    ) -> None:
        self.store = store
        self.idle_seconds, self.max_events = idle_seconds, max_events
        self.tokens = TokenPump(store)
        self.leases = Leases(store.url)
        self.model_slots = asyncio.Semaphore(max_model_calls)
        self.closing = False
        self.tool_runs: set[asyncio.Task[Any]] = set()
        self._model_calls: set[asyncio.Task[Any]] = set()
        self._beating: dict[object, contextvars.Context] = {}
        self._prompts: OrderedDict[str, Prompt] = OrderedDict()
        self._cached_bytes = 0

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
        self._beating[key] = contextvars.copy_context()
        try:
            yield
        finally:
            del self._beating[key]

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

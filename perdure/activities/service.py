"""The activities that a worker registers for one agent.

Their inputs and results are annotated `Any`, which spares the SDK a slow walk over type hints.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from temporalio import activity
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from perdure.activities.attempt import attempt
from perdure.activities.cast import Cast
from perdure.activities.compaction import compact
from perdure.activities.model import call_model
from perdure.activities.runtime import Runtime, try_again
from perdure.activities.tool import ToolActivity
from perdure.calling import wants_context
from perdure.errors import AgentCodeError, NotFoundError, NothingToResumeError, PerdureError, UnavailableError
from perdure.log import logger
from perdure.memory import TaskStep
from perdure.plans import GONE, Job, Outcome, Plan, remove_previews
from perdure.store import Change, catalog, inbox, replies, transcript, turns
from perdure.store.database import T
from perdure.store.ledger import Ledger, root_of

WITHHELD = "The text is withheld, because previews are off."


async def _without_previews(work: Awaitable[T]) -> T:
    try:
        result = await work
    except (NotFoundError, UnavailableError):
        raise
    except ApplicationError as error:
        raise ApplicationError(
            WITHHELD,
            type=error.type,
            non_retryable=error.non_retryable,
            next_retry_delay=error.next_retry_delay,
            category=error.category,
        ) from None
    except Exception as error:
        logger().exception("An activity failed.")
        raise ApplicationError(WITHHELD, type=type(error).__name__) from None
    remove_previews(result)
    return result


class AgentActivities:
    def __init__(self, runtime: Runtime, cast: Cast) -> None:
        self._runtime, self._store, self._cast = runtime, runtime.store, cast

    def all(self) -> list[Callable[..., Any]]:
        return [
            self.model,
            self.tool,
            self.compact,
            self.callbacks,
            self.plan,
            self.interrupt,
            self.resume,
            self.prune,
        ]

    async def _serve(self, job: Job, work: Callable[[], Awaitable[T]], if_deleted: T) -> T:
        if job["store"] != self._store.id:
            fault = (
                f"This worker uses the store {self._store.db.name} (id {self._store.id}), but the session is "
                f"in the store with id {job['store']}. Give clients and workers the same PERDURE_STORE."
            )
            logger().error(fault)
            raise try_again("WrongStoreError", fault, min(activity.info().attempt, 30))
        try:
            with self._runtime.heartbeats():
                return await (work() if self._runtime.settings.previews else _without_previews(work()))
        except NotFoundError:
            return if_deleted
        except asyncio.CancelledError:
            if (why := activity.cancellation_details()) and why.cancel_requested:
                raise
            raise try_again("Abandoned", "The worker gave this attempt up.", 0) from None
        except UnavailableError as error:
            logger().warning(f"{error} The work waits until it is back.")
            raise try_again("UnavailableError", str(error), 1) from None

    async def _cast_of(self, job: Job) -> Cast:
        uid = job["session"]
        return self._cast if uid == root_of(uid) else self._cast.of((await self._store.get(uid)).head)

    async def _attempt(self, job: Job, **options: Any) -> Plan:
        return await attempt(self._runtime, await self._cast_of(job), job, **options)

    async def _keep_books(self, job: Job, change: Change[Any]) -> Plan:
        async def work() -> Plan:
            _, ledger = await self._runtime.change(job["session"], change)
            return await turns.plan(self._store.db, ledger)

        return await self._serve(job, work, GONE)

    @activity.defn
    async def model(self, job: Any) -> Any:
        return await self._serve(job, partial(self._attempt, job, due="model", work=call_model), GONE)

    @activity.defn
    async def compact(self, job: Any) -> Any:
        return await self._serve(job, partial(self._attempt, job, due="compact", work=compact), GONE)

    @activity.defn(dynamic=True)
    async def tool(self, args: Sequence[RawValue]) -> Any:
        """Serves every `tool:NAME`, since a session can gain tools at run time."""
        job: Job = activity.payload_converter().from_payload(args[0].payload)
        deleted: Outcome = {"then": GONE}
        return await self._serve(job, ToolActivity(self._runtime, self._cast, job).run, deleted)

    @activity.defn
    async def callbacks(self, job: Any) -> Any:
        return await self._serve(job, partial(self._run_callbacks, job), GONE)

    async def _run_callbacks(self, job: Job) -> Plan:
        allowed, session = await self._runtime.change(job["session"], replies.begin_report)
        cast, spans = self._cast.of(session.head), session.head.unreported
        context = await self._runtime.context(session)
        failure: PerdureError | None = (
            None if allowed else AgentCodeError("Step callbacks keep losing their worker.")
        )
        for span in spans if allowed else ():
            for step in await transcript.read_steps(self._store.db, session.uid, *span):
                assert not isinstance(step, TaskStep)
                member = cast.member(step.agent_name)
                for callback in member.agent.step_callbacks:
                    try:
                        extra = [context] if wants_context(callback) else []
                        await member.call_hook("A step callback", callback, step, *extra)
                    except PerdureError as error:
                        failure = failure or error
        return await self._keep_books(job, partial(replies.reported, spans=spans, error=failure))

    @activity.defn
    async def plan(self, job: Any) -> Any:
        async def take_up(ledger: Ledger) -> None:
            if not ledger.parent:
                ledger.head.adopt(self._cast.rules)
                await inbox.take_up(ledger, job["chain"])

        plan, runtime = await self._keep_books(job, take_up), self._runtime
        return {
            **plan,
            "idle_seconds": runtime.quiet_spell(),
            "max_events": runtime.settings.max_history_events,
        }

    @activity.defn
    async def interrupt(self, job: Any) -> Any:
        async def stop(ledger: Ledger) -> None:
            # A signal to a sub-agent's workflow stops the turn that it is part of.
            await inbox.interrupt(ledger.root, None if ledger.parent else job["ticket"])

        return await self._keep_books(job, stop)

    @activity.defn
    async def resume(self, job: Any) -> Any:
        async def carry_on(ledger: Ledger) -> None:
            if not ledger.parent:
                with suppress(NothingToResumeError):
                    await inbox.resume(ledger)

        return await self._keep_books(job, carry_on)

    @activity.defn
    async def prune(self, job: Any) -> Any:
        return await self._keep_books(job, catalog.prune)

"""One attempt at work that calls a model: take the session, work unless stopped, record the outcome."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from structlog.stdlib import BoundLogger
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from perdure.activities.cast import Cast, Member, describe
from perdure.activities.runtime import Runtime, try_again
from perdure.activities.tokens import Draft
from perdure.calling import wants_context
from perdure.context import ToolContext
from perdure.errors import AgentCodeError, ModelError, ModelOutputError, ModelTimeoutError, PerdureError
from perdure.log import logger
from perdure.messages import ChatMessage, Delta, ToolDefinition, Usage
from perdure.model import Model, ModelCall, Reply, current_model_call
from perdure.plans import Job, Plan, Work, preview
from perdure.store import budget, persist, replies, turns
from perdure.store.ledger import Ledger
from perdure.store.replies import Grant, Spending

Record = Callable[[Ledger], Awaitable[None]]
"""Stores what an attempt produced."""


class Attempt:
    def __init__(self, runtime: Runtime, cast: Cast, session: Ledger, grant: Grant, number: int) -> None:
        self.runtime, self.session = runtime, session
        self.member: Member = cast.member(session.turn.agent)
        self.draft = Draft(runtime.tokens, session)
        self.preview = ""
        self._cast, self._grant, self._number = cast, grant, number
        self._replies: list[Reply] = []
        self._started = time.monotonic()

    @property
    def log(self) -> BoundLogger:
        session = self.session
        return logger(session_id=session.head.id, turn_id=session.turn.id, agent=session.turn.agent)

    async def context(self) -> ToolContext:
        return await persist(lambda: self.runtime.context(self.session))

    async def hook(self, name: str, function: Callable[..., Any], value: Any) -> Any:
        return await self.member.call_hook(
            name, function, value, *([await self.context()] if wants_context(function) else [])
        )

    async def conversation(self) -> list[ChatMessage]:
        return await persist(lambda: self.runtime.conversation(self.session))

    async def ask(
        self, model: Model, messages: list[ChatMessage], tools: Sequence[ToolDefinition] = (), *, show: bool
    ) -> Reply:
        """One model call. With `show`, viewers get its tokens."""
        if self._replies:
            self._number, _ = await persist(lambda: self.runtime.change(self.session.uid, self._count))
        self._replies.append(reply := Reply())
        current_model_call.set(ModelCall(self.session.uid, self._number))
        with self.runtime.telemetry.model_call(self.session, model, reply):
            await self._stream(partial(model.stream, messages, tools), reply, show)
        return reply

    async def _stream(self, start: Callable[[], AsyncIterator[Delta]], reply: Reply, show: bool) -> None:
        patience, loop, stream = self.member.agent.model_timeout, asyncio.get_running_loop(), None
        renewed = 0.0
        try:
            async with asyncio.timeout(patience) as silence:
                stream = start()
                async for delta in stream:
                    if not isinstance(delta, Delta):
                        raise ModelOutputError(f"The model yielded a {type(delta).__name__}, not a Delta.")
                    reply.add(delta)
                    if show:
                        self.draft.add(delta)
                    # Moving the timer costs as much as reading a token, so it moves with a little to spare.
                    if patience and (now := loop.time()) - renewed > patience / 100:
                        silence.reschedule((renewed := now) + patience * 1.01)
        except ModelError:
            raise
        except Exception as error:
            if silence.expired():
                raise ModelTimeoutError(f"The model sent nothing for {patience:g} s.") from None
            self.log.exception("The model raised an error that is not a ModelError.")
            raise ModelError(
                f"The model raised {describe(error, self.member.agent.redact_errors)}"
            ) from error
        finally:
            if close := getattr(stream, "aclose", None):
                await close()
        if reply.finish_reason == "error":
            raise ModelOutputError("The provider ended the reply with an error.")

    async def _count(self, ledger: Ledger) -> int:
        return replies.count_call(ledger, self._cast.model_key(ledger.turn.agent))

    async def perform(self, work: Coroutine[Any, Any, Record]) -> Plan:
        outcome: Record | BaseException
        try:
            async with self.runtime.fence.around(self.session, self._grant.seconds_left) as limit:
                # A task of its own, since a failed TaskGroup in users' code marks its task as cancelled.
                outcome = await asyncio.create_task(work)
        except (Exception, asyncio.CancelledError) as error:
            # The agent's own code can raise CancelledError too, which is a failure like any other.
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError from None
            outcome = error
        finally:
            tokens = await self.draft.finish()
        seconds = time.monotonic() - self._started
        if limit.expired():  # The time ran out, or the attempt was shut out, and then nothing is recorded.
            return await self._record(
                _charge_only, max(seconds, self._grant.seconds_left or 0) + 0.001, tokens
            )
        if isinstance(outcome, BaseException):
            return await self._fail(outcome, seconds, tokens)
        return await self._record(outcome, seconds, tokens)

    async def _record(self, record: Record, seconds: float, tokens: list[replies.Token]) -> Plan:
        store, counts = self.runtime.store, [reply.usage for reply in self._replies if reply.usage]
        spending = Spending(self._grant.clock + seconds, sum(counts, Usage()) if counts else None, tokens)

        async def change(ledger: Ledger) -> None:
            if replies.release(ledger, self.session.writer or "", spending):
                await record(ledger)

        _, ledger = await persist(lambda: self.runtime.change(self.session.uid, change))
        plan = await turns.plan(store.db, ledger)
        if self.preview:
            plan["text"] = self.preview
        return plan

    async def _fail(self, cause: BaseException, seconds: float, tokens: list[replies.Token]) -> Plan:
        agent = self.member.agent
        if isinstance(cause, PerdureError):
            error = cause
        else:
            self.log.error("A model call could not be prepared.", exc_info=cause)
            error = AgentCodeError(f"The agent's code raised {describe(cause, agent.redact_errors)}")
        retry: list[tuple[int, float]] = []

        async def record(ledger: Ledger) -> None:
            delay = replies.fail(ledger, error, agent.retry, may_summarise=not agent.compaction_hook)
            retry[:] = [] if delay is None else [(ledger.turn.effort.failures, delay)]

        await self._record(record, seconds, tokens)
        kind, message = type(error).__name__, describe(error, redact=False)
        for number, delay in retry:
            self.log.warning(f"{preview(message)} Retry {number} is in {delay:.1f} s.")
            if agent.retry and agent.retry.on_retry:
                with suppress(PerdureError):  # It has been logged.
                    await self.member.call_hook("on_retry", agent.retry.on_retry, error, number, delay)
            raise try_again(kind, str(error), delay)
        self.log.info("model call failed", error=preview(message))
        # The store has all that matters. Failing the activity shows it to a reader of the history.
        raise ApplicationError(
            preview(str(error)), type=kind, non_retryable=True, category=ApplicationErrorCategory.BENIGN
        )


async def _charge_only(ledger: Ledger) -> None:
    budget.afford(ledger)


async def attempt(
    runtime: Runtime, cast: Cast, job: Job, due: Work, work: Callable[[Attempt], Coroutine[Any, Any, Record]]
) -> Plan:
    writer = secrets.token_hex(8)

    async def begin(ledger: Ledger) -> tuple[Grant | None, int]:
        ledger.head.adopt(cast.rules)
        grant = await replies.begin(ledger, due, job["epoch"], writer)
        calls_model = grant and (due == "model" or ledger.turn.effort.overflowed)
        return grant, replies.count_call(ledger, cast.model_key(ledger.turn.agent)) if calls_model else 0

    with runtime.safe_to_redo():
        async with runtime.model_slots:
            (grant, number), session = await runtime.change(job["session"], begin)
            if grant is None:
                return await turns.plan(runtime.store.db, session)
            current = Attempt(runtime, cast, session, grant, number)
            return await current.perform(work(current))

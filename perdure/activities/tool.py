"""The tool call. An attempt acts on what it finds in the store, so any attempt may be repeated."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from logging import DEBUG, INFO

import structlog
from pydantic_core import to_jsonable_python

from perdure.activities.body import Body
from perdure.activities.cast import Cast, describe
from perdure.activities.leases import LEASE_SECONDS
from perdure.activities.progress import Progress
from perdure.activities.runtime import Runtime, context_of, try_again
from perdure.agent import AgentTool
from perdure.calling import call as call_function
from perdure.calling import wants_context
from perdure.context import ToolContext
from perdure.errors import PerdureError
from perdure.log import logger
from perdure.memory import ToolResult
from perdure.messages import ToolCall
from perdure.plans import Job, Outcome, preview
from perdure.store import approvals, claims, persist, steps, transcript, turns
from perdure.store.claims import Claim
from perdure.store.database import Reader, T
from perdure.store.ledger import Ledger, Snapshot, row_of
from perdure.store.steps import Call
from perdure.tools import Tool

WATCH_SECONDS = 0.25


class ToolActivity:
    session: Snapshot
    call: Call

    def __init__(self, runtime: Runtime, cast: Cast, job: Job) -> None:
        self._runtime, self._store, self._root_cast = runtime, runtime.store, cast
        self._uid, self._epoch, self._call_id = job["session"], job["epoch"], job["call"]
        self._result: ToolResult | None = None

    async def run(self) -> Outcome:
        await self._store.db.read(self._read)
        ids = {"session_id": self.session.head.id, "turn_id": self.session.turn.id, "call_id": self._call_id}
        structlog.contextvars.bind_contextvars(**ids)  # For the tool's own logs too.
        self._log = logger(**ids, tool=self.call.name)
        self._cast = self._root_cast.of(self.session.head)
        self._member = self._cast.member(self.session.turn.agent)
        while self.call.state != "done" and self.session.epoch == self._epoch:
            match self.call.state:
                case "pending" if self.session.turn.stopping:
                    break
                case "pending":
                    await self._start()
                case "running":
                    await self._watch_claim()
                case "delegated":
                    return {"child": claims.child_of(self.session, self.call, self._store.id)}
                case "waiting":
                    if waiting := await self._still_waiting():
                        return waiting
        return await self._outcome()

    async def _read(self, reader: Reader) -> None:
        self.session = Snapshot(await row_of(reader, self._uid))
        self.call = await steps.get_call(reader, self._uid, self._call_id)

    async def _change(self, change: Callable[[Ledger, Call], Awaitable[T]]) -> T:
        """Apply a change to the call as it is now, and take note of where that leaves it."""

        async def on_call(ledger: Ledger) -> tuple[T, Call]:
            call = await steps.get_call(ledger.tx, self._uid, self._call_id)
            return await change(ledger, call), call

        (value, self.call), self.session = await self._runtime.change(self._uid, on_call)
        return value

    async def _unless_begun(self, change: Callable[[Ledger, Call], Awaitable[None]]) -> None:
        async def guarded(ledger: Ledger, call: Call) -> None:
            if claims.may_begin(ledger, self._epoch, call):
                await change(ledger, call)

        await self._change(guarded)

    async def _refuse(self, result: ToolResult) -> None:
        await self._unless_begun(partial(steps.add_result, result=result))

    async def _inputs(self, reader: Reader) -> tuple[ToolCall, ToolContext]:
        call = self.call
        context = context_of(
            self.session,
            call_id=call.id,
            attempt=call.attempts + 1,
            idempotency_key=steps.digest(self._uid, call.id),
            state=await steps.read_state(reader, self.session, call),
        )
        return ToolCall(call.id, call.name, await steps.read_arguments(reader, self._uid, call.id)), context

    async def _start(self) -> None:
        asked, context = await self._inputs(self._store.db)
        tool = await self._find_tool()
        if isinstance(tool, ToolResult):
            return await self._refuse(tool)
        progress = Progress(self._store, self._uid, asked.id)
        body = Body(self._member.agent, tool, asked, replace(context, on_progress=progress.report))
        try:
            needs_approval = await self._needs_approval(tool, tool.validate(asked.arguments), context)
        except Exception as error:
            return await self._refuse(body.failure(error).result)
        if needs_approval and (policy := tool.approval):
            return await self._unless_begun(
                partial(approvals.ask, asked=asked, parameters=tool.parameters, policy=policy)
            )
        if isinstance(tool, AgentTool):
            cast = self._cast.sub_cast(tool.agent)
            return await self._unless_begun(
                partial(
                    claims.delegate,
                    asked=asked,
                    agent=cast.name,
                    rules=cast.rules,
                    redact=self._member.agent.redact_errors,
                    traceparent=self._runtime.telemetry.traceparent(self.session),
                )
            )
        return await asyncio.shield(self._runtime.own(self._carry_out(tool, asked, body, progress)))

    async def _find_tool(self) -> Tool | ToolResult:
        head, call = self.session.head, self.call.bare
        try:
            if tool := await self._member.find_tool(head, call.name):
                return tool
            names = ", ".join(await self._member.tools(head)) or "none"
        except Exception as error:
            self._log.warning(f"The tools of agent {self._member.agent.name!r} cannot be listed: {error}")
            return ToolResult.error(call, "execution", describe(error, self._member.agent.redact_errors))
        return ToolResult.error(
            call, "unknown_tool", f"There is no tool {call.name!r}. The tools are: {names}."
        )

    async def _needs_approval(self, tool: Tool, arguments: dict[str, object], context: ToolContext) -> bool:
        policy = tool.approval
        if policy is None or self.call.approval or self.call.attempts:
            return False
        if policy.when is None:
            return True
        return bool(
            await call_function(policy.when, arguments, *([context] if wants_context(policy.when) else []))
        )

    async def _carry_out(self, tool: Tool, asked: ToolCall, body: Body, progress: Progress) -> None:
        """Claim, run, record. The worker owns this task, and each write is repeated until it lands."""
        claim = Claim(secrets.token_hex(8), _fingerprints(tool, asked))
        with self._runtime.leases.hold(claim.token):
            grant = await persist(lambda: self._change(partial(claims.claim, epoch=self._epoch, claim=claim)))
            if grant is None:
                return
            started = time.monotonic()
            stopped = self._store.until(self._uid, lambda mark: mark.stopping) if tool.cancellable else None
            with self._runtime.telemetry.tool_run(self.session, asked) as observed:
                ran = await body.run(grant.seconds_left, stopped)
                observed.result = ran.result
            seconds = time.monotonic() - started
            kind = ran.result.error_kind
            self._log.log(
                INFO if kind else DEBUG, "tool call ended", error_kind=kind, seconds=round(seconds, 3)
            )
            await progress.flush()
            until = grant.clock + seconds
            failures = self.call.failures + 1
            delay = tool.retry.delay(failures) if tool.retry and ran.cause else None
            if delay is None:
                result = ran.result
                await persist(
                    lambda: self._change(partial(claims.finish, claim=claim, until=until, result=result))
                )
                self._result = result if self.call.claim == claim.token else None
                return
            await persist(lambda: self._change(partial(claims.release, claim=claim, until=until)))
        if self.call.state != "pending" or self.session.epoch != self._epoch:
            return
        if tool.retry and tool.retry.on_retry:
            with suppress(PerdureError):  # It has been logged.
                await self._member.call_hook("on_retry", tool.retry.on_retry, ran.cause, failures, delay)
        raise try_again(type(ran.cause).__name__, ran.result.content, delay)

    async def _watch_claim(self) -> None:
        """Wait for the holder's result, or take its claim away after a whole lease with no renewal.

        Looks are counted, not time, and each is a write: while we cannot write, the holder cannot renew.
        """
        seen, looks = self.call, 0
        while self.call.state == "running" and looks * WATCH_SECONDS < LEASE_SECONDS:
            if self._runtime.closing:
                raise try_again("WorkerShutdown", "The worker is stopping.", 0)
            await asyncio.sleep(WATCH_SECONDS)
            began = time.monotonic()
            await self._change(_look)
            renewed = (self.call.claim, self.call.beat) != (seen.claim, seen.beat)
            held_up = time.monotonic() - began > LEASE_SECONDS / 3
            seen, looks = self.call, 0 if renewed or held_up else looks + 1
        if self.call.state == "running":
            asked, _ = await self._inputs(self._store.db)
            self._log.warning(f"The worker that was running tool {asked.name!r} is lost.")
            fingerprints = _fingerprints(await self._find_tool(), asked)
            await self._change(partial(claims.reap, seen=seen, fingerprints=fingerprints))

    async def _still_waiting(self) -> Outcome | None:
        await self._change(approvals.expire_if_overdue)
        if self.call.state != "waiting" or not self.call.approval:
            return None
        left = approvals.seconds_left(await approvals.get(self._store.db, self.call.approval))
        return (
            {"awaits_approval": True}
            if left is None
            else {"awaits_approval": True, "expires_in": max(left, 0.01)}
        )

    async def _outcome(self) -> Outcome:
        outcome: Outcome = {}
        if self.call.result_seq:
            result = self._result or await transcript.read_result(
                self._store.db, self._uid, self.call.result_seq
            )
            self._runtime.telemetry.tool_answered(self._member.agent.name, result)
            outcome["result"] = preview(result.content)
            if result.error_kind:
                outcome["error"] = result.error_kind
        step = self.session.head.step
        if self.session.epoch != self._epoch or step is None or step.seq != self.call.step:
            outcome["then"] = await turns.plan(self._store.db, self.session)
        return outcome


def _fingerprints(tool: Tool | ToolResult, asked: ToolCall) -> frozenset[str]:
    """Name a call that must not be repeated, as written and as validated, since 7 and "7" are one order.

    A tool that has gone is assumed to be of that kind.
    """
    forms = [asked.arguments]
    if isinstance(tool, Tool):
        if tool.idempotent:
            return frozenset()
        with suppress(Exception):
            forms.append(to_jsonable_python(tool.validate(asked.arguments)))
    return frozenset(steps.digest(asked.name, form) for form in forms)


async def _look(ledger: Ledger, call: Call) -> None:
    pass

"""One session: do what is due, until nothing has been for a while."""

import asyncio
from collections import Counter
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from temporalio import workflow
from temporalio.exceptions import ChildWorkflowError, WorkflowAlreadyStartedError

from perdure.plans import WORKFLOW, Child, Job, Note, Plan, PlannedCall, Start
from perdure.workflows import issue
from perdure.workflows.signals import is_bare, note_in


# There is no user code here for a sandbox to contain, and it would import everything again for each run.
@workflow.defn(name=WORKFLOW, sandboxed=False)
class SessionWorkflow:
    @workflow.init
    def __init__(self, start: Any) -> None:
        self._start: Start = start
        self._ticket = self._start["ticket"]
        self._epoch = 0
        self._status = "running"
        self._woken = False
        self._signals = 0
        self._decisions: Counter[str | None] = Counter()
        self._waiting = 0
        self._children: list[str] = []
        self._commands = asyncio.Lock()
        self._idle_seconds = 0.0
        self._max_events = 0

    @workflow.run
    async def run(self, start: Any) -> None:
        plan: Plan | None = None
        while True:
            if plan is None or self._woken:
                plan = await self._look()
            match plan["next"]:
                case "model" | "compact" | "callbacks":
                    plan = await self._unless_stopped(plan, issue.step(self._job(plan), plan))
                case "tools":
                    plan = await self._unless_stopped(plan, self._call_tools(plan))
                case "rest" if await self._rest(plan):
                    plan = None
                case _:
                    return
            if self._history_is_long():
                await self._ask("prune")
                await workflow.wait_condition(workflow.all_handlers_finished)
                workflow.continue_as_new({**self._start, "ticket": self._ticket})

    async def _call_tools(self, plan: Plan) -> Plan | None:
        """Make the step's calls. Whichever ends the step, or the turn, brings the next plan."""
        if plan.get("sequential"):
            for call in plan["calls"]:
                if (following := await self._call_tool(plan, call)) or self._history_is_long():
                    return following
            return None
        plans = await asyncio.gather(*(self._call_tool(plan, call) for call in plan["calls"]))
        return next(filter(None, plans), None)

    async def _call_tool(self, plan: Plan, call: PlannedCall) -> Plan | None:
        while self._epoch == plan["epoch"]:
            decisions = self._decisions_on(call)
            outcome = await issue.tool(self._job(plan), call)
            if "child" in outcome:
                await self._run_sub_agent(plan, outcome["child"])
            elif "awaits_approval" not in outcome:
                return self._learn(outcome["then"]) if "then" in outcome else None
            elif not await self._await_decision(call, decisions, outcome.get("expires_in")):
                break
        return None

    def _decisions_on(self, call: PlannedCall) -> int:
        return self._decisions[call["id"]] + self._decisions[None]

    async def _await_decision(self, call: PlannedCall, before: int, expires_in: float | None) -> bool:
        """Hold no worker until there is one. False if other signals have filled the history meanwhile."""
        signals = self._signals

        def decided() -> bool:
            return self._decisions_on(call) > before

        def overgrown() -> bool:
            return self._signals > signals and workflow.info().is_continue_as_new_suggested()

        self._waiting += 1
        self._show()
        try:
            with suppress(TimeoutError):
                await workflow.wait_condition(
                    lambda: decided() or overgrown(), timeout=expires_in, timeout_summary="approval"
                )
        finally:
            self._waiting -= 1
        self._show()
        return decided() or not overgrown()

    async def _run_sub_agent(self, plan: Plan, child: Child) -> None:
        self._children.append(child["workflow_id"])
        try:
            await issue.sub_agent(child)
        except WorkflowAlreadyStartedError:  # One from before a resume or a reset is still there.
            await issue.dismiss(child)
            await workflow.sleep(1)
        except ChildWorkflowError:
            if self._epoch == plan["epoch"]:  # It was not we who ended it.
                await self.interrupt()
        finally:
            self._children.remove(child["workflow_id"])

    async def _unless_stopped(self, plan: Plan, work: Coroutine[Any, Any, Plan | None]) -> Plan | None:
        """Once the turn has ended in the store, wait for no backoff, approval or lost worker."""
        task = asyncio.create_task(work)
        await workflow.wait_condition(lambda: task.done() or self._epoch > plan["epoch"])
        if task.done():
            if following := task.result():
                # Not from local activities: they can see a message that is younger than a waiting signal.
                self._ticket = max(self._ticket, self._learn(following)["ticket"])
            return following
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        return None

    async def _rest(self, plan: Plan) -> bool:
        """Wait to be woken. False if the run is to complete: the next message starts another."""
        if "." in self._start["session"]:  # A sub-agent has one turn.
            return False
        with suppress(TimeoutError):
            quiet_spell = self._idle_seconds if plan["status"] == "idle" else None
            await workflow.wait_condition(lambda: self._woken, timeout=quiet_spell, timeout_summary="idle")
        if not self._woken:
            await self._ask("prune")
            await workflow.wait_condition(workflow.all_handlers_finished)
        return self._woken

    async def _look(self) -> Plan:
        self._woken = False  # Before the read, so that a message that comes during it is not missed.
        plan = await self._ask("plan")
        self._idle_seconds, self._max_events = plan.get("idle_seconds", 0), plan.get("max_events", 0)
        return plan

    async def _ask(self, question: str, ticket: int | None = None) -> Plan:
        job: Job = {"session": self._start["session"], "store": self._start["store"], "epoch": self._epoch}
        job["chain"] = workflow.info().first_execution_run_id
        if ticket is not None:
            job["ticket"] = ticket
        return self._learn(await issue.bookkeeping(question, job))

    def _job(self, plan: Plan) -> Job:
        return {"session": self._start["session"], "store": self._start["store"], "epoch": plan["epoch"]}

    def _learn(self, plan: Plan) -> Plan:
        if plan["epoch"] >= self._epoch:
            self._epoch, self._status = (
                plan["epoch"],
                "running" if plan["next"] == "tools" else plan["status"],
            )
            self._show()
        return plan

    def _show(self) -> None:
        hint = " Send the signal `resume` to carry on." if self._status in ("interrupted", "failed") else ""
        workflow.set_current_details(f"The session is `{self.status()}`.{hint}")

    def _history_is_long(self) -> bool:
        info = workflow.info()
        return (
            info.is_continue_as_new_suggested() or 0 < self._max_events <= info.get_current_history_length()
        )

    def _hear(self, args: tuple[Any, ...]) -> Note | None:
        self._signals += 1
        if note := note_in(args, self._start["session"]):
            self._ticket, self._woken = max(self._ticket, note["ticket"]), True
        return note

    async def _command(self, name: str) -> None:
        ticket = self._ticket  # A message that comes after this signal is not meant by it.
        async with self._commands:
            await self._ask(name, ticket)
        self._woken = True

    @workflow.signal
    def send(self, *args: Any) -> None:
        """A message is in the store."""
        self._hear(args)

    @workflow.signal(description="Stop the running turn. It needs no argument.")
    async def interrupt(self, *args: Any) -> None:
        if self._hear(args):
            await self._ask("plan")
        elif is_bare(args):
            await self._command("interrupt")

    @workflow.signal(description="Carry on an interrupted or failed turn. It needs no argument.")
    async def resume(self, *args: Any) -> None:
        if not self._hear(args) and is_bare(args):
            await self._command("resume")

    @workflow.signal
    async def decide(self, *args: Any) -> None:
        """A decision is in the store: on the call that the note names, or else on any."""
        if note := self._hear(args):
            self._decisions[note.get("call")] += 1
            await issue.forward_decision(note, self._children)

    @workflow.query
    def status(self, *args: Any) -> str:
        return "waiting_approval" if self._waiting and self._status == "running" else self._status

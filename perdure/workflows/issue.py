"""How the loop issues each kind of work.

The retry policies here are for attempts that are lost with a worker, and the store bounds those. After a
failure, the activity itself gives Temporal the wait that the agent's or the tool's `RetryPolicy` asks for.
"""

import re
from contextlib import suppress
from datetime import timedelta
from typing import cast

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, FailureError, is_cancelled_exception

from perdure.plans import TASK_TIMEOUT, WORKFLOW, Child, Job, Note, Outcome, Plan, PlannedCall
from perdure.text import shorten

UNBOUNDED = timedelta(days=365)  # Activities enforce users' timeouts themselves, and record the outcome.
STEP_RETRY = RetryPolicy(initial_interval=timedelta(milliseconds=200), maximum_interval=timedelta(seconds=10))
TOOL_RETRY = RetryPolicy(initial_interval=timedelta(milliseconds=100), maximum_interval=timedelta(seconds=5))
ONCE = RetryPolicy(maximum_attempts=1)
# A model call that is wrongly thought lost is paid for twice. A tool's second attempt only waits.
STEP_HEARTBEAT, TOOL_HEARTBEAT = timedelta(seconds=10), timedelta(seconds=3)


async def step(job: Job, plan: Plan) -> Plan | None:
    """A model call, a compaction or the step callbacks. None if it failed, which the store has recorded."""
    try:
        following: Plan = await workflow.execute_activity(
            plan["next"],
            job,
            summary=plan.get("label"),
            start_to_close_timeout=UNBOUNDED,
            heartbeat_timeout=STEP_HEARTBEAT,
            retry_policy=STEP_RETRY,
        )
    except ActivityError:
        return None
    return following


async def tool(job: Job, call: PlannedCall) -> Outcome:
    arguments = call.get("arguments", "")
    outcome: Outcome = await workflow.execute_activity(
        "tool:" + re.sub(r"[^\w.-]", "_", call["name"]),
        {**job, "call": call["id"], "arguments": arguments},
        # The UI renders summaries as markdown, and a code span keeps the model's text inert.
        summary=f"`{shorten(arguments, 100).replace('`', chr(39))}`" if arguments else None,
        start_to_close_timeout=UNBOUNDED,
        heartbeat_timeout=TOOL_HEARTBEAT,
        retry_policy=TOOL_RETRY,
    )
    return outcome


async def bookkeeping(name: str, job: Job) -> Plan:
    """Locally, which saves a trip to the server. If this worker cannot, then on any worker, until one can."""
    try:
        plan = await workflow.execute_local_activity(
            name, job, start_to_close_timeout=timedelta(seconds=3), retry_policy=ONCE
        )
    except FailureError as error:
        if is_cancelled_exception(error):
            raise
        plan = await workflow.execute_activity(
            name, job, start_to_close_timeout=timedelta(seconds=20), retry_policy=STEP_RETRY
        )
    return cast(Plan, plan)


async def sub_agent(child: Child) -> None:
    await workflow.execute_child_workflow(
        WORKFLOW, child["start"], id=child["workflow_id"], task_timeout=TASK_TIMEOUT
    )


async def dismiss(child: Child) -> None:
    """End a sub-agent's workflow that is not our child, and so gets no decisions. The next carries on."""
    with suppress(FailureError):  # It has finished.
        await workflow.get_external_workflow_handle(child["workflow_id"]).cancel()


async def forward_decision(note: Note, children: list[str]) -> None:
    for workflow_id in list(children):
        with suppress(FailureError):  # It has finished.
            await workflow.get_external_workflow_handle(workflow_id).signal("decide", note)

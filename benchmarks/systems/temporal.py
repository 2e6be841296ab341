"""The client and the worker settings that the peers on Temporal share."""

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from temporalio.client import Client, Plugin
from temporalio.worker import PollerBehaviorAutoscaling, Worker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from benchmarks.systems import AGENT

TIMEOUT = timedelta(seconds=60)
# For the slow tool alone, so that it costs nothing elsewhere. Without it a crash takes all of TIMEOUT.
HEARTBEAT_TIMEOUT = timedelta(seconds=5)


async def temporal_client(plugins: Sequence[Plugin] = ()) -> Client:
    return await Client.connect(os.environ["TEMPORAL_ADDRESS"], plugins=plugins)


async def run_worker(client: Client, **options: Any) -> None:
    # The sandbox stays on, as the peers advise, but imports nothing of ours again for each run.
    restrictions = SandboxRestrictions.default.with_passthrough_modules("benchmarks")
    options.setdefault("workflow_runner", SandboxedWorkflowRunner(restrictions=restrictions))
    await Worker(
        client,
        task_queue=AGENT,
        build_id="bench",  # The default hashes every module at the start.
        max_concurrent_activities=1000,
        workflow_task_poller_behavior=PollerBehaviorAutoscaling(),
        activity_task_poller_behavior=PollerBehaviorAutoscaling(),
        **options,
    ).run()


class WorkflowClient:
    """A turn is one run of the workflow named Turn."""

    def __init__(self, client: Client) -> None:
        self.client = client

    async def turn(self, id: str, prompt: str) -> str:
        return await self.client.execute_workflow("Turn", prompt, id=id, task_queue=AGENT, result_type=str)

"""The process that runs agents."""

import asyncio
import os
import socket
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta
from functools import partial
from importlib.metadata import version
from typing import Self, Unpack

from temporalio.client import Client as TemporalClient
from temporalio.runtime import Runtime as TemporalRuntime
from temporalio.worker import PollerBehaviorAutoscaling, UnsandboxedWorkflowRunner
from temporalio.worker import Worker as TemporalWorker

from perdure.activities import AgentActivities, Runtime, Telemetry
from perdure.activities.cast import Cast
from perdure.agent import Runnable, refuse_duplicates
from perdure.errors import ConfigurationError
from perdure.link import STORE_TAG, Link
from perdure.log import logger
from perdure.plans import task_queue
from perdure.results import AgentInfo
from perdure.sigterm import on_sigterm
from perdure.store import catalog
from perdure.sweeper import Sweeper
from perdure.worker_options import DRAIN_SECONDS, WorkerOptions, check, defaults_of, settings_of
from perdure.workflows import SessionWorkflow

MODEL_GRACE_SECONDS = 1.0


class Worker:
    """Serves agents until it is stopped. Start as many as the load needs, on the same Temporal and store.

    Args:
        temporal: An address, or your own client. By default Temporal's variables and profiles decide.
        store: The store's address. By default `PERDURE_STORE`.
    """

    def __init__(
        self,
        *agents: Runnable,
        temporal: TemporalClient | str | None = None,
        store: str | None = None,
        **options: Unpack[WorkerOptions],
    ) -> None:
        check(options)
        if not agents:
            raise ConfigurationError("A worker needs at least one agent.")
        defaults = defaults_of(options)
        self._casts = [Cast(agent, defaults) for agent in agents]
        self.agent_names = [cast.name for cast in self._casts]
        refuse_duplicates("The worker", "agent", self.agent_names)
        for member in (member for cast in self._casts for member in cast.everyone()):
            if member.model_source is None:
                raise ConfigurationError(
                    f"Agent {member.agent.name!r} has no model, and the worker has no default_model."
                )
        self.agents, self.temporal, self.store, self.options = agents, temporal, store, options
        self._stopping = asyncio.Event()
        self._serving: asyncio.Task[None] | None = None
        self.ready = asyncio.Event()
        """Set while the worker polls for work."""

    async def run(self) -> None:
        """Serve until `stop`, a cancellation or SIGTERM. In each case, running tools are drained first."""
        self._stopping.clear()
        serving = asyncio.create_task(self._serve())
        try:
            with on_sigterm(self.stop):
                await asyncio.shield(serving)
        finally:
            self.stop()
            await serving

    @property
    def healthy(self) -> bool:
        """It polls for work, and its store answered lately."""
        return self.ready.is_set() and self._sweeper.reaches_store

    def stop(self) -> None:
        self._stopping.set()

    async def __aenter__(self) -> Self:
        self._stopping.clear()
        self._serving = asyncio.create_task(self._serve())
        ready = asyncio.create_task(self.ready.wait())
        try:
            await asyncio.wait((self._serving, ready), return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            await self.__aexit__()
            raise
        finally:
            ready.cancel()
        if self._serving.done():
            self._serving.result()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.stop()
        if self._serving:
            await self._serving

    async def _serve(self) -> None:
        options = self.options
        async with AsyncExitStack() as stack:
            link = await Link.open(self.temporal, self.store)
            stack.push_async_callback(link.store.close)
            stack.push_async_callback(self._close_resources)
            await link.store.db.write(partial(catalog.register, agents=[_info(cast) for cast in self._casts]))
            meter = (link.temporal.service_client.config.runtime or TemporalRuntime.default()).metric_meter
            runtime = Runtime(link.store, Telemetry(meter), settings_of(options))
            stack.push_async_callback(runtime.leases.close)
            self._sweeper = Sweeper(link, self.agent_names, options.get("retention_days"))
            for chore in (runtime.keep_heartbeats(), runtime.fence.run(), self._sweeper.run()):
                stack.callback(asyncio.create_task(chore).cancel)
            await self._poll(runtime, [self._temporal_worker(link, runtime, cast) for cast in self._casts])

    def _temporal_worker(self, link: Link, runtime: Runtime, cast: Cast) -> TemporalWorker:
        return TemporalWorker(
            link.temporal,
            task_queue=task_queue(cast.name),
            workflows=[SessionWorkflow],
            activities=AgentActivities(runtime, cast).all(),
            workflow_runner=UnsandboxedWorkflowRunner(),
            # Runs the workflow on the event loop, which saves two changes of thread for each activity.
            # It turns off only the deadlock detector, and no user code runs there to need one.
            debug_mode=True,
            identity=f"{os.getpid()}@{socket.gethostname()}{STORE_TAG}{link.store.id}",
            build_id=f"perdure-{version('perdure')}",  # The default hashes every module, which is slow.
            interceptors=self.options.get("interceptors", ()),
            plugins=self.options.get("plugins", ()),
            # Each open poll of a frozen worker swallows a task until it times out, so keep few when idle.
            workflow_task_poller_behavior=PollerBehaviorAutoscaling(initial=2),
            activity_task_poller_behavior=PollerBehaviorAutoscaling(initial=2),
            max_concurrent_activities=self.options.get("max_activities", 1000),
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),  # A dead worker stalls that long.
            max_heartbeat_throttle_interval=timedelta(seconds=1.5),
            graceful_shutdown_timeout=timedelta(seconds=self.options.get("drain_seconds", DRAIN_SECONDS)),
        )

    async def _poll(self, runtime: Runtime, workers: list[TemporalWorker]) -> None:
        running = [asyncio.create_task(worker.run()) for worker in workers]
        stopping = asyncio.create_task(self._stopping.wait())
        self.ready.set()
        logger(agents=self.agent_names, store=runtime.store.db.name).info("worker started")
        await asyncio.wait([*running, stopping], return_when=asyncio.FIRST_COMPLETED)
        stopping.cancel()
        self.ready.clear()
        runtime.closing = True
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self.options.get("drain_seconds", DRAIN_SECONDS)
        logger(running_tools=len(runtime.tool_runs)).info("worker stopping")
        # A tool cannot be redone, so it gets the whole drain. A model call can, on another worker.
        abandon = loop.call_later(MODEL_GRACE_SECONDS, runtime.abandon_model_calls)
        await asyncio.gather(
            *(w.shutdown() for w, task in zip(workers, running, strict=True) if not task.done())
        )
        abandon.cancel()
        if runtime.tool_runs:
            _, late = await asyncio.wait(runtime.tool_runs, timeout=max(deadline - loop.time(), 0))
            for task in late:
                task.cancel()
            if late:
                logger().warning(
                    f"{len(late)} tool calls outlasted the drain, so their outcomes are unknown."
                )
        await asyncio.gather(*running)

    async def _close_resources(self) -> None:
        for member in (member for cast in self._casts for member in cast.everyone()):
            for resource in (member.model_source, *member.toolsets):
                if close := getattr(resource, "aclose", None):
                    await close()


def _info(cast: Cast) -> AgentInfo:
    members = cast.members.values()
    return AgentInfo(
        name=cast.name,
        description=cast.lead.agent.description,
        tools=sorted({name for member in members for name in member.standard}),
        optional_tools=sorted({name for member in members for name in member.optional}),
        seen_at=datetime.now(UTC),
    )

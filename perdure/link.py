"""Temporal and the store together: waking a session's workflow, and mending what a crash left undone."""

import time
from contextlib import suppress
from datetime import timedelta
from typing import Any, Literal, Self

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client as TemporalClient
from temporalio.client import WorkflowExecutionStatus
from temporalio.common import WorkflowIDConflictPolicy as Conflict
from temporalio.service import RPCError, RPCStatusCode

from perdure import settings
from perdure.errors import UnavailableError, WrongStoreError
from perdure.log import logger
from perdure.plans import TASK_TIMEOUT, WORKFLOW, Note, Start, task_queue
from perdure.store import Change, Store, catalog, inbox
from perdure.store.ledger import Ledger, Snapshot

RPC_TIMEOUT = timedelta(seconds=5)
MAX_TASK_ATTEMPTS, SHORT_HISTORY = 3, 20
STORE_TAG = " store="
"""Workers put their store's id in their identity, which lets a client see that it has the wrong one."""

State = Literal["running", "stuck", "completed", "terminated", "unknown"]


class Link:
    def __init__(self, temporal: TemporalClient, store: Store) -> None:
        self.temporal, self.store = temporal, store

    @classmethod
    async def open(cls, temporal: TemporalClient | str | None, store: str | None, **options: Any) -> Self:
        client = await settings.connect_temporal(temporal, **options)
        return cls(client, await Store.open(settings.store_url(store, client)))

    def _unreachable(self, error: RPCError) -> UnavailableError:
        address = self.temporal.service_client.config.target_host
        return UnavailableError(f"Temporal at {address} did not take the request: {error.message}.")

    async def signal(
        self, session: Snapshot, name: str, call: str | None = None, *, afresh: bool = False
    ) -> None:
        """Tell the workflow of a request that is in the store, and start it if it is not running."""
        head = session.head
        start: Start = {"session": session.uid, "store": self.store.id, "ticket": head.ticket}
        note: Note = {"session": session.uid, "ticket": head.ticket}
        if call:
            note["call"] = call
        try:
            await self.temporal.start_workflow(
                WORKFLOW,
                start,
                id=head.workflow_id,
                task_queue=task_queue(head.agent),
                task_timeout=TASK_TIMEOUT,
                id_conflict_policy=Conflict.TERMINATE_EXISTING if afresh else Conflict.USE_EXISTING,
                memo={"session": session.uid},
                static_summary=f"A session with `{head.agent}`",
                start_signal=name,
                start_signal_args=[note],
                rpc_timeout=RPC_TIMEOUT,
            )
        except RPCError as error:
            raise self._unreachable(error) from None

    async def nudge(self, session: Snapshot, name: str, call: str | None = None) -> None:
        """Signal, where the request has already had its effect. If that fails, a worker makes up for it."""
        try:
            await self.signal(session, name, call)
        except UnavailableError as error:
            logger(session_id=session.head.id).warning(f"{error} It is stored, and workers will pass it on.")

    async def interrupt(self, uid: str, stop: Change[bool]) -> bool:
        stopped, session = await self.store.change(uid, stop)
        if stopped:
            await self.nudge(session, "interrupt")
        return stopped

    async def _describe(self, session: Snapshot) -> tuple[State, bool]:
        """The state of the workflow with the session's id, and whether it is this session's."""
        handle = self.temporal.get_workflow_handle(session.head.workflow_id)
        try:
            found = await handle.describe(rpc_timeout=RPC_TIMEOUT / 2)
        except RPCError as error:
            if error.status == RPCStatusCode.NOT_FOUND:
                return "unknown", False
            raise self._unreachable(error) from None
        ours = await found.memo_value("session", None) == session.uid
        if found.status != WorkflowExecutionStatus.RUNNING:
            return "completed" if found.status == WorkflowExecutionStatus.COMPLETED else "terminated", ours
        failing = found.raw_description.pending_workflow_task.attempt > MAX_TASK_ATTEMPTS
        return "stuck" if failing and found.history_length > SHORT_HISTORY else "running", ours

    async def tend(self, session: Snapshot, *, wake: bool = True) -> None:
        """For a session with work due: pass on a lost signal, note a termination, or replace a stuck run."""
        head, (state, ours) = session.head, await self._describe(session)
        if state in ("running", "stuck") and not ours:
            raise WrongStoreError(
                f"The workflow {head.workflow_id} belongs to a session in another store than "
                f"{self.store.db.name}. Set PERDURE_STORE to that store, or terminate the workflow."
            )

        async def orphaned(ledger: Ledger) -> None:
            if (ledger.epoch, ledger.head.chain) == (session.epoch, head.chain):
                await inbox.interrupt(ledger)
                ledger.head.chain = None

        async def passed_on(ledger: Ledger) -> None:
            ledger.head.unseen &= ledger.head.ticket != head.ticket

        if state == "stuck" and wake:
            # All that matters is in the store, so a new run carries on, and has nothing to replay.
            logger(session_id=head.id).warning(
                f"No worker can replay {head.workflow_id}. Starting it afresh."
            )
            _, session = await self.store.change(session.uid, inbox.offer_anew)
            await self.signal(session, "decide", afresh=True)
            return
        if state in ("completed", "terminated") and ours and head.chain:
            _, session = await self.store.change(session.uid, orphaned)
        if wake and session.head.due != "rest" and (state != "running" or head.unseen):
            await self.signal(session, "decide")  # With no call named, it has every waiting call look again.
            if head.step:
                await self.store.change(session.uid, passed_on)

    async def catch_up(self) -> None:
        """Have workers wake all unfinished sessions, where Temporal may have forgotten its last moments."""
        for session in await catalog.unfinished(self.store.db):
            if (await self._describe(session))[0] != "terminated":
                await self.store.change(session.uid, inbox.offer_anew)

    async def finish_deleting(self, session: Snapshot) -> None:
        if await self._describe(session) in (("running", True), ("stuck", True)):
            handle = self.temporal.get_workflow_handle(session.head.workflow_id)
            with suppress(RPCError):  # It has just ended, or it ends when it finds its session gone.
                await handle.terminate(reason="The session was deleted.", rpc_timeout=RPC_TIMEOUT)
        await self.store.db.write(lambda tx: catalog.purge(tx, session.uid))

    async def check_store(self, agent: str, since: float = 0) -> None:
        """Raise if workers of another store have polled for the agent since that time."""
        request = DescribeTaskQueueRequest(
            namespace=self.temporal.namespace,
            task_queue=TaskQueue(name=task_queue(agent)),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
        )
        try:
            queue = await self.temporal.workflow_service.describe_task_queue(request, timeout=RPC_TIMEOUT)
        except RPCError as error:
            raise self._unreachable(error) from None
        for poller in queue.pollers:
            worker, _, store = poller.identity.partition(STORE_TAG)
            if store not in ("", self.store.id) and poller.last_access_time.seconds > max(
                since, time.time() - 70
            ):
                raise WrongStoreError(
                    f"The worker {worker} serves {agent!r} from another store than {self.store.db.name}. "
                    "Give clients and workers the same PERDURE_STORE, or run them in the same folder."
                )

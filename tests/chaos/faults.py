"""The faults. Workers, servers and sessions each get theirs one at a time, and the three kinds overlap."""

import asyncio
import random
import signal
import time
from collections import Counter
from contextlib import suppress
from uuid import uuid4

from support.kit import until
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import EventType
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.service import RPCError

from chaos import diary
from perdure import UnavailableError

PER_THOUSAND_TURNS = [
    {"kill": 8, "kill_in_tool": 8, "freeze": 10, "sigterm": 10},
    {"temporal_restart": 3, "temporal_outage": 1, "postgres_restart": 3, "postgres_crash": 3},
    {"interrupt": 60, "reset": 40, "terminate": 40},
]
KINDS = [kind for lane in PER_THOUSAND_TURNS for kind in lane]
OUTAGE_SECONDS = 20
LIVELY_SECONDS = 8


class Faults:
    """Each fault is a method that returns whether it landed. One that did not is tried again."""

    def __init__(self, stack, users):
        self._stack, self._fleet, self._users = stack, stack.fleet, users
        self.landed = Counter()
        self.harmed = []
        """The pid of each worker that was killed or frozen, and when that began and ended."""
        self.log = []

    async def inflict(self, seed, kinds, turns):
        async with asyncio.TaskGroup() as group:
            for number, lane in enumerate(PER_THOUSAND_TURNS):
                counts = {kind: -(-rate * turns // 1000) for kind, rate in lane.items() if kind in kinds}
                group.create_task(self._run_lane(random.Random(f"{seed} lane {number}"), counts, turns))

    async def _run_lane(self, rng, counts, turns):
        plan = sorted(
            (rng.uniform(0, 0.9 * turns), kind, rng.random()) for kind in Counter(counts).elements()
        )
        for due, kind, seed in plan:
            while sum(len(user.ended) for user in self._users) < due:
                await asyncio.sleep(0.05)
            own_rng, began = random.Random(seed), time.time()
            while not (target := await getattr(self, kind)(own_rng)):
                await asyncio.sleep(0.1)
            self.landed[kind] += 1
            self.log.append(f"{began:.3f} to {time.time():.3f} {kind} {target}")

    async def _worker(self, rng):
        await until(lambda: len(self._fleet.serving()) > 1, timeout=None)
        return rng.choice(self._fleet.serving())

    def _kill(self, member):
        member.ending = -signal.SIGKILL
        member.process.kill()
        self.harmed.append((member.process.pid, time.time(), time.time()))
        return member.ready.stem

    async def kill(self, rng):
        return self._kill(await self._worker(rng))

    async def kill_in_tool(self, rng):
        """Freezing it first makes sure that the body has not ended meanwhile."""

        def is_in_tool():
            lines = [line for line in diary.read(self._stack.effects) if line.pid == member.process.pid]
            begun, ended = ({line.label for line in lines if line.what == what} for what in ("begin", "end"))
            return bool(begun - ended)

        member = await self._worker(rng)
        if not is_in_tool():
            return None
        member.process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(0.1)
        if is_in_tool():
            return self._kill(member)
        member.process.send_signal(signal.SIGCONT)
        return None

    async def freeze(self, rng):
        """For less than a lease, or for longer than every time-out."""
        member, began = await self._worker(rng), time.time()
        member.process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(rng.uniform(0.5, 10))
        member.process.send_signal(signal.SIGCONT)
        self.harmed.append((member.process.pid, began, time.time()))
        return member.ready.stem

    async def sigterm(self, rng):
        member = await self._worker(rng)
        member.ending = 0
        member.process.terminate()
        return member.ready.stem

    async def temporal_restart(self, rng, seconds=None):
        await self._stack.temporal.aclose()
        await asyncio.sleep(seconds or rng.uniform(0, 2))
        await self._stack.start_temporal()
        return "temporal"

    async def temporal_outage(self, rng):
        return await self.temporal_restart(rng, OUTAGE_SECONDS)

    async def postgres_restart(self, rng, stop=None):
        await asyncio.to_thread(stop or self._stack.postgres.stop)
        await asyncio.sleep(rng.uniform(0, 4))
        await asyncio.to_thread(self._stack.postgres.start)
        return "postgres"

    async def postgres_crash(self, rng):
        return await self.postgres_restart(rng, self._stack.postgres.crash)

    async def _on_session(self, rng, act):
        """Never one that has long been silent: a fault could free a stuck session, and so hide it."""
        user = rng.choice(self._users)
        if time.monotonic() - user.heard_at < LIVELY_SECONDS:
            with suppress(RPCError, UnavailableError):
                return await act(user.session) and user.session.id
        return None

    def _handle(self, session):
        return self._stack.client.temporal.get_workflow_handle(session.workflow_id)

    async def interrupt(self, rng):
        """Through the client, or by a bare signal as from Temporal's UI."""

        async def by_signal(session):
            await self._handle(session).signal("interrupt")
            return True

        return await self._on_session(rng, rng.choice([by_signal, lambda session: session.interrupt()]))

    async def terminate(self, rng):
        async def act(session):
            await self._handle(session).terminate()
            return True

        return await self._on_session(rng, act)

    async def reset(self, rng):
        async def act(session):
            temporal, history = self._stack.client.temporal, await self._handle(session).fetch_history()
            wanted = EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED
            if not (points := [event.event_id for event in history.events if event.event_type == wanted]):
                return False
            request = ResetWorkflowExecutionRequest(
                namespace=temporal.namespace,
                workflow_execution=WorkflowExecution(workflow_id=session.workflow_id),
                workflow_task_finish_event_id=rng.choice(points),
                request_id=str(uuid4()),
            )
            await temporal.workflow_service.reset_workflow_execution(request)
            return True

        return await self._on_session(rng, act)

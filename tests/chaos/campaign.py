"""One campaign: start everything, keep users busy while the faults land, judge, and stop everything."""

import asyncio
import os
import random
import time
from collections import Counter
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from support.kit import Effects, until
from support.postgres import LocalPostgres

import perdure
from chaos import diary
from chaos.faults import KINDS, Faults
from chaos.fleet import SIZE, Fleet
from chaos.judge import Judge, Record, Verdict
from chaos.users import STUCK_SECONDS, User, Viewer, insist
from perdure import Client
from perdure.devserver import dev_server, free_port


@dataclass
class Report:
    turns: int
    bodies: int
    faults: Counter
    verdict: Verdict
    longest_silence: float
    seconds: float


class Stack(AsyncExitStack):
    """Temporal, the store and the workers, all on loopback."""

    async def start(self, folder, store, worker_arguments):
        self._folder, self._port = folder, free_port()
        self.effects = Effects(folder / "effects")
        self.temporal = await self.enter_async_context(AsyncExitStack())
        server = await self.start_temporal()
        self.postgres = self.enter_context(LocalPostgres()) if store == "postgres" else None
        url = self.postgres.url if self.postgres else f"sqlite:///{folder / 'store.db'}"
        # Nothing of the user's own Temporal may be reached.
        env = {name: value for name, value in os.environ.items() if not name.startswith("TEMPORAL_")}
        env |= {
            "TEMPORAL_ADDRESS": server.address,
            "TEMPORAL_CONFIG_FILE": str(folder / "none.toml"),
            "PERDURE_STORE": url,
            "EFFECTS": str(self.effects.folder),
            "PYTHONPATH": os.pathsep.join(
                str(Path(file).parents[1]) for file in (__file__, perdure.__file__)
            ),
        }
        self.fleet = Fleet(folder, env, worker_arguments)
        self.in_background(self.fleet.supervise())
        await until(lambda: len(self.fleet.serving()) == SIZE or self.fleet.surprises, STUCK_SECONDS)
        assert not self.fleet.surprises, self.fleet.surprises
        self.client, self.viewers_client = [
            await self.enter_async_context(await Client.connect(server.client, store=url)) for _ in range(2)
        ]

    async def start_temporal(self):
        server = dev_server(self._folder / "temporal.db", port=self._port)
        return await self.temporal.enter_async_context(server)

    def in_background(self, work):
        """Until the end, when any error in it is raised."""
        task = asyncio.create_task(work)

        async def stop():
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

        self.push_async_callback(stop)


async def run(folder, store, seed, turns, *, sessions=16, kinds=KINDS, claim=True):
    """At least `turns` turns. The seed fixes the orders and the faults, though not the processes' timing."""
    started = time.monotonic()
    kinds = [kind for kind in kinds if store == "postgres" or not kind.startswith("postgres")]
    async with Stack() as stack:
        await stack.start(folder, store, [] if claim else ["--no-claim"])
        viewers = {}
        for number in range(sessions):
            user = User(stack.client.session("shop", f"s{number}"), random.Random(f"{seed} user {number}"))
            watched = stack.viewers_client.session("shop", user.session.id)
            viewers[user] = [Viewer(watched), Viewer(watched, random.Random(f"{seed} viewer {number}"))]
            for viewer in viewers[user]:
                stack.in_background(viewer.watch())
        users = list(viewers)
        faults = Faults(stack, users)
        stack.callback(lambda: (folder / "faults.log").write_text("\n".join(sorted(faults.log))))
        async with asyncio.timeout(300 + 2 * turns):
            await _work_under(faults.inflict(seed, kinds, turns), users, turns)
        verdict = await _judge(stack, viewers, faults)
        lines = diary.read(stack.effects)
    faults.landed["provider_error"] = sum(line.what == "provider_error" for line in lines)
    return Report(
        turns=sum(len(user.accepted) for user in users),
        bodies=sum(line.what in ("begin", "key") for line in lines),
        faults=faults.landed,
        verdict=verdict,
        longest_silence=max(user.longest_silence for user in users),
        seconds=time.monotonic() - started,
    )


async def _work_under(faults, users, turns):
    def is_enough():
        done = inflicting.done() and sum(len(user.accepted) for user in users) >= turns
        return done or any(user.stuck for user in users)

    async with asyncio.TaskGroup() as group:
        inflicting = group.create_task(faults)
        await asyncio.wait([group.create_task(user.work(is_enough)) for user in users])
        inflicting.cancel()


async def _judge(stack, viewers, faults):
    async def record_of(session):
        events = [event async for event in session.events(follow=False)]
        return Record(await session.memory(), events, await session.status())

    def is_quiet():
        caught_up = all(
            viewer.cursor == records[user].events[-1].cursor for user in viewers for viewer in viewers[user]
        )
        return caught_up and not draining()

    def draining():
        return [member.ready.stem for member in stack.fleet.members if member.ending is not None]

    records = {user: await insist(lambda user=user: record_of(user.session)) for user in viewers}
    with suppress(TimeoutError):  # Whoever is still behind is reported below.
        await until(is_quiet, STUCK_SECONDS)
    judge = Judge(diary.read(stack.effects), faults.harmed)
    for user, record in records.items():
        judge.session(user, viewers[user], record)
    judge.side_effects()
    judge.verdict.violations += [*stack.fleet.surprises, *(f"{name} never exited." for name in draining())]
    return judge.verdict

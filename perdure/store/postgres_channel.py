"""How processes that share PostgreSQL hear of each other's commits: by NOTIFY, or else by polling."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import asyncpg

from perdure.store.database import OnChange

Connect = Callable[[], Awaitable["asyncpg.Connection[Any]"]]

FAILURES = asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError
"""All that asyncpg raises for a server or a network. A time-out is an `OSError`."""

SAFETY_POLL, DEAF_POLL = 2.0, 0.05
RECONNECT_SECONDS, PING_SECONDS = 0.5, 5.0
_PAYLOAD = re.compile(r"[\w. ]{1,7999}", re.ASCII)  # PostgreSQL's limit, and nothing that needs quoting.


def announcement(channel: str, sessions: set[str]) -> str:
    """SQL that names the sessions, or none if there are too many, which stands for all."""
    payload = " ".join(sessions)
    return f"NOTIFY \"{channel}\", '{payload if _PAYLOAD.fullmatch(payload) else ''}'"


class Subscription:
    """With no way to `connect`, it only polls. A poll costs a query only while something waits."""

    def __init__(self, channel: str, on_change: OnChange, connect: Connect | None) -> None:
        self._channel, self._on_change = channel, on_change
        self._deaf = asyncio.Event()
        self._deaf.set()
        chores = [self._poll(), *([self._keep_listening(connect)] if connect else [])]
        self._tasks = [asyncio.create_task(chore) for chore in chores]

    def committed(self, sessions: set[str]) -> None:
        """This process's own commits need not wait for a poll."""
        if self._deaf.is_set():
            self._on_change(sessions)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)

    async def _goes_deaf_within(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._deaf.wait()
        return self._deaf.is_set()

    async def _poll(self) -> None:
        while True:
            if await self._goes_deaf_within(SAFETY_POLL):
                await asyncio.sleep(DEAF_POLL)
            self._on_change(None)

    async def _keep_listening(self, connect: Connect) -> None:
        while True:
            with suppress(*FAILURES):
                await self._listen(await connect())
            await asyncio.sleep(RECONNECT_SECONDS)

    async def _listen(self, connection: "asyncpg.Connection[Any]") -> None:
        try:
            connection.add_termination_listener(lambda _: self._deaf.set())
            await connection.add_listener(self._channel, self._hear)
            self._deaf.clear()
            self._on_change(None)  # What was announced before now is lost.
            while not await self._goes_deaf_within(PING_SECONDS):
                await connection.execute("SELECT", timeout=PING_SECONDS)  # A cut cable sends no word.
        finally:
            self._deaf.set()
            connection.terminate()

    def _hear(self, connection: object, pid: int, channel: str, payload: object) -> None:
        self._on_change(str(payload).split() or None)

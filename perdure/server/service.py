"""What an API process keeps: one client, and the requests that wait on it."""

import asyncio
import signal
from collections.abc import Awaitable
from typing import Any, TypeVar

from litestar.types import Receive

from perdure.client import Client
from perdure.errors import UnavailableError
from perdure.server.access import Access, Connection

T = TypeVar("T")

STATE_KEY = "perdure"
WATCH_SECONDS = 0.1


class Abandoned(UnavailableError):
    pass


class Service:
    def __init__(self, client: Client | None, access: Access, temporal_ui: str | None) -> None:
        self.access, self.temporal_ui = access, temporal_ui
        self._given = client
        self._own: asyncio.Task[Client] | None = None
        self._waits: set[asyncio.Future[None]] = set()
        self._watching: asyncio.Task[None] | None = None
        self.stopping = False

    @staticmethod
    def of(connection: Connection) -> "Service":
        service: Service | None = connection.app.state.get(STATE_KEY)
        if service is None:
            raise RuntimeError("Perdure's routes need its plugin: Litestar(..., plugins=[PerdurePlugin()]).")
        return service

    async def client(self) -> Client:
        """Connects on first use, since a mounted app is told of no start-up."""
        if self._given:
            return self._given
        # Requests share one attempt, so that an outage does not queue them behind each other's.
        if not self._own or _has_failed(self._own):
            self._own = asyncio.create_task(Client.connect())
        return await asyncio.shield(self._own)

    async def close(self) -> None:
        own, self._own = self._own, None
        if own and not own.cancel() and not _has_failed(own):
            await own.result().close()

    async def while_wanted(self, receive: Receive, work: Awaitable[T]) -> T:
        """Wait, unless the caller hangs up or the server stops. Either ends the wait, and never the turn."""
        task, hang_up = asyncio.ensure_future(work), asyncio.create_task(_hang_up(receive))
        stop: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waits.add(stop)
        if not self._watching or self._watching.done():
            self._watching = asyncio.create_task(self._watch())
        waits: list[asyncio.Future[Any]] = [task, hang_up, stop]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                return task.result()
            raise Abandoned("This server is stopping. The turn goes on, and any other server can follow it.")
        finally:
            self._waits.discard(stop)
            for wait in waits:
                wait.cancel()
            await asyncio.wait(waits)

    async def _watch(self) -> None:
        while self._waits:
            if self.stopping or _host_is_stopping():
                for stop in self._waits:
                    stop.cancel()
            await asyncio.sleep(WATCH_SECONDS)


def _has_failed(task: asyncio.Task[Any]) -> bool:
    return task.done() and (task.cancelled() or task.exception() is not None)


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _host_is_stopping() -> bool:
    """uvicorn tells an app of its shutdown only after all responses have ended, which streams never do."""
    server = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    return getattr(server, "should_exit", False) is True

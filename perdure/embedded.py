"""Temporal, the store and a worker in one call."""

from collections.abc import Generator
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, Unpack

from perdure import settings
from perdure.agent import Runnable
from perdure.client import Client
from perdure.devserver import dev_server_in
from perdure.worker import Worker
from perdure.worker_options import WorkerOptions


class LocalClient(Client):
    """A client whose `close` also stops the stack that it belongs to."""

    address: str
    store_url: str
    ui_url: str | None


class local:
    """Run agents on an embedded stack: `async with local(agent) as client`, or `await local(agent)`.

    Args:
        path: The folder that keeps its sessions from one run to the next.
        port, ui_port: For Temporal and its UI. 0 is any free port, and None is no UI.
    """

    def __init__(
        self,
        *agents: Runnable,
        path: str | Path = settings.FOLDER,
        port: int = 0,
        ui_port: int | None = None,
        **options: Unpack[WorkerOptions],
    ) -> None:
        self._agents, self._options = agents, options
        self._folder, self._port, self._ui_port = Path(path).absolute(), port, ui_port

    def __await__(self) -> Generator[Any, None, LocalClient]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> LocalClient:
        store = settings.store_in(self._folder)
        async with AsyncExitStack() as stack:
            server = await stack.enter_async_context(
                dev_server_in(self._folder, port=self._port, ui_port=self._ui_port)
            )
            await stack.enter_async_context(
                Worker(*self._agents, temporal=server.client, store=store, **self._options)
            )
            client = self._client = await LocalClient.connect(server.client, store=store)
            client.address, client.store_url, client.ui_url = server.address, store, server.ui_url
            client.closing.push_async_exit(stack.pop_all())
        return client

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()

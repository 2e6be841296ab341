"""Running the app on uvicorn, inside a program that has a loop and signals of its own."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from litestar import Litestar

from perdure.errors import ConfigurationError
from perdure.server.access import KEYS_VARIABLE, is_loopback
from perdure.server.service import STATE_KEY, Service

GRACE_SECONDS = 2
"""Streams end at once. This is for a reader that has stopped reading, and so cannot be told."""


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


@asynccontextmanager
async def serving(app: Litestar, host: str = "127.0.0.1", port: int = 8000) -> AsyncIterator[str]:
    """Serve an app from `create_app` while the block runs, and give its URL. Port 0 is any free one."""
    service: Service = app.state[STATE_KEY]
    if not (service.access.configured or is_loopback(host)):
        raise ConfigurationError(
            f"Serving on {host!r} would give everyone who can reach it your agents and sessions. "
            f"Set {KEYS_VARIABLE}, or serve on 127.0.0.1."
        )
    with _listener(host, port) as listener:
        await service.client()  # Wrong settings should stop the start, and not each request.
        config = uvicorn.Config(
            app, log_config=None, ws="none", server_header=False, timeout_graceful_shutdown=GRACE_SECONDS
        )
        server, service.stopping = _Server(config), False
        running = asyncio.create_task(server.serve([listener]))
        try:
            while not (server.started or running.done()):
                await asyncio.sleep(0.01)
            if server.started:
                yield f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        finally:
            server.should_exit = service.stopping = True
            await running


def _listener(host: str, port: int) -> socket.socket:
    try:
        made = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, TypeError) as error:
        raise ConfigurationError(f"Cannot listen on {host}, port {port}: {error}.") from None
    # asyncio turns Nagle's delay off only for sockets that name their protocol.
    return socket.socket(made.family, made.type, socket.IPPROTO_TCP, made.detach())

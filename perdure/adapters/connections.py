"""Connections that all the adapters on one event loop share.

An httpx pool scans each of its connections on every request, which is slow with hundreds of open
streams. So each stream borrows a pool of one connection, and borrowing takes constant time.
"""

import asyncio
import functools
import ssl
import time
import urllib.request
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, nullcontext

import httpx

from perdure.adapters.sockets import Sockets

IDLE_SECONDS = 30


class _Idle:
    """One loop's idle connections by origin, oldest first."""

    def __init__(self) -> None:
        self.by_origin: defaultdict[str, deque[tuple[float, httpx.AsyncHTTPTransport]]] = defaultdict(deque)
        # A loop that shuts down closes its async generators. It gives no other notice.
        self.watcher = self._close_with_the_loop()

    async def close(self, idle_for: float = 0) -> None:
        before = time.monotonic() - idle_for
        for waiting in list(self.by_origin.values()):
            while waiting and waiting[0][0] <= before:
                await waiting.popleft()[1].aclose()

    async def _close_with_the_loop(self) -> AsyncGenerator[None, None]:
        loop = asyncio.get_running_loop()
        try:
            yield
        finally:
            if _idle.pop(loop, None):
                await self.close()


_idle: dict[asyncio.AbstractEventLoop, _Idle] = {}


@asynccontextmanager
async def send(request: httpx.Request, own: httpx.AsyncBaseTransport | None) -> AsyncIterator[httpx.Response]:
    """Open a response, through the caller's own transport or else a shared connection."""
    async with (
        nullcontext(own) if own else _borrow(request.url) as transport,
        aclosing(await transport.handle_async_request(request)) as response,
    ):
        yield response


@asynccontextmanager
async def _borrow(url: httpx.URL) -> AsyncIterator[httpx.AsyncBaseTransport]:
    loop = asyncio.get_running_loop()
    if (idle := _idle.get(loop)) is None:
        for closed in [other for other in list(_idle) if other.is_closed()]:
            _idle.pop(closed, None)
        idle = _idle[loop] = _Idle()
        await anext(idle.watcher)
    await idle.close(idle_for=IDLE_SECONDS)
    waiting = idle.by_origin[f"{url.scheme}://{url.host}:{url.port}"]
    transport = waiting.pop()[1] if waiting else _connect(url)
    try:
        yield transport
    except BaseException:
        await transport.aclose()
        raise
    waiting.append((time.monotonic(), transport))


async def close_idle() -> None:
    if idle := _idle.get(asyncio.get_running_loop()):
        await idle.close()


def _connect(url: httpx.URL) -> httpx.AsyncHTTPTransport:
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    local = url.host in ("localhost", "127.0.0.1", "::1")
    if proxy and (local or urllib.request.proxy_bypass(url.netloc.decode())):
        proxy = None
    transport = httpx.AsyncHTTPTransport(
        verify=_tls(url.scheme),
        limits=httpx.Limits(max_connections=1, keepalive_expiry=IDLE_SECONDS),
        proxy=proxy if not proxy or "://" in proxy else f"http://{proxy}",
    )
    if not proxy:
        transport._pool._network_backend = Sockets()  # httpx passes on no such option to httpcore.
    return transport


@functools.cache
def _tls(scheme: str) -> ssl.SSLContext:
    """Loading the certificates takes tens of milliseconds: do it once, and only for HTTPS."""
    return httpx.create_ssl_context() if scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

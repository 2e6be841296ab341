"""Connections that all the adapters on one event loop share.

They are aiohttp's, behind httpx's transport interface. httpx's own pool scans each of its connections on
every request, and parses HTTP in Python, which costs more than all the rest of reading a token.
"""

import asyncio
import functools
import io
import ssl
import urllib.request
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager

import aiohttp
import httpx
from aiohttp.payload import TOO_LARGE_BYTES_BODY
from yarl import URL

IDLE_SECONDS = 30
MAX_HEADER_BYTES = 100 << 10
# No limit on reading: a model may think for minutes, and the loop bounds the wait for each delta.
CONNECT_SECONDS = 15


def _translated(error: aiohttp.ClientError) -> httpx.TransportError:
    kind = httpx.ConnectTimeout if isinstance(error, TimeoutError) else httpx.NetworkError
    # A response error's own text names the URL, with a proxy's password or a key in its query.
    return kind(error.message if isinstance(error, aiohttp.ClientResponseError) else str(error))


class _Body(httpx.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        content = self._response.content
        try:
            while chunk := await content.readany():
                yield chunk
        except aiohttp.ClientError as error:
            # A server that fails often says why, and then hangs up. aiohttp would drop those last words.
            content.set_exception(None)  # type: ignore[arg-type]
            yield content.read_nowait()
            raise _translated(error) from None

    async def aclose(self) -> None:
        self._response.release()  # It closes the connection, unless the body was read to its end.


class _Shared(httpx.AsyncBaseTransport):
    def __init__(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_SECONDS),
            timeout=aiohttp.ClientTimeout(connect=CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["accept-encoding"],  # A proxy that compresses may hold tokens back.
            auto_decompress=False,
            max_field_size=MAX_HEADER_BYTES,
        )
        self._routes = functools.lru_cache(_route)
        self.open_responses = 0
        # A loop that shuts down closes its async generators. It gives no other notice.
        self.lifetime = self._close_with_the_loop()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url, proxy = self._routes(str(request.url))
        content = await request.aread()
        try:
            response = await self._session.request(
                request.method,
                url,
                headers=request.headers.multi_items(),
                data=content if len(content) <= TOO_LARGE_BYTES_BODY else io.BytesIO(content),
                allow_redirects=False,
                proxy=proxy,
                ssl=_tls() if url.scheme == "https" else True,
            )
        except aiohttp.ClientError as error:
            raise _translated(error) from None
        except ValueError as error:
            raise httpx.LocalProtocolError(str(error)) from None
        return httpx.Response(response.status, headers=response.raw_headers, stream=_Body(response))

    async def _close_with_the_loop(self) -> AsyncGenerator[None, None]:
        loop = asyncio.get_running_loop()
        try:
            yield
        finally:
            _shared.pop(loop, None)
            await self._session.close()


_shared: dict[asyncio.AbstractEventLoop, _Shared] = {}


@asynccontextmanager
async def send(request: httpx.Request, own: httpx.AsyncBaseTransport | None) -> AsyncIterator[httpx.Response]:
    """Open a response, through the caller's own transport or else a shared connection."""
    if own:
        async with aclosing(await own.handle_async_request(request)) as response:
            yield response
        return
    loop = asyncio.get_running_loop()
    if (shared := _shared.get(loop)) is None:
        for closed in [other for other in list(_shared) if other.is_closed()]:
            _shared.pop(closed, None)
        shared = _shared[loop] = _Shared()
        await anext(shared.lifetime)
    shared.open_responses += 1
    try:
        async with aclosing(await shared.handle_async_request(request)) as response:
            yield response
    finally:
        shared.open_responses -= 1


async def close_idle() -> None:
    """While another adapter still streams, they are left to time out."""
    if (shared := _shared.get(asyncio.get_running_loop())) and not shared.open_responses:
        await shared.lifetime.aclose()


def _route(address: str) -> tuple[URL, str | None]:
    """Where to send a request, and through which proxy. A URL's user and password are in the headers."""
    url, proxies = URL(address, encoded=True).with_user(None), urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    local = url.host in ("localhost", "127.0.0.1", "::1")
    if not proxy or local or urllib.request.proxy_bypass(url.host_port_subcomponent or ""):
        return url, None
    return url, proxy if "://" in proxy else f"http://{proxy}"


@functools.cache
def _tls() -> ssl.SSLContext:
    """Loading the certificates takes tens of milliseconds: do it once, and only for HTTPS."""
    return httpx.create_ssl_context()

"""httpcore's network layer on plain asyncio streams.

Its default goes through anyio, whose cancel scope and pause of the socket for each read cost as much as all
the rest of reading a token.
"""

import asyncio
import socket
import ssl
from collections.abc import Awaitable
from typing import Any, TypeVar

import httpcore
from aiohappyeyeballs import start_connection

T = TypeVar("T")


async def _within(
    timeout: float | None, work: Awaitable[T], late: type[Exception], failed: type[Exception]
) -> T:
    try:
        if timeout is None:
            return await work
        async with asyncio.timeout(timeout):
            return await work
    except TimeoutError as error:
        raise late(error) from error
    except OSError as error:
        raise failed(error) from error


class _Stream(httpcore.AsyncNetworkStream):
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        return await _within(timeout, self._reader.read(max_bytes), httpcore.ReadTimeout, httpcore.ReadError)

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        if self._writer.is_closing():
            raise httpcore.WriteError("The connection is closed.")
        if buffer:
            self._writer.write(buffer)
            await _within(timeout, self._writer.drain(), httpcore.WriteTimeout, httpcore.WriteError)

    async def aclose(self) -> None:
        self._writer.transport.abort()  # HTTP frames its own messages, so TLS's farewell can go unsaid.
        await asyncio.sleep(0)  # The socket closes on the loop's next pass.

    async def start_tls(
        self, ssl_context: ssl.SSLContext, server_hostname: str | None = None, timeout: float | None = None
    ) -> "_Stream":
        handshake = self._writer.start_tls(ssl_context, server_hostname=server_hostname)
        try:
            await _within(timeout, handshake, httpcore.ConnectTimeout, httpcore.ConnectError)
        except BaseException:
            await self.aclose()
            raise
        return self

    def get_extra_info(self, info: str) -> Any:
        if info == "is_readable":  # Asked of an idle connection, to learn if the server has closed it.
            return self._reader.at_eof() or self._writer.is_closing()
        return self._writer.get_extra_info(info)


async def _open(host: str, port: int) -> _Stream:
    """Addresses race, so that a dead IPv6 route costs a moment. uvloop cannot do that itself."""
    addresses = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    connected = await start_connection(addresses, happy_eyeballs_delay=0.25)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return _Stream(*await asyncio.open_connection(sock=connected))


class Sockets(httpcore.AsyncNetworkBackend):
    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Any = None,
    ) -> httpcore.AsyncNetworkStream:
        return await _within(timeout, _open(host, port), httpcore.ConnectTimeout, httpcore.ConnectError)

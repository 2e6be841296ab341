"""One connection to an MCP server, shared by a worker's calls."""

import asyncio
import logging
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from contextvars import Context, ContextVar
from typing import Any

from perdure.errors import ConfigurationError
from perdure.text import MAX_BYTES

try:
    import anyio
    import httpx2
    from mcp import Client, StdioServerParameters, stdio_client, types
    from mcp.client.streamable_http import streamable_http_client
except ImportError as error:
    raise ConfigurationError(f"MCP tools need Perdure's `mcp` extra: {error}") from error

Transport = Callable[[], AbstractAsyncContextManager[Any]]

_statuses: ContextVar[list[int]] = ContextVar("statuses")


def watch_statuses() -> list[int]:
    """A list that collects the HTTP statuses of this task's requests, which the SDK's errors leave out."""
    _statuses.set([])
    return _statuses.get()


def stdio_transport(**parameters: Any) -> Transport:
    # A notebook's or a test runner's `sys.stderr` may have no descriptor to give a child process.
    return lambda: stdio_client(StdioServerParameters(**parameters), errlog=sys.__stderr__ or sys.stderr)


def http_transport(url: str, headers: Mapping[str, str], label: str) -> Transport:
    async def note_status(response: httpx2.Response) -> None:
        if response.request.method == "POST":
            _statuses.get([]).append(response.status_code)

    def hide_url(record: logging.LogRecord) -> bool:
        """The HTTP client logs each URL, and some servers take their token there."""
        if isinstance(record.args, tuple):
            record.args = tuple(label if is_ours(each) else each for each in record.args)
        return True

    def is_ours(value: object) -> bool:
        return isinstance(value, httpx2.URL) and value.netloc == httpx2.URL(url).netloc

    @asynccontextmanager
    async def transport() -> AsyncIterator[Any]:
        http = httpx2.AsyncClient(
            headers=dict(headers),
            timeout=httpx2.Timeout(30, read=None),  # The tool's own timeout bounds a call.
            limits=httpx2.Limits(max_connections=None),
            event_hooks={"response": [note_status]},
        )
        log = logging.getLogger("httpx2")
        log.filters.append(hide_url)
        try:
            async with (
                http,
                streamable_http_client(
                    url,
                    http_client=http,
                    max_sse_event_size=2 * MAX_BYTES,  # Images are sent as base64.
                    keep_open_on_network_error=True,  # One call's failure spares the others.
                ) as streams,
            ):
                yield streams
        finally:
            log.removeFilter(hide_url)

    return transport


def never_left(error: BaseException) -> bool:
    """Whether a request failed before any of it was sent."""
    cause = error.__cause__
    # A failed GET is an attempt to pick up the reply of a call that did arrive.
    return isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout) and cause.request.method == "POST"


class Connection:
    """Lives in a task of its own, because the SDK must be closed by the task that opened it.

    Attributes:
        retired: It takes no new calls, and closes when its last one ends.
        statuses: The HTTP statuses seen while connecting.
    """

    def __init__(self, transport: Transport, timeout: float, on_tools_changed: Callable[[], None]) -> None:
        self.retired = False
        self.statuses: list[int] = []
        self.listing = asyncio.Lock()
        self._on_tools_changed = on_tools_changed
        self._users = 0
        self._client: Client | None = None
        self._failure: Exception = ConnectionError("the connection was closed")
        self._settled = asyncio.Event()
        self._stop = asyncio.Event()
        # An empty context, or the first caller's trace and log fields would stick to the connection.
        self.task = asyncio.create_task(self._live(transport, timeout), context=Context())

    async def _live(self, transport: Transport, timeout: float) -> None:
        self.statuses = watch_statuses()
        client = Client(
            self._watched(transport),
            message_handler=self._on_message,
            cache=None,
            validate_tool_results=False,  # The call has happened, so the model should see what came back.
        )
        try:
            with anyio.fail_after(timeout) as limit:
                async with client:
                    limit.deadline = float("inf")
                    self._client = client
                    self._settled.set()
                    await self._stop.wait()
        except Exception as error:
            self._failure = error
        finally:
            self.retired = True
            self._client = None
            self._settled.set()

    @asynccontextmanager
    async def _watched(self, transport: Transport) -> AsyncIterator[Any]:
        """Notice when the server goes, so that the next call is not sent to a dead process."""
        async with transport() as (incoming, outgoing), anyio.create_task_group() as group:
            relay, relayed = anyio.create_memory_object_stream[Any]()

            async def watch() -> None:
                with relay, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                    async for message in incoming:
                        await relay.send(message)
                self.retire()

            group.start_soon(watch)
            with relayed:
                yield relayed, outgoing
            group.cancel_scope.cancel()

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._on_tools_changed()

    @asynccontextmanager
    async def use(self) -> AsyncIterator[Client]:
        self._users += 1
        try:
            await self._settled.wait()
            if self._client is None:
                raise self._failure
            yield self._client
        finally:
            self._users -= 1
            if self.retired:
                self.retire()

    def retire(self) -> None:
        self.retired = True
        if not self._users:
            self._stop.set()

    async def close(self) -> None:
        """Wait for it to close, unless calls are in flight: those may be another worker's."""
        self.retire()
        if self._stop.is_set():
            await asyncio.wait([self.task])

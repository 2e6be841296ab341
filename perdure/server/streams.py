"""Server-sent events. Each reader pulls from the store at its own pace, so none waits for another."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress
from typing import Any

from litestar import Response
from litestar.response.base import ASGIResponse
from litestar.types import Receive, Send

from perdure.events import Event
from perdure.server.problems import Problem, describe
from perdure.server.service import Abandoned, Service

MEDIA_TYPE = "text/event-stream"
PING_SECONDS = 15.0


def frame(data: str, *, id: str | None = None, event: str | None = None) -> str:
    """`data` is compact JSON. It may hold three characters at which some clients split lines."""
    if not data.isascii():
        data = data.replace("\x85", "\\u0085").replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")
    return (f"event: {event}\n" if event else "") + (f"id: {id}\n" if id else "") + f"data: {data}\n\n"


async def frames_of(events: AsyncGenerator[Event]) -> AsyncGenerator[str]:
    async with aclosing(events):
        async for event in events:
            yield frame(event.model_dump_json(), id=event.cursor)


def _error_frame(problem: Problem) -> str:
    return frame(problem.model_dump_json(), event="error")


class EventStream(Response[Any]):
    """Litestar's own neither ends at shutdown nor closes its generator.

    Args:
        on_error: Makes the last frame, if `frames` raises.
        reconnects: Its clients come back with their cursor after a plain end, so a shutdown is no error.
    """

    def __init__(
        self,
        service: Service,
        frames: AsyncGenerator[str],
        *,
        headers: Mapping[str, str] | None = None,
        on_error: Callable[[Problem], str] = _error_frame,
        reconnects: bool = True,
    ) -> None:
        unbuffered = {"Cache-Control": "no-store, no-transform", "X-Accel-Buffering": "no"}
        super().__init__(b"", headers={**unbuffered, **(headers or {})})
        self.service, self.frames, self.on_error, self.reconnects = service, frames, on_error, reconnects

    def to_asgi_response(self, *_: Any, **given: Any) -> ASGIResponse:
        response = _Streaming(
            headers={**(given.get("headers") or {}), **self.headers},
            cookies=[*self.cookies, *(given.get("cookies") or ())],
            media_type=MEDIA_TYPE,
            status_code=200,
        )
        response.stream = self
        return response


class _Streaming(ASGIResponse):
    _should_set_content_length = False
    stream: EventStream

    async def send_body(self, send: Send, receive: Receive) -> None:
        async def write(text: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        async def pump() -> None:
            async with aclosing(self.stream.frames) as frames:
                async for text in frames:
                    await write(text)
                    await asyncio.sleep(0)  # Writes seldom suspend, and a backlog must not hide a hang-up.

        async def ping() -> None:
            with suppress(OSError):
                while True:
                    await write(": ping\n\n")  # The first gets the headers through a proxy's buffer.
                    await asyncio.sleep(PING_SECONDS)

        pinging, last = asyncio.create_task(ping()), ""
        try:
            await self.stream.service.while_wanted(receive, pump())
        except ConnectionError:
            pass
        except Exception as error:
            if not (isinstance(error, Abandoned) and self.stream.reconnects):
                last = self.stream.on_error(describe(error)[1])
        finally:
            pinging.cancel()
        with suppress(OSError):
            await write(last, more=False)

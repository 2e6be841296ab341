"""Carries `ctx.progress` from a tool, on any thread, to the store."""

import asyncio
import math
from collections import deque
from contextlib import suppress

from perdure.errors import PerdureError
from perdure.events import ToolProgressEvent
from perdure.store import Store, claims, steps
from perdure.store.ledger import Ledger
from perdure.text import shorten, well_formed

MAX_WAITING, MAX_MESSAGE_BYTES = 1000, 8000


class Progress:
    """Reports are hints: in a flood or an outage, some are dropped rather than hold up the tool."""

    def __init__(self, store: Store, uid: str, call_id: str) -> None:
        self._store, self._uid, self._call_id = store, uid, call_id
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[ToolProgressEvent] = deque(maxlen=MAX_WAITING)
        self._writing: asyncio.Task[None] | None = None

    def report(self, message: str, fraction: float | None) -> None:
        text = well_formed(shorten(message, MAX_MESSAGE_BYTES))
        fraction = fraction if fraction is not None and math.isfinite(fraction) else None
        self._waiting.append(ToolProgressEvent(call_id=self._call_id, message=text, fraction=fraction))
        with suppress(RuntimeError):  # A thread that timed out can outlive the loop.
            self._loop.call_soon_threadsafe(self._start)

    def _start(self) -> None:
        if self._waiting and (self._writing is None or self._writing.done()):
            self._writing = asyncio.create_task(self._write())

    async def _write(self) -> None:
        while self._waiting:
            events = [self._waiting.popleft() for _ in range(len(self._waiting))]

            async def show(ledger: Ledger, events: list[ToolProgressEvent] = events) -> None:
                await claims.show_progress(
                    ledger, await steps.get_call(ledger.tx, self._uid, self._call_id), events
                )

            with suppress(PerdureError):
                await self._store.change(self._uid, show)

    async def flush(self) -> None:
        self._start()
        if self._writing:
            await self._writing

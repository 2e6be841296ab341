"""The life of one tool call's dependencies: opened before the body, closed after it."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from perdure.calling import call
from perdure.context import ToolContext
from perdure.log import logger

_background: set[asyncio.Task[Any]] = set()


def _spawn(work: Awaitable[Any]) -> None:
    task = asyncio.ensure_future(work)
    _background.add(task)  # The event loop holds its tasks only weakly.
    task.add_done_callback(_background.discard)


class Scope:
    """Runs a call's providers and body, and closes what they opened.

    All the sync code shares one thread, because objects such as SQLite connections work only in the
    thread that made them.
    """

    def __init__(self, context: ToolContext) -> None:
        self.context = context
        self.cache: dict[Any, Any] = {}
        self._stack = AsyncExitStack()
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] | None = None
        self._last_job: Future[Any] | None = None

    async def run(self, work: Callable[[], Awaitable[Any]]) -> Any:
        """Do the work and close. A provider sees the work's error but cannot turn it into a success."""
        try:
            result = await work()
        except BaseException as error:
            if self._last_job and not self._last_job.done():
                # A thread cannot be stopped, so what it uses stays open until it returns.
                _spawn(self._close_after(self._last_job))
            else:
                await self._close(error)
            raise
        await self._close(None)
        return result

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if inspect.iscoroutinefunction(function):
            return await function(*args, **kwargs)
        result = await self._in_thread(function, *args, **kwargs)
        return await result if inspect.iscoroutine(result) else result

    async def enter(self, manager: Any) -> Any:
        if isinstance(manager, AbstractAsyncContextManager):
            return await self._stack.enter_async_context(manager)
        # The exit is registered first, so that it also follows an entry that outlasts a timeout.
        entered = ExitStack()
        self._stack.push_async_exit(partial(self._in_thread, entered.__exit__))
        return await self._in_thread(entered.enter_context, manager)

    async def _in_thread(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._jobs is None:
            self._jobs = SimpleQueue()
            _spawn(call(_serve, self._jobs))
        self._last_job = Future()
        self._jobs.put((partial(function, *args, **kwargs), self._last_job))
        return await asyncio.wrap_future(self._last_job)

    async def _close(self, error: BaseException | None) -> None:
        try:
            details = (None, None, None) if error is None else (type(error), error, error.__traceback__)
            await self._stack.__aexit__(*details)
        finally:
            if self._jobs:
                self._jobs.put(None)

    async def _close_after(self, job: Future[Any]) -> None:
        with suppress(Exception):
            await asyncio.wrap_future(job)
        try:
            await self._close(job.exception())
        except Exception:
            logger(call_id=self.context.call_id).exception("A dependency failed to close after a timeout")


def _serve(jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]) -> None:
    for function, future in iter(jobs.get, None):
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:
                unsafe = isinstance(error, StopIteration | SystemExit)  # As in `call`.
                future.set_exception(RuntimeError(repr(error)) if unsafe else error)

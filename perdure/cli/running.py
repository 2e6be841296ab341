"""The event loop that every command runs on, and how it is stopped."""

import asyncio
import gc
import logging
import multiprocessing
import os
import signal
import warnings
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from perdure.cli import logs
from perdure.cli.telemetry import exporting_spans
from perdure.errors import ConfigurationError

T = TypeVar("T")

INTERRUPTED = 128 + signal.SIGINT


def run(main: Coroutine[Any, Any, T], *, service: bool = False) -> T:
    """Run a command, on uvloop where there is one. A service logs in full and traces. Others only warn."""
    with ExitStack() as stack:
        try:
            if service:
                logs.follow_variable()
                stack.enter_context(exporting_spans())
        except ConfigurationError:
            warnings.filterwarnings("ignore", "coroutine .* was never awaited")  # `main`, and those in it.
            raise
        logs.configure(logging.INFO if service else logging.WARNING, detailed=service)
        # What is loaded now stays for good, so the collector need not walk it again and again.
        gc.freeze()
        gc.set_threshold(20_000, 2, 2)
        try:
            from uvloop import run as run_loop
        except ImportError:
            return asyncio.run(main)
        return run_loop(main)


async def first_of(*work: Coroutine[Any, Any, T]) -> T:
    """The result of the first to end. The others are cancelled."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    results = [task.result() for task in done]  # Any of them may have failed.
    return results[0]


@contextmanager
def handling(handler: Callable[[int], object], *signals: int) -> Iterator[None]:
    """Not `loop.add_signal_handler`, which Windows lacks and a blocked loop would delay."""
    before = {number: signal.signal(number, lambda number, _: handler(number)) for number in signals}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


async def until_stopped(main: Coroutine[Any, Any, None], *, hurry: bool = True) -> bool:
    """SIGTERM or Ctrl-C cancels `main`, which then cleans up in peace. Returns whether it was stopped.

    With `hurry`, a second Ctrl-C exits at once.
    """
    task, stopping = asyncio.create_task(main), False

    def stop(number: int) -> None:
        nonlocal stopping
        if not stopping:
            stopping = True
            task.get_loop().call_soon_threadsafe(task.cancel)
        elif hurry and number == signal.SIGINT:
            for child in multiprocessing.active_children():
                child.kill()
            os._exit(INTERRUPTED)

    with handling(stop, signal.SIGINT, signal.SIGTERM):
        await asyncio.wait([task])
    if not task.cancelled():
        task.result()
    return stopping

"""What commands share: the event loop, signals, logging and errors."""

import asyncio
import json
import logging
import multiprocessing
import os
import signal
import sys
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from typing import Annotated, Any, TypeVar

import typer
from pydantic_core import to_jsonable_python

from perdure.cli import logs
from perdure.cli.telemetry import exporting_spans
from perdure.client import Client
from perdure.directory import Directory
from perdure.errors import ConfigurationError
from perdure.link import Link
from perdure.log import logger
from perdure.printing import inert
from perdure.results import Page

T = TypeVar("T")

Tenant = Annotated[str | None, typer.Option(help="Act as an owner in this tenant.")]
User = Annotated[str | None, typer.Option(help="Act as this user.")]
Roles = Annotated[list[str] | None, typer.Option("--role", help="Act with this role. Can be repeated.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]

INTERRUPTED = 128 + signal.SIGINT


def one_line(text: object) -> str:
    return inert(" ".join(str(text).split()))


def tell(text: str) -> None:
    """For the person, and not for a pipe."""
    if logs.as_json:
        logger().info(text)
    else:
        print(one_line(text), file=sys.stderr, flush=True)


def complain(error: object) -> None:
    if logs.as_json:
        logger().error(str(error))
    else:
        tell(f"Error: {error}")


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
        try:
            from uvloop import run as run_loop
        except ImportError:
            return asyncio.run(main)
        return run_loop(main)


def with_client(action: Callable[[Client], Awaitable[T]], *, agent: str | None = None) -> T:
    """A wrong `agent` is refused before the action begins."""

    async def connected() -> T:
        link = await Link.open(None, None)
        async with Client(link) as client:
            if agent is not None:
                await Directory(link).require(agent)
            elif not await client.agents():  # Most likely the wrong folder, where all would look empty.
                tell(
                    f"No worker has used the store {link.store.db.name}. "
                    "Run this in the worker's folder, or give both the same PERDURE_STORE."
                )
            return await action(client)

    return run(connected())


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


async def pages(fetch: Callable[..., Awaitable[Page[T]]]) -> AsyncIterator[T]:
    after = None
    while True:
        page = await fetch(after=after)
        for item in page:
            yield item
        if not (after := page.next):
            return


def json_line(value: object) -> str:
    """In ASCII, so that no terminal acts on it and no reader splits it."""
    return json.dumps(to_jsonable_python(value, bytes_mode="base64"))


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

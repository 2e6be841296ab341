"""What commands share: the event loop, signals, logging and errors."""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, TypeVar

import typer

from perdure.cli import logs
from perdure.client import Client
from perdure.printing import inert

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
    print(one_line(text), file=sys.stderr, flush=True)


def complain(error: object) -> None:
    tell(f"Error: {error}")


def run(main: Coroutine[Any, Any, T], *, service: bool = False) -> T:
    """Run a command, on uvloop where there is one. A service logs in full, and others only warn."""
    logs.configure(logging.INFO if service else logging.WARNING, detailed=service)
    try:
        from uvloop import run as run_loop
    except ImportError:
        return asyncio.run(main)
    return run_loop(main)


def with_client(action: Callable[[Client], Awaitable[T]]) -> T:
    async def connected() -> T:
        async with await Client.connect() as client:
            return await action(client)

    return run(connected())


@contextmanager
def handling(handler: Callable[[int], object], *signals: int) -> Iterator[None]:
    """Not `loop.add_signal_handler`, which Windows lacks and a blocked loop would delay."""
    before = {number: signal.signal(number, lambda number, _: handler(number)) for number in signals}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


async def until_stopped(main: Coroutine[Any, Any, None]) -> None:
    """SIGTERM or Ctrl-C cancels `main`, which then cleans up in peace. A second Ctrl-C exits at once."""
    task, stopping = asyncio.create_task(main), False

    def stop(number: int) -> None:
        nonlocal stopping
        if not stopping:
            stopping = True
            task.get_loop().call_soon_threadsafe(task.cancel)
        elif number == signal.SIGINT:
            os._exit(INTERRUPTED)

    with handling(stop, signal.SIGINT, signal.SIGTERM):
        await asyncio.wait([task])
    if not task.cancelled():
        task.result()

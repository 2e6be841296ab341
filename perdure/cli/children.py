"""Workers in processes of their own, which are restarted if they die and never outlive their parent."""

import asyncio
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

from perdure.cli import logs
from perdure.cli.launch import Launch, Recipe, Started
from perdure.errors import PerdureError
from perdure.log import logger
from perdure.worker_options import DRAIN_SECONDS

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30
OVERTIME_SECONDS = 10
"""After its drain, how long a child may take to exit. A tool that never returns could hold it for ever."""

_processes = multiprocessing.get_context("spawn")  # Temporal's threads do not survive a fork.


class Keeper:
    """Keeps one worker running. `started` is None whenever that worker is not up."""

    def __init__(self, recipe: Recipe, on_start: Callable[[Started], object] = lambda _: None) -> None:
        self._recipe, self._on_start = recipe, on_start
        self.started: Started | None = None

    async def run(self) -> None:
        """Until it is cancelled, which drains the worker. Only a failure of the first start is raised."""
        await self._run_one()
        pause = FIRST_PAUSE
        while True:
            await asyncio.sleep(pause)
            try:
                await self._run_one()
                pause = FIRST_PAUSE
            except PerdureError as error:
                pause = min(pause * 2, LONGEST_PAUSE)
                logger().error(f"{error} Trying again in {pause:g} s.")

    async def _run_one(self) -> None:
        ours, theirs = _processes.Pipe()
        child = _processes.Process(target=_as_child, args=(self._recipe, theirs))
        child.start()
        theirs.close()
        try:
            self.started = await _first_word(ours)
            self._on_start(self.started)
            await _until(lambda: not child.is_alive())
            logger(pid=child.pid, exit_code=child.exitcode).error("A worker process ended. Starting another.")
        finally:
            self.started = None
            ours.close()
            await _until(lambda: not child.is_alive())


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(0.05)


async def _first_word(pipe: Connection) -> Started:
    try:
        await _until(pipe.poll)
        word: Started | str = pipe.recv()
    except (EOFError, OSError):
        word = "A worker process ended while it was starting."
    if isinstance(word, str):
        raise PerdureError(word)
    return word


def _as_child(recipe: Recipe, parent: Connection) -> None:
    def tell_parent(word: Started | str) -> None:
        with suppress(OSError):
            parent.send(word)

    logs.follow_variable()
    launch = Launch(recipe)
    threading.Thread(target=_stop_with, args=(parent, launch), daemon=True).start()
    try:
        launch.run(tell_parent)
    except PerdureError as error:
        tell_parent(str(error))
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        pass


def _stop_with(parent: Connection, launch: Launch) -> None:
    """The pipe closes when the parent wants a stop, and also when it dies, by whatever means."""
    with suppress(EOFError, OSError):
        parent.recv()
    signal.raise_signal(signal.SIGTERM)
    time.sleep(
        (launch.worker.options.get("drain_seconds", DRAIN_SECONDS) if launch.worker else 0) + OVERTIME_SECONDS
    )
    os._exit(1)

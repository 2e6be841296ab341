"""A worker that is replaced whenever the user's code changes."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from importlib.util import cache_from_source
from pathlib import Path

from perdure.cli.children import Keeper
from perdure.cli.launch import Recipe, Started
from perdure.cli.output import complain, tell
from perdure.cli.running import first_of
from perdure.errors import ConfigurationError, PerdureError
from perdure.skills import SKILL_FILE

NOT_THE_USERS = {"site-packages", "node_modules"}


async def keep_current(recipe: Recipe, folders: Sequence[Path], on_first: Callable[[Started], None]) -> None:
    """A failure of the first start is raised, since it may be the command that is wrong."""
    first, changed = True, asyncio.Event()

    def on_start(started: Started) -> None:
        nonlocal first
        if first:
            on_first(started)
        else:
            tell(f"Reloaded {', '.join(started.agents)}.")
        first = False

    async def work() -> None:
        try:
            await Keeper(recipe, on_start).run()
        except PerdureError as error:
            if first:
                raise
            complain(error)
            tell("Waiting for a change. Messages are safe, and wait for the next worker.")

    async def replace_at_each_change() -> None:
        async with asyncio.TaskGroup() as workers:
            while True:
                current = workers.create_task(work())
                await changed.wait()
                changed.clear()
                current.cancel()  # It drains beside its successor, so a slow tool delays no reload.

    async def watch() -> None:
        async for files in _changes(folders):
            tell(f"{', '.join(sorted(file.name for file in files)[:3])} changed.")
            changed.set()

    try:
        await first_of(watch(), replace_at_each_change())
    except ExceptionGroup as group:
        raise group.exceptions[0] from None


async def _changes(folders: Sequence[Path]) -> AsyncIterator[set[Path]]:
    from watchfiles import awatch

    def is_source(_: object, name: str) -> bool:
        file = Path(name)
        inside = (file.relative_to(folder).parts for folder in folders if file.is_relative_to(folder))
        return (file.suffix == ".py" or file.name == SKILL_FILE) and any(
            not any(part.startswith(".") or part in NOT_THE_USERS for part in parts) for parts in inside
        )

    try:
        # The store is in the watched folder, and its writes would stretch the default wait to 1.6 s.
        async for changes in awatch(
            *folders, watch_filter=is_source, debounce=300, ignore_permission_denied=True
        ):
            files = {Path(name) for _, name in changes}
            for file in files:
                # Python would miss an edit that kept the file's size and the second of its last one.
                with suppress(OSError):
                    Path(cache_from_source(file)).unlink()
            yield files
    except OSError as error:
        raise ConfigurationError(f"Cannot watch for changes: {error}. Pass --no-reload.") from None

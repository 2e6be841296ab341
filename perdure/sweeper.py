"""A worker's rounds: finish what dead clients and terminated workflows left half done."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from perdure.errors import NotFoundError, PerdureError, WrongStoreError
from perdure.link import Link
from perdure.log import logger
from perdure.store import catalog

ROUND_SECONDS, BATCH = 1.0, 200
SILENT_SECONDS = 10
RETENTION_ROUND_SECONDS = 60


class Sweeper:
    def __init__(self, link: Link, agents: list[str], retention_days: float | None) -> None:
        self._link, self._database, self._agents = link, link.store.db, agents
        self._retention = retention_days and retention_days * 86400
        self._reported_at, self._expire_at = time.monotonic(), 0.0

    @property
    def reaches_store(self) -> bool:
        return time.monotonic() - self._reported_at < SILENT_SECONDS

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:  # Apart, so that a slow Temporal delays no report.
            for chore in (self._report, self._tend):
                group.create_task(self._repeat(chore))

    @staticmethod
    async def _repeat(chore: Callable[[], Awaitable[None]]) -> None:
        while True:
            await asyncio.sleep(ROUND_SECONDS)
            try:
                await chore()
            except PerdureError as error:
                logger().warning(str(error))
            except Exception:
                logger().exception("A round of upkeep failed.")

    async def _report(self) -> None:
        await self._database.write(partial(catalog.report_alive, agents=self._agents))
        self._reported_at = time.monotonic()

    async def _tend(self) -> None:
        if self._retention and time.monotonic() >= self._expire_at:
            limit = BATCH // 2
            expire = partial(catalog.expire, agents=self._agents, seconds=self._retention, limit=limit)
            if await self._database.write(expire) < limit:
                self._expire_at = time.monotonic() + min(self._retention, RETENTION_ROUND_SECONDS)
        for each in await self._database.write(
            partial(catalog.take_stalled, agents=self._agents, limit=BATCH)
        ):
            with suppress(NotFoundError, WrongStoreError):  # The second is for its client to report.
                await (self._link.finish_deleting if each.deleted else self._link.tend)(each.session)

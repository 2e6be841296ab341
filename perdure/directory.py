"""What a client knows of the workers, so that a mistake gets an error and never a silent wait."""

import asyncio
import difflib
import time

from perdure.errors import UnavailableError, UnknownAgentError
from perdure.link import Link
from perdure.log import logger
from perdure.results import AgentInfo
from perdure.store import catalog

STARTUP_SECONDS = 3.0
ABSENT_SECONDS = 4.0


class Directory:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._known: set[str] = set()
        self._checked_at: dict[str, float] = {}
        self._warned: set[str] = set()

    async def get(self, name: str) -> AgentInfo:
        """With no agent in the store at all, a first worker gets a moment to start."""
        database, deadline = self._link.store.db, time.monotonic() + STARTUP_SECONDS
        while (
            not (agents := {a.name: a for a in await catalog.agents(database)})
            and time.monotonic() < deadline
        ):
            await asyncio.sleep(0.05)
        if name in agents:
            self._known.add(name)
            return agents[name]
        await self._link.check_store(name)
        hint = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(name, agents, 1))
        raise UnknownAgentError(
            f"No worker has served an agent named {name!r} from the store {database.name}.{hint} "
            f"Known agents: {', '.join(agents) or 'none'}. Start one with `perdure worker MODULE:ATTR`."
        )

    async def require(self, name: str) -> None:
        if name not in self._known:
            await self.get(name)

    async def check_on_workers(self, name: str) -> None:
        """Say so, once, if the agent has no worker. Raise if its workers use another store."""
        if time.monotonic() - self._checked_at.get(name, -1e9) < 1:
            return
        try:
            seen_at = (await self.get(name)).seen_at.timestamp()
            absent = time.time() - seen_at > ABSENT_SECONDS
            if absent:
                await self._link.check_store(name, since=seen_at)
        except UnavailableError as error:
            logger().warning(f"{error} Still waiting.")
        else:
            if absent and name not in self._warned:
                logger(agent=name).warning(
                    f"No worker is running for the agent {name!r}. The message is safe, and waits for one. "
                    "Start one with `perdure worker MODULE:ATTR`."
                )
            (self._warned.add if absent else self._warned.discard)(name)
        self._checked_at[name] = time.monotonic()

"""Many messages, a session each. Ids come from the content, so a second run finds the first one's work."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from perdure.errors import (
    ConfigurationError,
    InvalidInputError,
    NotFoundError,
    PerdureError,
    UnknownAgentError,
    WrongStoreError,
)
from perdure.principal import checked_id
from perdure.results import TurnResult
from perdure.session import Session
from perdure.store import persist
from perdure.store.steps import digest

TURN_ID = "batch"


@dataclass(frozen=True)
class BatchItem:
    """One of `result` and `error` is set."""

    index: int
    message: str
    session_id: str
    result: TurnResult | None = None
    error: PerdureError | None = None

    @property
    def output(self) -> str | None:
        return self.result.output if self.result else None


class Batch:
    def __init__(
        self,
        session: Callable[[str], Session],
        agent: str,
        messages: Iterable[str],
        *,
        concurrency: int,
        id: str | None,
        retry_failed: bool,
    ) -> None:
        if isinstance(messages, str):
            raise InvalidInputError("messages must be a list of strings, not one string.")
        if not isinstance(concurrency, int) or concurrency < 1:
            raise ConfigurationError(f"concurrency must be 1 or more: {concurrency!r}.")
        self._session, self._agent, self._messages = session, agent, list(messages)
        self._concurrency, self._retry_failed = concurrency, retry_failed
        self.id = digest(self._messages) if id is None else checked_id("batch id", id)

    def __len__(self) -> int:
        return len(self._messages)

    def __await__(self) -> Generator[Any, None, list[BatchItem]]:
        return self._in_order().__await__()

    async def _in_order(self) -> list[BatchItem]:
        return sorted([item async for item in self], key=lambda item: item.index)

    async def __aiter__(self) -> AsyncIterator[BatchItem]:
        ended: asyncio.Queue[BatchItem | Exception] = asyncio.Queue()
        waiting = self._numbered()

        async def work() -> None:
            try:
                for item in waiting:
                    ended.put_nowait(await self._run(*item))
            except Exception as error:
                ended.put_nowait(error)

        lanes = [asyncio.create_task(work()) for _ in range(min(self._concurrency, len(self)))]
        try:
            for _ in range(len(self)):
                item = await ended.get()
                if isinstance(item, Exception):
                    raise item
                yield item
        finally:
            for lane in lanes:
                lane.cancel()

    def _numbered(self) -> Iterator[tuple[int, str, str]]:
        """Within one batch id, an item keeps its session when others are added, removed or moved."""
        seen: Counter[str] = Counter()
        for index, message in enumerate(self._messages):
            key = digest(self.id, self._agent, message)
            seen[key] += 1
            yield index, message, f"batch-{key}-{seen[key]}"

    async def _run(self, index: int, message: str, session_id: str) -> BatchItem:
        session = self._session(session_id)
        turn = session.turn(TURN_ID)
        try:
            try:
                status = await persist(turn.status)
            except NotFoundError:
                await persist(lambda: session.send(message, id=TURN_ID))
            else:
                if self._retry_failed and status in ("failed", "interrupted"):
                    await persist(session.resume)
            return BatchItem(index, message, session_id, result=await turn.result())
        except (UnknownAgentError, WrongStoreError):  # Every item would fail alike.
            raise
        except PerdureError as error:
            return BatchItem(index, message, session_id, error=error)

"""Following a session from any process. It all comes from the store, so viewers cost no workflow history."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial

from perdure.directory import Directory
from perdure.errors import UnavailableError
from perdure.events import Event, FinalEvent
from perdure.link import Link
from perdure.memory import FinalStep, messages_of
from perdure.results import TurnResult, TurnStatus
from perdure.store import feed, inbox, persist, transcript
from perdure.store.feed import Feed
from perdure.store.ledger import CHECK_SECONDS
from perdure.store.listener import Condition


class Follower:
    def __init__(self, link: Link, directory: Directory, uid: str) -> None:
        self.link, self.database, self.uid = link, link.store.db, uid
        self._directory = directory

    async def until(self, condition: Condition) -> None:
        """Wait, and now and then look for a reason why nothing happens."""
        patience = CHECK_SECONDS
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    return await self.link.store.until(self.uid, condition)
            patience = min(patience * 1.25, 15)
            with suppress(UnavailableError):
                session = await self.link.store.get(self.uid)
                if session.head.status == "running":
                    await self._directory.check_on_workers(session.head.agent)
                    if session.head.unseen:
                        await self.link.tend(session, wake=False)

    async def events(self, place: Feed, *, follow: bool = True) -> AsyncGenerator[Event]:
        while True:
            for event in await persist(lambda: place.read(self.database)):
                yield event
            if place.more:
                await asyncio.sleep(0)  # Reads may not suspend, and a long backlog must not hog the loop.
            elif follow:
                await self.until(lambda mark: mark.seq > place.seq)
            else:
                return


class Turn:
    """A handle on one message. It follows the turn's latest run, so it also serves after a resume."""

    def __init__(self, turn_id: str, session_id: str, follower: Callable[[], Awaitable[Follower]]) -> None:
        self.id, self.session_id = turn_id, session_id
        self._follower = follower

    async def _locate(self, follower: Follower) -> inbox.Place:
        return await follower.database.read(partial(inbox.locate, uid=follower.uid, turn_id=self.id))

    async def status(self) -> TurnStatus:
        follower = await self._follower()
        place = await self._locate(follower)
        head = place.session.head
        if place.first_seq is None:
            return "queued"
        if head.running and place.session.turn.id == place.turn_id:
            return "waiting_approval" if head.approvals else "running"
        assert place.run_seq
        return (await self._ending(follower, place.run_seq))[1].status

    async def _ending(self, follower: Follower, start: int) -> tuple[int, FinalEvent]:
        ending = await persist(lambda: feed.first_ending(follower.database, follower.uid, start))
        assert ending, "The run has ended."
        return ending

    async def interrupt(self) -> bool:
        """As `session.interrupt`, but only if this is the turn that is running."""
        follower = await self._follower()
        place = await self._locate(follower)
        return await follower.link.interrupt(
            follower.uid, partial(inbox.interrupt_turn, turn_id=place.turn_id)
        )

    async def _begun(self, follower: Follower) -> tuple[inbox.Place, int]:
        while (place := await persist(lambda: self._locate(follower))).run_seq is None:
            seen = place.session.epoch, place.session.writer
            await follower.until(lambda mark, seen=seen: (mark.epoch, mark.writer) != seen)  # type: ignore[misc]
        return place, place.run_seq

    async def events(self, after: str | None = None, *, follow: bool = True) -> AsyncGenerator[Event]:
        """The turn's events, up to its `FinalEvent`. Leaving early never stops the turn.

        Args:
            follow: Wait for more. With False, stop after the events that there are now.
        """
        follower = await self._follower()
        resumed, now = Feed(follower.uid, after), await persist(lambda: self._locate(follower))
        resumed.check_within(now.session.seq)
        if now.run_seq is None and not follow:
            return
        begun, start = await self._begun(follower)
        # With a cursor, an earlier run counts too, since the viewer must not miss how it ended.
        first = start if after is None else begun.first_seq or start
        place = resumed if resumed.seq >= first else Feed(follower.uid, str(first - 1))
        ending = await persist(lambda: feed.first_ending(follower.database, follower.uid, start))
        if ending and place.seq >= ending[0]:
            return
        async with aclosing(follower.events(place, follow=follow)) as events:
            async for event in events:
                yield event
                if isinstance(event, FinalEvent):
                    return

    async def result(self, timeout: float | None = None) -> TurnResult:
        """Wait for the ending. A failed turn raises its error. `TimeoutError` leaves the turn running."""
        try:
            async with asyncio.timeout(timeout):
                return await self._result()
        except TimeoutError:
            raise TimeoutError(f"Turn {self.id!r} has not ended after {timeout} s. It goes on.") from None

    async def _result(self) -> TurnResult:
        follower = await self._follower()
        database, uid = follower.database, follower.uid
        place, start = await self._begun(follower)
        session = place.session
        if session.head.running and session.turn.id == place.turn_id:
            await follower.until(lambda mark: mark.epoch > session.epoch)
        (end, final), first = await self._ending(follower, start), place.first_seq or start
        if final.status == "failed":
            assert final.error
            raise final.error.to_error()
        steps = await persist(lambda: transcript.read_steps(database, uid, first, end))
        return TurnResult(
            output=final.answer,
            status=final.status,
            usage=final.usage,
            session_id=self.session_id,
            turn_id=place.turn_id,
            agent_name=final.agent_name,
            messages=messages_of(steps),
            finish_reason=steps[-1].finish_reason if isinstance(steps[-1], FinalStep) else None,
        )

    def __repr__(self) -> str:
        return f"Turn(id={self.id!r}, session_id={self.session_id!r})"

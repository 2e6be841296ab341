"""The people in one session: a user who sends orders and sees them through, and viewers who watch."""

import asyncio
import time
from contextlib import aclosing, suppress

from chaos.agent import make_order
from perdure import AlreadyDecidedError, ApprovalEvent, FinalEvent, NothingToResumeError, UnavailableError

STUCK_SECONDS = 90


async def insist(request):
    """Repeat a request through an outage. Each that the campaign makes is safe to repeat."""
    while True:
        with suppress(UnavailableError):
            return await request()
        await asyncio.sleep(0.2)


class User:
    def __init__(self, session, rng):
        self.session, self._rng = session, rng
        self.accepted = []
        self.ended = set()
        self.stuck = False
        self.heard_at, self.longest_silence = time.monotonic(), 0.0
        self._cursor = None

    async def work(self, is_enough):
        try:
            async with asyncio.timeout(STUCK_SECONDS) as self._patience:
                settled = True
                while not (settled and is_enough()):
                    for _ in range(self._rng.choice([1, 1, 1, 2, 3])):
                        await self._send()
                    settled = await self._see_through(may_give_up=self._rng.random() < 0.3)
                    # About as long as a workflow's quiet spell, so that messages meet its ending.
                    await asyncio.sleep(self._rng.choice([0, 0, 0, self._rng.uniform(0.4, 0.8)]))
        except TimeoutError:
            self.stuck = True

    async def _send(self):
        turn_id = f"{self.session.id}-t{len(self.accepted)}"
        order = make_order(self._rng, turn_id)
        await insist(lambda: self.session.send(order, id=turn_id))
        self.accepted.append(turn_id)

    async def _see_through(self, may_give_up):
        """Approve and resume until the last message is answered. False if it was left for a new message."""
        async with aclosing(self.session.events(self._cursor)) as events:
            async for event in events:
                self._hear(event)
                if isinstance(event, ApprovalEvent) and event.request.status == "pending":
                    with suppress(AlreadyDecidedError):
                        await insist(lambda call_id=event.call_id: self.session.approve(call_id))
                elif isinstance(event, FinalEvent):
                    self.ended.add(event.turn_id)
                    completed = event.status == "completed"
                    if event.turn_id == self.accepted[-1] and (completed or may_give_up):
                        return completed
                    if not completed:
                        with suppress(NothingToResumeError):
                            await insist(self.session.resume)
        raise AssertionError(f"The events of {self.session.id} came to an end.")

    def _hear(self, event):
        now = time.monotonic()
        self.longest_silence = max(self.longest_silence, now - self.heard_at)
        self._cursor, self.heard_at = event.cursor, now
        self._patience.reschedule(asyncio.get_running_loop().time() + STUCK_SECONDS)


class Viewer:
    """With an `rng` it keeps hanging up and coming back by its cursor, at times after a pruning."""

    def __init__(self, session, rng=None):
        self.session, self._rng = session, rng
        self.events = []

    @property
    def cursor(self):
        return self.events[-1].cursor if self.events else None

    async def watch(self):
        while True:
            async with aclosing(self.session.events(self.cursor)) as events:
                async for event in events:
                    self.events.append(event)
                    if self._rng and self._rng.random() < 0.05:
                        break
            await asyncio.sleep(self._rng.choice([0, 0, 0, 0.1, 1.5]))

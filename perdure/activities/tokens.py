"""Tokens go to the store in batches that all of a worker's sessions share."""

import asyncio
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Literal

from perdure.messages import Delta
from perdure.store import Store
from perdure.store.ledger import Snapshot
from perdure.store.replies import Token, Tokens, add_tokens
from perdure.text import well_formed

GATHER_SECONDS = 0.001


class Draft:
    """The tokens of one attempt that are not stored yet."""

    def __init__(self, pump: "TokenPump", session: Snapshot) -> None:
        assert session.writer
        self._pump = pump
        self._address = session.uid, session.writer, session.turn.id, session.turn.agent
        self._pieces: list[Token] = []
        self._half_pair = {"text": "", "reasoning": ""}
        self.writing: asyncio.Task[None] | None = None

    def add(self, delta: Delta) -> None:
        if delta.reasoning:
            self._add("reasoning", delta.reasoning)
        if delta.content:
            self._add("text", delta.content)

    def _add(self, kind: Literal["text", "reasoning"], text: str) -> None:
        text = self._half_pair[kind] + text
        # Providers can end a delta in the middle of a surrogate pair.
        whole = len(text) - ("\ud800" <= text[-1] <= "\udbff")
        self._half_pair[kind] = text[whole:]
        if whole:
            self._pieces.append((kind, text[:whole]))
            self._pump.notice(self)

    def take(self) -> Tokens:
        runs = groupby(self._pieces, itemgetter(0))
        tokens = [(kind, well_formed("".join(text for _, text in run))) for kind, run in runs]
        self._pieces = []
        return Tokens(*self._address, tokens)

    @property
    def broken(self) -> bool:
        """A write failed, so nobody knows what viewers saw. The attempt must start over."""
        return bool(self.writing and self.writing.done() and self.writing.exception())

    async def finish(self) -> list[Token]:
        """The rest, to be stored with the reply. Raises if earlier tokens could not be stored."""
        self._pump.forget(self)
        if self.writing:
            await asyncio.shield(self.writing)
        self._pieces += [(kind, half) for kind in ("reasoning", "text") if (half := self._half_pair[kind])]
        return list(self.take().tokens)


class TokenPump:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._ready: dict[Draft, None] = {}
        self._pumping: asyncio.Task[None] | None = None

    def notice(self, draft: Draft) -> None:
        self._ready[draft] = None
        if self._pumping is None or self._pumping.done():
            self._pumping = asyncio.create_task(self._pump())

    def forget(self, draft: Draft) -> None:
        self._ready.pop(draft, None)

    async def _pump(self) -> None:
        while self._ready:
            await asyncio.sleep(GATHER_SECONDS)
            drafts, self._ready = [draft for draft in self._ready if not draft.broken], {}
            if drafts:
                batch = partial(add_tokens, batch=[draft.take() for draft in drafts])
                writing = asyncio.create_task(self._store.db.write(batch))
                for draft in drafts:
                    draft.writing = writing
                await asyncio.gather(writing, return_exceptions=True)

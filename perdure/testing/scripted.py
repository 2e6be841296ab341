"""A model that plays a script, for tests and demos."""

import asyncio
import inspect
import json
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from perdure.calling import takes
from perdure.errors import ModelError
from perdure.messages import ChatMessage, Delta, ToolCall, ToolCallDelta, ToolDefinition
from perdure.model import current_model_call, deltas_of

Piece = str | ToolCall | Delta | BaseException | type[BaseException]
Item = ChatMessage | Piece | Iterable[Piece] | AsyncIterable[Piece]


@dataclass(frozen=True)
class ScriptedCall:
    """What the model was given on one call."""

    messages: list[ChatMessage]
    tools: list[ToolDefinition]


class ScriptedModel:
    """Answers each call with the next item of a script.

    Each session has its own place in the script, which moves on with every attempt, on any worker.

    Args:
        script: The items, or a sync or async function of `(messages, tools)` or `(messages)` that
            returns one. An item is a text, a `ChatMessage`, a `ToolCall`, a `Delta`, an exception to
            raise, or a list or iterator of those to play within one call.
        delay: Seconds between deltas.
    """

    def __init__(self, script: Iterable[Item] | Callable[..., Any], *, delay: float = 0) -> None:
        self.calls: list[ScriptedCall] = []
        self._delay = delay
        self._function = script if callable(script) else None
        self._items = [] if callable(script) else [script] if isinstance(script, str) else list(script)
        self._takes_tools = callable(script) and takes(script, 2)

    async def stream(
        self, messages: Sequence[ChatMessage], tools: Sequence[ToolDefinition] = ()
    ) -> AsyncIterator[Delta]:
        started = False
        async for delta in _play(await self._next_item(messages, tools)):
            if started:
                await asyncio.sleep(self._delay)
            started = True
            yield delta

    async def _next_item(self, messages: Sequence[ChatMessage], tools: Sequence[ToolDefinition]) -> Any:
        serving = current_model_call.get()
        place = serving.number if serving else len(self.calls)
        self.calls.append(ScriptedCall(list(messages), list(tools)))
        if self._function:
            item = self._function(messages, tools) if self._takes_tools else self._function(messages)
            return await item if inspect.isawaitable(item) else item
        if place >= len(self._items):
            raise ModelError(
                f"The script ran out: it has {len(self._items)} items, and this is call {place + 1}."
            )
        return self._items[place]


async def _play(item: Any) -> AsyncIterator[Delta]:
    calls, finished = 0, False
    async for piece in _pieces(item):
        if isinstance(piece, str):
            piece = Delta(content=piece)
        elif isinstance(piece, ToolCall):
            piece = Delta(
                tool_calls=[ToolCallDelta(calls, piece.id, piece.name, json.dumps(piece.arguments))]
            )
        elif isinstance(piece, BaseException) or (
            isinstance(piece, type) and issubclass(piece, BaseException)
        ):
            raise piece
        elif not isinstance(piece, Delta):
            raise ModelError(f"A script cannot play {piece!r}. Use a text, a message, a call or a delta.")
        calls = max([calls, *(fragment.index + 1 for fragment in piece.tool_calls)])
        finished = finished or piece.finish_reason is not None
        if piece.content != "" or piece != Delta(content=""):
            yield piece
    if not finished:
        yield Delta(finish_reason="tool_calls" if calls else "stop")


async def _pieces(item: Any) -> AsyncIterator[Any]:
    if isinstance(item, AsyncIterable):
        async for piece in item:
            yield piece
        return
    for piece in item if isinstance(item, Iterable) and not isinstance(item, str | dict) else [item]:
        for part in deltas_of(piece) if isinstance(piece, ChatMessage) else [piece]:
            yield part

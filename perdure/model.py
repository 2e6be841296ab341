"""The contract between the loop and a model, and how a stream of deltas becomes a message."""

import json
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import pydantic_core
from pydantic import TypeAdapter

from perdure.errors import ModelOutputError, ModelOutputTruncatedError
from perdure.messages import ChatMessage, Delta, FinishReason, ToolCall, ToolCallDelta, ToolDefinition, Usage
from perdure.text import MAX_BYTES, shorten, well_formed

MAX_NESTING = 64
_ENDING = TypeAdapter(tuple[Usage | None, FinishReason | None])


@runtime_checkable
class Model(Protocol):
    def stream(
        self, messages: Sequence[ChatMessage], tools: Sequence[ToolDefinition] = ()
    ) -> AsyncIterator[Delta]: ...


@dataclass(frozen=True)
class ModelCall:
    """Which call a model is serving. `number` counts the session's attempts from 0, on any worker.

    Each agent of a session has its own count.
    """

    session_uid: str
    number: int


current_model_call: ContextVar[ModelCall | None] = ContextVar("current_model_call", default=None)


class UnreadableReplyError(ModelOutputError):
    """The model wrote something that it may get right when told. The loop asks it to."""


@dataclass
class _CallParts:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class Reply:
    """Assembles the deltas of one model call."""

    def __init__(self) -> None:
        self.usage: Usage | None = None
        self.finish_reason: FinishReason | None = None
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: defaultdict[int, _CallParts] = defaultdict(_CallParts)
        self._provider_data: dict[str, Any] = {}
        self._size = 0

    def add(self, delta: Delta) -> None:
        self._keep(self._content, delta.content)
        self._keep(self._reasoning, delta.reasoning)
        for fragment in delta.tool_calls:
            parts = self._calls[fragment.index]
            parts.id = fragment.id or parts.id
            parts.name = fragment.name or parts.name
            self._keep(parts.arguments, fragment.arguments)
        if delta.usage or delta.finish_reason:
            ending = delta.usage or self.usage, delta.finish_reason or self.finish_reason
            self.usage, self.finish_reason = _ENDING.validate_python(ending)
        if delta.provider_data:
            self._provider_data.update(delta.provider_data)

    def _keep(self, pieces: list[str], piece: str | None) -> None:
        if piece:
            pieces.append(piece)
            self._size += len(piece)
            if self._size > MAX_BYTES:
                raise ModelOutputError(f"The model's reply is over the limit of {MAX_BYTES >> 20} MB.")

    def drop_calls(self) -> None:
        if self._calls:
            self._calls.clear()
            self._provider_data.clear()  # It may hold the calls too, for replay.

    @property
    def text(self) -> str:
        return well_formed("".join(self._content))

    def message(self) -> ChatMessage:
        """The whole reply. Raises a `ModelOutputError` if a call in it cannot be read."""
        return ChatMessage(
            "assistant",
            self.text,
            [self._call(parts) for _, parts in sorted(self._calls.items())],
            reasoning=well_formed("".join(self._reasoning)),
            provider_data=self._provider_data,
            usage=self.usage,
        )

    def _call(self, parts: _CallParts) -> ToolCall:
        name, text = well_formed(parts.name), well_formed("".join(parts.arguments)).strip()
        cut = self.finish_reason == "length"
        try:
            if not name:
                raise ValueError("it names no tool")
            # No arguments means {}, unless the cap may have fallen just before them.
            arguments = pydantic_core.from_json(text or ("" if cut else "{}"), allow_inf_nan=False)
            if not isinstance(arguments, dict):
                raise ValueError("its arguments are not a JSON object")
            if nests_too_deep(arguments):
                raise ValueError(f"its arguments nest deeper than {MAX_NESTING} levels")
        except ValueError as error:
            if cut:
                raise ModelOutputTruncatedError(
                    f"The output cap cut a call to {shorten(name, 64)!r}. Raise the model's max_tokens."
                ) from None
            raise UnreadableReplyError(
                f"The call {shorten(name, 64)}({shorten(text, 1000)}) could not be read: {error}."
            ) from None
        return ToolCall(well_formed(parts.id) or new_call_id(), name, arguments)


def nests_too_deep(value: Any) -> bool:
    """Whether JSON data is too deep to store: parsers stop at 200 levels, and our records add some."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [part for item in containers for part in (item.values() if isinstance(item, dict) else item)]
    return True


def new_call_id() -> str:
    """Nine letters and digits: the one form that every provider accepts."""
    return "".join(secrets.choice("abcdefghijklmnopqrstuvwxyz0123456789") for _ in range(9))


def deltas_of(message: ChatMessage, finish_reason: FinishReason | None = None) -> Iterator[Delta]:
    """Turn a whole reply into deltas, for a backend that cannot stream."""
    if message.reasoning:
        yield Delta(reasoning=message.reasoning)
    if message.content:
        yield Delta(content=message.content)
    for index, call in enumerate(message.tool_calls):
        yield Delta(tool_calls=[ToolCallDelta(index, call.id, call.name, json.dumps(call.arguments))])
    yield Delta(
        usage=message.usage,
        finish_reason=finish_reason or ("tool_calls" if message.tool_calls else "stop"),
        provider_data=message.provider_data or None,
    )

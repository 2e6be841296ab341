"""What reading a reply takes in every API: one finish reason, running usage, and the reply's layout."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from perdure.adapters.framing import Json
from perdure.adapters.history import as_json
from perdure.messages import Delta, FinishReason, ToolCallDelta, Usage
from perdure.model import new_call_id


class Reader(ABC):
    """Turns the events of one reply into deltas.

    Attributes:
        finish: Set once the provider has said that the reply is complete.
        ended: Set once no further event can matter.
        counts: The provider's token counts so far, under its own names.
        layout: The reply's parts in order, for `history.parts_of`.
        kept: Anything else that the adapter wants back on later calls.
    """

    def __init__(self) -> None:
        self.finish: FinishReason | None = None
        self.ended = False
        self.calls = 0
        self.counts: dict[str, int] = {}
        self.layout: list[Json] = []
        self.kept: Json = {}

    @abstractmethod
    def read(self, event: Json) -> Iterable[Delta]: ...

    @abstractmethod
    def usage(self) -> Usage:
        """The meaning of `counts`, which is not empty."""

    def flush(self) -> Iterable[Delta]:
        """What was held back until the reply was complete."""
        return ()

    @property
    def was_cut(self) -> bool:
        return self.finish in ("length", "content_filter")

    def finish_reason(self) -> FinishReason | None:
        if self.finish in ("stop", "tool_calls", "unknown") and self.calls:
            return "tool_calls"
        return "stop" if self.finish == "tool_calls" else self.finish

    def set_finish(self, reason: FinishReason) -> None:
        """A later "stop" does not undo a cut."""
        if not self.was_cut:
            self.finish = reason

    def count(self, usage: Mapping[str, Any] | None, prefix: str = "") -> None:
        """Counts are running totals, so the last value of each wins. Nested ones get dotted names."""
        for name, value in (usage or {}).items():
            if isinstance(value, dict):
                self.count(value, f"{prefix}{name}.")
            elif isinstance(value, int | float):
                self.counts[prefix + name] = int(value)

    def counted(self, *names: str) -> int:
        return sum(self.counts.get(name, 0) for name in names)

    def text(self, text: str | None) -> Iterator[Delta]:
        """Text that continues the last part of the layout, if that is plain text."""
        if text:
            if not self.layout or self.layout[-1].keys() != {"text"}:
                self.layout.append({"text": 0})
            self.layout[-1]["text"] += len(text)
            yield Delta(content=text)

    def thought(self, text: str | None) -> Iterator[Delta]:
        if text:
            yield Delta(reasoning=text)

    def call(self, id: str | None, name: str | None, arguments: Any, extra: Json | None = None) -> Delta:
        """Start a call. Its arguments are an object, JSON text, or None if they are still to come."""
        self.layout.append({"call": self.calls, "extra": extra or {}})
        self.calls += 1
        text = arguments if arguments is None or isinstance(arguments, str) else as_json(arguments).decode()
        return Delta(tool_calls=[ToolCallDelta(self.calls - 1, id or new_call_id(), name, text)])

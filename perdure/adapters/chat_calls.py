"""Tool calls from the fragments of a chat-completions stream, which servers label in many ways."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from perdure.adapters.framing import Json, parse
from perdure.adapters.history import as_json
from perdure.messages import ToolCallDelta
from perdure.model import new_call_id


@dataclass
class Call:
    """`named_again`: the name came once more after the arguments, so a twin call may be starting."""

    position: int
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    extra_content: Json | None = None
    announced: str | None = None
    named_again: bool = False

    def is_whole(self) -> bool:
        if not self.arguments or not self.arguments[-1].rstrip().endswith("}"):
            return False
        return isinstance(parse("".join(self.arguments).encode(errors="replace")), dict)

    def is_repeated_by(self, arguments: str) -> bool:
        return arguments.startswith("{") and self.is_whole() and arguments == "".join(self.arguments)


class CallAssembler:
    def __init__(self, tool_names: Collection[str]) -> None:
        self.calls: list[Call] = []
        self._tool_names = tool_names
        self._by_index: dict[int, Call] = {}
        self._by_id: dict[str, Call] = {}
        self._early_extra: Json | None = None

    def add(self, fragment: Json) -> Iterator[ToolCallDelta]:
        function = fragment.get("function") or {}
        index, id, name = fragment.get("index"), str(fragment.get("id") or ""), function.get("name") or ""
        arguments = function.get("arguments")
        arguments = (
            ""
            if arguments is None
            else arguments
            if isinstance(arguments, str)
            else as_json(arguments).decode()
        )
        call = self._open_call(index, id)
        if not (id or name or arguments):
            self.attach(fragment.get("extra_content"), call)
            return
        if call and name and id and id == call.id and call.is_repeated_by(arguments):
            return  # The whole call, sent a second time.
        if call is None or self._starts_another(call, id, name, arguments):
            name = name or (call.name if call else "")
            call = Call(len(self.calls), extra_content=self._early_extra)
            self.calls.append(call)
            self._early_extra = None
        if index is not None:
            self._by_index[index] = call
        if id and not call.id:
            call.id, self._by_id[id] = id, call
        if name:
            call.named_again = bool(call.arguments)
            call.name = name if name.startswith(call.name) else call.name + name
        self.attach(fragment.get("extra_content"), call)
        if arguments:
            call.arguments.append(arguments)
            yield self._fragment(call, arguments)

    def attach(self, extra_content: Json | None, call: Call | None = None) -> None:
        """Keep Gemini's signature. One that comes on its own belongs to the nearest call."""
        call = call or (self.calls[-1] if self.calls else None)
        if extra_content and call:
            call.extra_content = extra_content
        elif extra_content:
            self._early_extra = extra_content

    def flush(self, *, cut: bool) -> Iterator[ToolCallDelta]:
        for call in self.calls:
            if not call.arguments or call.announced != call.name:
                yield self._fragment(call, None if call.arguments or cut else "{}")

    def _open_call(self, index: int | None, id: str) -> Call | None:
        if index is None:
            return self._by_id.get(id) or (self.calls[-1] if self.calls else None)
        call = self._by_index.get(index)
        return call and (call if id == call.id else self._by_id.get(id, call))

    def _starts_another(self, call: Call, id: str, name: str, arguments: str) -> bool:
        if name and id and call.id and id != call.id:
            return bool(call.name)
        if not call.name:
            return False
        # With no index or id to go by, a call ends where more of it would make no sense.
        if name and name != call.name:
            both_are_tools = name in self._tool_names and call.name in self._tool_names
            in_pieces = name.startswith(call.name) or call.name + name in self._tool_names
            return call.is_whole() or (both_are_tools and not in_pieces)
        return (bool(name) or call.named_again) and arguments.lstrip().startswith("{") and call.is_whole()

    def _fragment(self, call: Call, arguments: str | None) -> ToolCallDelta:
        """The name waits for the arguments, since it can come in pieces."""
        id = (call.id or new_call_id()) if call.announced is None else None
        name = call.name if call.name and call.name != call.announced else None
        if call.announced == "" and name and call.id:  # The id came late, with the name.
            id = call.id
        call.announced = call.name
        return ToolCallDelta(call.position, id, name, arguments)

"""OpenAI's Responses API, used without state on the server."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import httpx

from perdure.adapters import failures
from perdure.adapters.framing import DONE, Json
from perdure.adapters.history import History, as_data_url, as_json, declaration, is_image, parts_of, present
from perdure.adapters.openai_base import OpenAIStyleModel
from perdure.adapters.reader import Reader
from perdure.messages import ChatMessage, Delta, FinishReason, ToolCall, ToolCallDelta, ToolDefinition, Usage

_INCOMPLETE: dict[str, FinishReason] = {"content_filter": "content_filter", "steered": "unknown"}
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed", "response.done")


@dataclass(eq=False, kw_only=True)
class OpenAIResponsesModel(OpenAIStyleModel):
    """A model behind `/responses`.

    Attributes:
        reasoning_summary: "auto", "concise" or "detailed", to have a summary of the reasoning streamed.
    """

    reasoning_summary: str | None = None

    _key = "openai_responses"
    _refused_reasoning = (
        r"invalid_encrypted_content|encrypted content|item .{0,12}'rs_|required 'reasoning' item"
    )

    async def _url(self) -> httpx.URL:
        return self._endpoint("/responses")

    def _reader(self, tools: Sequence[ToolDefinition]) -> Reader:
        return _ResponsesReader()

    def _body(self, history: History, tools: Sequence[ToolDefinition]) -> Json:
        return present(
            model=self.model,
            instructions=history.system,
            input=[item for message, kept in history.messages for item in _items(message, kept)],
            tools=[{"type": "function", **declaration(tool), "strict": False} for tool in tools],
            stream=True,
            store=False,
            include=["reasoning.encrypted_content"],
            max_output_tokens=self.max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            reasoning=present(effort=self.reasoning_effort, summary=self.reasoning_summary),
        )


def _items(message: ChatMessage, kept: Json) -> list[Json]:
    if message.role == "user":
        return [{"role": "user", "content": _content(message)}]
    if message.role == "tool":
        return [
            {"type": "function_call_output", "call_id": message.tool_call_id, "output": _content(message)}
        ]
    items: list[Json] = []
    for part, extra in parts_of(message, kept):
        if part is None:
            items.append(extra)
        elif isinstance(part, ToolCall):
            call = {"call_id": part.id, "name": part.name, "arguments": as_json(part.arguments).decode()}
            items.append({"type": "function_call", **call, **extra})
        elif "id" in extra:
            content = [{"type": "output_text", "text": part, "annotations": []}]
            items.append(
                {"type": "message", "role": "assistant", "status": "completed", "content": content, **extra}
            )
        elif part:
            items.append({"role": "assistant", "content": part, **extra})
    # Reasoning is refused without the item that followed it.
    while items and items[-1].get("type") == "reasoning":
        items.pop()
    return items


def _content(message: ChatMessage) -> str | list[Json]:
    if not message.attachments:
        return message.content
    parts: list[Json] = [{"type": "input_text", "text": message.content}] if message.content else []
    for file in message.attachments:
        if is_image(file):
            parts.append({"type": "input_image", "image_url": as_data_url(file), "detail": "auto"})
        else:
            parts.append(
                {
                    "type": "input_file",
                    "filename": file.name or "document.pdf",
                    "file_data": as_data_url(file),
                }
            )
    return parts


@dataclass
class _Item:
    """An output item: the latest that the server said of it, and the text that was streamed for it."""

    kind: str
    body: Json = field(default_factory=dict)
    streamed: list[str] = field(default_factory=list)
    position: int = 0
    done: bool = False


class _ResponsesReader(Reader):
    def __init__(self) -> None:
        super().__init__()
        self._items: list[_Item] = []
        self._at: dict[tuple[str, int | str | None], _Item] = {}
        self._by_call_id: dict[str, _Item] = {}
        self._refused = False

    def read(self, event: Json) -> Iterator[Delta]:
        index = event.get("output_index", event.get("item_id") or (event.get("item") or {}).get("id"))
        match kind := event.get("type"):
            case "response.output_text.delta" | "response.refusal.delta":
                self._refused |= kind == "response.refusal.delta"
                yield from self._stream(self._item("message", index), event["delta"])
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                yield from self._stream(self._item("reasoning", index), event["delta"])
            case "response.function_call_arguments.delta":
                # Only the finished item's arguments are reliable. The id alone keeps the call alive.
                item = self._item("function_call", index)
                item.streamed.append(event.get("delta") or "")
                if call_id := item.body.get("call_id"):
                    yield Delta(tool_calls=[ToolCallDelta(item.position, call_id)])
            case "response.function_call_arguments.done":
                self._item("function_call", index).streamed = [event.get("arguments") or ""]
            case "response.output_item.added" | "response.output_item.done":
                yield from self._update(index, event["item"], done=kind == "response.output_item.done")
            case _ if kind in _LAST_EVENTS:
                yield from self._end(event.get("response") or {}, kind.removeprefix("response."))
            case None if event.get("object") == "response":  # A gateway that does not stream.
                yield from self._end(event, "")
            case _:
                self.ended = event is DONE

    def _item(self, kind: str, index: int | str | None, call_id: str | None = None) -> _Item:
        item = self._by_call_id.get(call_id or "") or self._at.get((kind, index))
        if item is None or (call_id and item.body.get("call_id") not in (None, "", call_id)):
            item = self._at[kind, index] = _Item(kind, position=self.calls)
            self._items.append(item)
            self.calls += kind == "function_call"
        if call_id:
            self._by_call_id[call_id] = item
        return item

    def _stream(self, item: _Item, text: str | None) -> Iterator[Delta]:
        if text:
            item.streamed.append(text)
            yield Delta(content=text) if item.kind == "message" else Delta(reasoning=text)

    def _update(self, index: int | str | None, body: Json, *, done: bool) -> Iterator[Delta]:
        item = self._item(body["type"], index, body.get("call_id"))
        item.body, item.done = body, done
        if done and item.kind in ("message", "reasoning"):
            parts = body.get("summary") or body.get("content") or ()
            self._refused |= any(part.get("refusal") for part in parts)
            whole = "".join(part.get("text") or part.get("refusal") or "" for part in parts)
            if whole.startswith(streamed := "".join(item.streamed)):
                yield from self._stream(item, whole[len(streamed) :])

    def _end(self, response: Json, kind: str) -> Iterator[Delta]:
        outcome = {kind, response.get("status")}
        if response.get("error") or outcome & {"failed", "cancelled"}:
            raise failures.from_report(response.get("error") or "The response failed, and gave no reason.")
        seen = {item.kind for item in self._items}
        for index, body in enumerate(response.get("output") or ()):
            known = self._by_call_id.get(body.get("call_id")) or self._at.get((body["type"], index))
            unseen_call = body.get("call_id") and body["call_id"] not in self._by_call_id
            if unseen_call or body["type"] not in seen or (known and not known.done):
                yield from self._update(index, body, done=True)
        self.count(response.get("usage"))
        if "incomplete" in outcome:
            self.finish = _INCOMPLETE.get(
                (response.get("incomplete_details") or {}).get("reason", ""), "length"
            )
        else:
            self.finish = "content_filter" if self._refused else "stop"
        self.ended = True

    def flush(self) -> Iterator[Delta]:
        reasoning = [item for item in self._items if item.kind == "reasoning"]
        # An item's id is refused unless the reasoning that led to it comes too.
        with_ids = bool(reasoning) and all(map(_can_be_sent_back, reasoning))
        self.calls = 0
        for item in self._items:
            body = item.body
            extra = present(id=body.get("id") if with_ids else None, phase=body.get("phase"))
            if item.kind == "message":
                self.layout.append({"text": sum(map(len, item.streamed)), "extra": extra})
            elif item.kind == "function_call":
                streamed = "".join(item.streamed)
                arguments = (
                    (body.get("arguments") or streamed) if item.done else (streamed or body.get("arguments"))
                )
                yield self.call(
                    body.get("call_id"), body.get("name"), arguments or (None if self.was_cut else {}), extra
                )
            elif item.kind == "reasoning" and with_ids:
                kept = {name: body[name] for name in ("type", "id", "encrypted_content")}
                self.layout.append({"extra": {**kept, "summary": body.get("summary") or []}})

    def usage(self) -> Usage:
        return Usage(
            self.counted("input_tokens"),
            self.counted("output_tokens"),
            self.counted("input_tokens_details.cached_tokens"),
            self.counted("output_tokens_details.reasoning_tokens"),
        )


def _can_be_sent_back(reasoning: _Item) -> bool:
    body = reasoning.body
    whole = reasoning.done and body.get("status") != "incomplete"
    return whole and bool(body.get("id") and body.get("encrypted_content"))

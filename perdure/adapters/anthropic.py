"""Anthropic's Messages API."""

import copy
import re
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Literal, cast

import httpx

from perdure.adapters.base import HttpModel, Service, endpoint
from perdure.adapters.framing import Json, parse
from perdure.adapters.history import (
    NO_TEXT,
    History,
    as_base64,
    as_json,
    declaration,
    is_image,
    parts_of,
    present,
)
from perdure.adapters.reader import Reader
from perdure.errors import ConfigurationError
from perdure.messages import ChatMessage, Delta, FinishReason, ToolCall, ToolCallDelta, ToolDefinition, Usage
from perdure.model import UnreadableReplyError

MAX_CONTINUATIONS = 10

_FINISH: dict[str, FinishReason] = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
}
_COMBINATORS = ("allOf", "anyOf", "oneOf")
# From 5.5 on, a thinking block is valid only after the very prompt and tools that led to it.
_BINDS_THINKING = re.compile(r"claude-(fable-5-[1-9]\b|mythos-5-[2-9]\b|[a-z]+-(5-[5-9]|[6-9])\b)")


@dataclass(eq=False, kw_only=True)
class AnthropicModel(HttpModel):
    """A model behind `/v1/messages`.

    Attributes:
        max_tokens: By default 8,192 and room for thinking.
        thinking_budget: Tokens to think with, from 1,024, for models up to 4.6.
        adaptive_thinking: The model decides how much to think, from 4.6 on.
        effort: Such as "low" or "high".
        cache: How long Anthropic caches the prompt. None turns caching off.
    """

    thinking_budget: int | None = None
    adaptive_thinking: bool = False
    effort: str | None = None
    cache: Literal["5m", "1h"] | None = "5m"
    _paused: "_MessagesReader | None" = field(default=None, init=False, repr=False)
    _latest: "_MessagesReader | None" = field(default=None, init=False, repr=False)

    _key = "anthropic"
    _refused_reasoning = r"`(redacted_)?thinking`|thinking block|bound to a different|signature"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cache and self.cache not in ("5m", "1h"):
            raise ConfigurationError('cache must be "5m", "1h" or None.')
        if self.thinking_budget is not None:
            if self.adaptive_thinking:
                raise ConfigurationError("Set thinking_budget or adaptive_thinking, not both.")
            if not 1024 <= self.thinking_budget < self._cap():
                raise ConfigurationError("thinking_budget must be at least 1024, and below max_tokens.")

    async def stream(
        self, messages: Sequence[ChatMessage], tools: Sequence[ToolDefinition] = ()
    ) -> AsyncIterator[Delta]:
        """Anthropic pauses a long use of its own tools, and goes on when it is sent the reply so far."""
        call = copy.copy(self)  # It holds this call's readers, since one model serves many calls at once.
        for left in range(MAX_CONTINUATIONS, -1, -1):
            part = cast(AsyncGenerator[Delta], HttpModel.stream(call, messages, tools))
            async with aclosing(part):
                async for delta in part:
                    if not (left and delta.finish_reason and call._latest and call._latest.paused):
                        yield delta
                    elif delta.usage:
                        yield Delta(usage=delta.usage)
            if not (call._latest and call._latest.paused):
                return
            call._paused = call._latest

    def _cap(self) -> int:
        return self.max_tokens or 8192 + (self.thinking_budget or (16384 if self.adaptive_thinking else 0))

    def _service(self) -> Service:
        return Service("https://api.anthropic.com", ("ANTHROPIC_API_KEY",), "ANTHROPIC_BASE_URL")

    async def _url(self) -> httpx.URL:
        return endpoint(self._base(), "/messages", version="/v1")

    async def _headers(self) -> dict[str, str]:
        headers = {"anthropic-version": "2023-06-01", "x-api-key": self._api_key()}
        if _BINDS_THINKING.search(self.model):
            headers["anthropic-beta"] = "thinking-binding-controls-2026-08-01"
        return present(**headers)

    def _reader(self, tools: Sequence[ToolDefinition]) -> Reader:
        self._latest = _MessagesReader(self._paused)
        return self._latest

    def _body(self, history: History, tools: Sequence[ToolDefinition]) -> Json:
        if paused := self._paused:
            so_far = ChatMessage("assistant", "".join(paused.said)), {"layout": paused.layout}
            history = replace(history, messages=[*history.messages, so_far])
        turns = _turns(history)
        system: list[Json] = [{"type": "text", "text": history.system}] if history.system else []
        # Calls in the history need their tools declared, even while no tool may be used.
        used = () if tools else dict.fromkeys(c.name for m, _ in history.messages for c in m.tool_calls)
        declared = [_tool(tool) for tool in tools or [ToolDefinition(name, "", {}) for name in used]]
        if self.cache:
            # The mark before the last finds the previous call's entry, however many blocks came since.
            asked = [turn["content"] for turn in turns if turn["role"] == "user"]
            mark = present(type="ephemeral", ttl="1h" if self.cache == "1h" else None)
            for blocks in filter(None, [system or declared, *asked[-2:]]):
                blocks[-1]["cache_control"] = mark
        return present(
            model=self.model,
            max_tokens=self._cap(),
            system=system,
            messages=turns,
            tools=declared,
            tool_choice={"type": "none"} if used else None,
            stream=True,
            temperature=self.temperature,
            top_p=self.top_p,
            thinking=self._thinking(history),
            output_config=present(effort=self.effort),
        )

    def _thinking(self, history: History) -> Json:
        adaptive: Json = {"type": "adaptive", "display": "summarized"} if self.adaptive_thinking else {}
        if _BINDS_THINKING.search(self.model) and any("layout" in kept for _, kept in history.messages):
            return {
                **adaptive,
                "type": "adaptive",
                "block_binding": {"prefix_mismatch_behavior": "drop_block"},
            }
        # On a budget, a round of tool calls must open with its thinking block. Without it, none can follow.
        if self.thinking_budget and not history.reasoning_refused:
            return {"type": "enabled", "budget_tokens": self.thinking_budget}
        return adaptive


def _tool(tool: ToolDefinition) -> Json:
    declared = declaration(tool)
    schema = declared.pop("parameters")
    # These are refused at the top of a schema. The tool still checks its arguments against all of it.
    for combinator in _COMBINATORS:
        for branch in schema.pop(combinator, ()):
            if isinstance(branch, dict):
                branch = schema.get("$defs", {}).get(branch.get("$ref", "").rpartition("/")[2], branch)
                schema["properties"] = {**branch.get("properties", {}), **schema["properties"]}
                if combinator == "allOf" and "required" in branch:
                    schema["required"] = list(
                        dict.fromkeys([*schema.get("required", ()), *branch["required"]])
                    )
    return {**declared, "input_schema": schema}


def _turns(history: History) -> list[Json]:
    turns: list[Json] = []
    for message, kept in history.opened_by_the_user():
        role = "assistant" if message.role == "assistant" else "user"
        if message.role == "assistant":
            blocks = list(_assistant(message, kept))
        elif message.role == "tool":
            content = (
                _content(message) if message.attachments else message.content.strip() and message.content
            )
            result = present(tool_use_id=message.tool_call_id, is_error=message.is_error or None)
            blocks = [{"type": "tool_result", **result, "content": content or NO_TEXT}]
        else:
            blocks = _content(message) or [{"type": "text", "text": NO_TEXT}]
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        else:
            turns.append({"role": role, "content": blocks})
    return turns


def _content(message: ChatMessage) -> list[Json]:
    blocks: list[Json] = [{"type": "text", "text": message.content}] if message.content.strip() else []
    for attachment in message.attachments:
        source = {"type": "base64", "media_type": attachment.media_type, "data": as_base64(attachment)}
        blocks.append({"type": "image" if is_image(attachment) else "document", "source": source})
    return blocks


def _assistant(message: ChatMessage, kept: Json) -> Iterator[Json]:
    for part, extra in parts_of(message, kept):
        if part is None:
            yield extra
        elif isinstance(part, ToolCall):
            yield {"type": "tool_use", "id": part.id, "name": part.name, "input": part.arguments}
        elif part.strip():
            yield {"type": "text", "text": part}


class _MessagesReader(Reader):
    """Given the reader of a paused reply, it reads on from where that one stopped."""

    def __init__(self, earlier: "_MessagesReader | None") -> None:
        super().__init__()
        self.said: list[str] = list(earlier.said) if earlier else []
        self.layout = copy.deepcopy(earlier.layout) if earlier else []
        self._spent = earlier.usage() if earlier else None
        self._reason: str | None = None
        self._call_at: dict[int | None, int] = {}
        self._first_input: dict[int, Json] = {}
        self._block_at: dict[int | None, tuple[Json, defaultdict[str, list[str]]]] = {}
        self._blocks: list[tuple[Json, defaultdict[str, list[str]]]] = []

    @property
    def paused(self) -> bool:
        """With calls of our tools in it, the reply goes back anyway, together with their results."""
        return self._reason == "pause_turn" and not self.calls

    def text(self, text: str | None) -> Iterator[Delta]:
        self.said.append(text or "")
        return super().text(text)

    def read(self, event: Json) -> Iterator[Delta]:
        match event.get("type"):
            case "content_block_delta":
                yield from self._continue(event.get("index"), event["delta"])
            case "content_block_start":
                yield from self._start(event.get("index"), event["content_block"])
            case "message_start":
                self.count(event["message"].get("usage"))
            case "message_delta":
                self.count(event.get("usage"))
                self._reason = (event.get("delta") or {}).get("stop_reason") or self._reason
            case "message_stop":
                self._stop()
            case "message":  # A gateway that does not stream.
                for index, block in enumerate(event["content"]):
                    yield from self._start(index, block)
                self.count(event.get("usage"))
                self._reason = event.get("stop_reason")
                self._stop()

    def _start(self, index: int | None, block: Json) -> Iterator[Delta]:
        if block["type"] == "text":
            yield from self.text(block.get("text"))
        elif block["type"] == "tool_use":
            self._call_at[index] = self.calls
            self._first_input[self.calls] = block.get("input") or {}
            yield self.call(block.get("id"), block.get("name"), None)
        else:
            self._call_at.pop(index, None)
            self._block_at[index] = (block, defaultdict(list))
            self._blocks.append(self._block_at[index])
            self.layout.append({"extra": block})
            yield from self.thought(block.get("thinking"))

    def _continue(self, index: int | None, delta: Json) -> Iterator[Delta]:
        if delta.get("type") == "text_delta":
            yield from self.text(delta["text"])
        elif (arguments := delta.get("partial_json")) and index in self._call_at:
            self._first_input.pop(self._call_at[index], None)
            yield Delta(tool_calls=[ToolCallDelta(self._call_at[index], arguments=arguments)])
        else:
            for name in ("thinking", "signature", "partial_json"):
                if delta.get(name):
                    self._block_at[index][1][name].append(delta[name])
            yield from self.thought(delta.get("thinking"))

    def _stop(self) -> None:
        if self._reason == "schema_enforcement_failed":
            raise UnreadableReplyError("The reply did not match its schema.")
        self.finish, self.ended = _FINISH.get(self._reason or "end_turn", "unknown"), True

    def flush(self) -> Iterator[Delta]:
        for position, arguments in self._first_input.items():
            if arguments or not self.was_cut:
                yield Delta(tool_calls=[ToolCallDelta(position, arguments=as_json(arguments).decode())])
        for block, pieces in self._blocks:
            if text := "".join(pieces.pop("partial_json", ())):  # One of Anthropic's own tools.
                value = parse(text.encode(errors="replace"))
                block["input"] = value if isinstance(value, dict) else {}
            block.update({name: (block.get(name) or "") + "".join(parts) for name, parts in pieces.items()})
        # Thinking that was cut off has no signature, and would be refused.
        self.layout = [
            part
            for part in self.layout
            if part.get("extra", {}).get("type") != "thinking" or part["extra"].get("signature")
        ]

    def usage(self) -> Usage:
        own = Usage(
            self.counted("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"),
            self.counted("output_tokens"),
            self.counted("cache_read_input_tokens"),
            self.counted("output_tokens_details.thinking_tokens"),
        )
        return own + self._spent

"""OpenAI's chat completions, and the many servers that imitate them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import httpx

from perdure.adapters import failures
from perdure.adapters.chat_calls import CallAssembler
from perdure.adapters.framing import DONE, Json
from perdure.adapters.history import (
    NO_TEXT,
    SKIP_SIGNATURE,
    History,
    as_data_url,
    as_json,
    function_tools,
    is_image,
    present,
    with_attachments_after_results,
)
from perdure.adapters.openai_base import OpenAIStyleModel
from perdure.adapters.reader import Reader
from perdure.adapters.think_tags import ThinkTags
from perdure.errors import ModelServerError
from perdure.messages import Attachment, ChatMessage, Delta, FinishReason, ToolDefinition, Usage
from perdure.model import UnreadableReplyError

_FINISH: dict[str, FinishReason] = {
    **dict.fromkeys(("stop", "eos", "eos_token", "end_turn", "stop_sequence"), "stop"),
    **dict.fromkeys(("tool_calls", "function_call", "tool_use"), "tool_calls"),
    **dict.fromkeys(("length", "model_length", "max_tokens"), "length"),
    **dict.fromkeys(("content_filter", "safety", "recitation", "refusal"), "content_filter"),
}
_FAILED = ("error", "network_error", "abort", "insufficient_system_resource")
_MISTRAL_MODEL = re.compile(r"(mi[sx]|codes|devs|magis|minis|pix)tral", re.IGNORECASE)
_OPENAI_REASONER = re.compile(r"o\d|gpt-([5-9]|\d\d(?!-turbo))")


@dataclass(eq=False, kw_only=True)
class OpenAIChatModel(OpenAIStyleModel):
    """A model behind `/chat/completions`: OpenAI, Azure, vLLM, llama.cpp, OpenRouter, Groq and others."""

    _key = "openai_chat"
    _refused_reasoning = r"thought.signature|signature.{0,20}thinking|invalid_encrypted_content"

    async def _url(self) -> httpx.URL:
        return self._endpoint("/chat/completions")

    def _is_mistral(self) -> bool:
        return self._server() == "mistral" or bool(_MISTRAL_MODEL.search(self.model))

    def _valid_id(self) -> re.Pattern[str]:
        # Dots and colons stay, since Kimi's models read their own ids: "functions.add:0".
        return re.compile(r"[A-Za-z0-9]{9}" if self._is_mistral() else r"[A-Za-z0-9_.:-]{1,40}")

    def _reader(self, tools: Sequence[ToolDefinition]) -> Reader:
        return _ChatReader({tool.name for tool in tools})

    def _body(self, history: History, tools: Sequence[ToolDefinition]) -> Json:
        server, mistral = self._server(), self._is_mistral()
        # Most servers ignore or refuse the cap's newer name, and OpenAI's reasoning models the older one.
        newer = (server in ("openai", "azure") and not mistral) or (
            not server and _OPENAI_REASONER.match(self.model)
        )
        strict = server == "mistral" or (server == "azure" and mistral)
        return present(
            model=self.model,
            messages=list(self._messages(history, server)),
            tools=function_tools(tools),
            stream=True,
            stream_options=None if strict else {"include_usage": True},
            temperature=self.temperature,
            top_p=self.top_p,
            reasoning_effort=self.reasoning_effort,
            **{"max_completion_tokens" if newer else "max_tokens": self.max_tokens},
        )

    def _messages(self, history: History, server: str | None) -> Iterator[Json]:
        if history.system:
            yield {"role": "system", "content": history.system}
        # Mistral's chat template, where others host it, refuses a user's message right after a result.
        needs_bridge, previous = server is None and self._is_mistral(), ""
        for message, kept in with_attachments_after_results(history.messages):
            if message.role == "assistant":
                yield self._assistant(message, kept, server)
            elif message.role == "tool":
                yield {"role": "tool", "tool_call_id": message.tool_call_id, "content": message.content}
            else:
                if needs_bridge and previous == "tool":
                    yield {"role": "assistant", "content": NO_TEXT}
                parts = [{"type": "text", "text": message.content}] if message.content else []
                parts += [_attachment(attachment, server) for attachment in message.attachments]
                yield {"role": "user", "content": parts if message.attachments else message.content}
            previous = message.role

    def _assistant(self, message: ChatMessage, kept: Json, server: str | None) -> Json:
        sent: Json = {"role": "assistant", "content": message.content or None}
        calls: list[Json] = [
            {
                "id": c.id,
                "type": "function",
                "function": {"name": c.name, "arguments": as_json(c.arguments).decode()},
            }
            for c in message.tool_calls
        ]
        for call, extra in zip(calls, kept.get("extra_content", ()), strict=False):
            call |= present(extra_content=extra)
        if calls:
            sent["tool_calls"] = calls
            if server == "gemini" and not any("extra_content" in call for call in calls):
                calls[0]["extra_content"] = {"google": {"thought_signature": SKIP_SIGNATURE}}
        if "reasoning_details" in kept:
            sent["reasoning_details"] = kept["reasoning_details"]
        # A server that uses this field wants it back, and some that do not use it refuse it.
        if kept.get("reasoning_content") and server not in ("groq", "mistral"):
            sent["reasoning_content"] = message.reasoning
        elif server == "deepseek" or (not server and re.match(r"deepseek-(chat|reasoner|v)", self.model)):
            sent["reasoning_content"] = ""
        return sent


def _attachment(attachment: Attachment, server: str | None) -> Json:
    url = as_data_url(attachment)
    if is_image(attachment) or server == "gemini":
        return {"type": "image_url", "image_url": {"url": url}}
    if server == "mistral":
        return {"type": "document_url", "document_url": url}
    return {"type": "file", "file": {"filename": attachment.name or "document.pdf", "file_data": url}}


class _ChatReader(Reader):
    def __init__(self, tool_names: set[str]) -> None:
        super().__init__()
        self._calls = CallAssembler(tool_names)
        self._tags = ThinkTags()
        self._details: list[tuple[Json, dict[str, list[str]]]] = []
        self._refused = self._answered = False

    def read(self, event: Json) -> Iterator[Delta]:
        if event is DONE:
            self.ended = True
            self.finish = self.finish or ("stop" if self._answered else None)
            return
        if groq := event.get("x_groq"):
            if groq.get("error"):
                raise failures.from_report(groq)
            self.count(groq.get("usage"))
        if usage := event.get("usage"):
            self.count(usage)
        for choice in (event.get("choices") or ())[:1]:
            if choice.get("error"):
                raise failures.from_report(choice)
            self._answered = True
            yield from self._read_delta(choice.get("delta") or choice.get("message") or {})
            if reason := choice.get("finish_reason"):
                self.count(None if usage else choice.get("usage"))
                self._read_finish(reason.lower(), choice)

    def _read_delta(self, delta: Json) -> Iterator[Delta]:
        if delta.get("reasoning_content") is not None:
            self.kept["reasoning_content"] = True
        # The same reasoning can come under each of these names.
        details = "".join(map(self._keep_detail, delta.get("reasoning_details") or ()))
        if thought := delta.get("reasoning_content") or delta.get("reasoning") or details:
            yield Delta(reasoning=thought)
        content = delta.get("content")
        if isinstance(content, list):
            for part in content:
                yield from self.thought(_text_of(part.get("thinking")) if isinstance(part, dict) else None)
                yield from self._tags.feed(_text_of([part]))
        elif content:
            yield from self._tags.feed(content)
        if refusal := delta.get("refusal"):
            self._refused = True
            yield Delta(content=refusal)
        for fragment in delta.get("tool_calls") or ():
            if fragments := list(self._calls.add(fragment)):
                yield Delta(tool_calls=fragments)
        if extra := delta.get("extra_content"):
            self._calls.attach(extra)

    def _read_finish(self, reason: str, choice: Json) -> None:
        if "malformed_function_call" in f"{reason} {choice.get('native_finish_reason')}".lower():
            raise UnreadableReplyError("The model wrote a malformed tool call.")
        if reason in _FAILED:
            raise ModelServerError(f"The reply ended with the reason {reason!r}.")
        self.set_finish(_FINISH.get(reason.partition(":")[0], "unknown"))

    def _keep_detail(self, fragment: Json) -> str:
        """Merge one of OpenRouter's fragments into the block that it continues, and return its text."""
        last = self._details[-1][0] if self._details else None
        if (
            last is None
            or "data" in fragment
            or (last.get("signature") and fragment.get("text"))
            or any(
                fragment.get(key) not in (None, last.get(key) or fragment.get(key)) for key in ("type", "id")
            )
            or fragment.get("index", last.get("index")) != last.get("index")
        ):
            self._details.append(({}, {}))
        block, texts = self._details[-1]
        for key, value in fragment.items():
            if key in ("text", "summary") and value is not None:
                texts.setdefault(key, []).append(value)
            elif value or key not in block:
                block[key] = value
        return fragment.get("text") or fragment.get("summary") or ""

    def flush(self) -> Iterator[Delta]:
        if self._refused:
            self.set_finish("content_filter")
        yield from self._tags.flush()
        if fragments := list(self._calls.flush(cut=self.was_cut)):
            yield Delta(tool_calls=fragments)
        self.calls = len(self._calls.calls)
        if any(extras := [call.extra_content for call in self._calls.calls]):
            self.kept["extra_content"] = extras
        if self._details:
            self.kept["reasoning_details"] = [
                block | {key: "".join(pieces) for key, pieces in texts.items()}
                for block, texts in self._details
            ]

    def usage(self) -> Usage:
        prompt, completion = self.counted("prompt_tokens"), self.counted("completion_tokens")
        # Gemini counts its thinking only in the total.
        unlisted = max(0, self.counted("total_tokens") - prompt - completion) if prompt else 0
        return Usage(
            prompt,
            completion + unlisted,
            self.counted("prompt_tokens_details.cached_tokens") or self.counted("prompt_cache_hit_tokens"),
            self.counted("completion_tokens_details.reasoning_tokens") or unlisted,
        )


def _text_of(parts: str | list[Json | str] | None) -> str:
    if isinstance(parts, list):
        return "".join(part if isinstance(part, str) else part.get("text") or "" for part in parts)
    return parts or ""

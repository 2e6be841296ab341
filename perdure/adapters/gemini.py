"""Gemini, on the Gemini API and on Vertex AI."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import httpx

from perdure.adapters import vertex
from perdure.adapters.base import HttpModel, Service, endpoint
from perdure.adapters.framing import Json
from perdure.adapters.history import (
    NO_TEXT,
    SKIP_SIGNATURE,
    History,
    as_base64,
    declaration,
    parts_of,
    present,
    with_attachments_after_results,
)
from perdure.adapters.reader import Reader
from perdure.errors import ConfigurationError, ModelBadRequestError
from perdure.messages import ChatMessage, Delta, FinishReason, ToolCall, ToolDefinition, Usage
from perdure.model import UnreadableReplyError

_FILTERS = "SAFETY RECITATION BLOCKLIST PROHIBITED_CONTENT SPII MODEL_ARMOR LANGUAGE"
_FINISH: dict[str, FinishReason] = {
    "STOP": "stop",
    "MAX_TOKENS": "length",
    "CONTINUATION": "length",
    **dict.fromkeys(_FILTERS.split(), "content_filter"),
}
_UNREADABLE = ("MALFORMED_FUNCTION_CALL", "UNEXPECTED_TOOL_CALL", "TOO_MANY_TOOL_CALLS", "MALFORMED_RESPONSE")
_REFUSED_KEYWORDS = {"$schema", "discriminator", "examples", "title", "exclusiveMinimum", "exclusiveMaximum"}
_NAMED_SCHEMAS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}


@dataclass(eq=False, kw_only=True)
class GeminiModel(HttpModel):
    """A Gemini model.

    Attributes:
        thinking_budget: Tokens to think with: 0 for none, -1 for the model's choice. For Gemini 2.5.
        thinking_level: Such as "low" or "high". For Gemini 3 onward.
        include_thoughts: Stream a summary of the thinking. By default, on if a budget or level is set.
        vertex: Use Vertex AI. Giving `project` or `credentials` does so too.
        project: By default GOOGLE_CLOUD_PROJECT, and else the credentials' own.
        location: By default GOOGLE_CLOUD_LOCATION, and else "global".
        credentials: From google-auth. By default, the application default credentials.
    """

    thinking_budget: int | None = None
    thinking_level: str | None = None
    include_thoughts: bool | None = None
    vertex: bool = False
    project: str | None = None
    location: str | None = None
    credentials: Any = field(default=None, repr=False)

    _key = "gemini"
    _refused_reasoning = r"thought.?signature"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.thinking_budget is not None and self.thinking_level:
            raise ConfigurationError("Set thinking_budget or thinking_level, not both.")
        self.vertex = bool(self.vertex or self.project or self.credentials)

    def _location(self) -> str:
        return self.location or os.environ.get("GOOGLE_CLOUD_LOCATION") or "global"

    def _service(self) -> Service:
        if self.vertex:
            return Service(vertex.host(self._location()), (), "GOOGLE_VERTEX_BASE_URL", needs_key=False)
        keys = ("GEMINI_API_KEY", "GOOGLE_API_KEY")
        return Service("https://generativelanguage.googleapis.com", keys, "GOOGLE_GEMINI_BASE_URL")

    async def _url(self) -> httpx.URL:
        name = self.model if "/" in self.model else f"models/{self.model}"
        if self.vertex and name.startswith("models/"):
            name = f"publishers/google/{name}"
        if self.vertex and not name.startswith("projects/"):
            name = await self._parent() + name
        url = endpoint(
            self._base(), f"/{name}:streamGenerateContent", version="/v1beta1" if self.vertex else "/v1beta"
        )
        return url.copy_set_param("alt", "sse")

    async def _parent(self) -> str:
        project = self.project or os.environ.get("GOOGLE_CLOUD_PROJECT")
        if not project and self.api_key:  # The key stands for a project.
            return ""
        if not project:
            own = getattr(self.credentials, "project_id", None)
            project = own if self.credentials else await vertex.default_project()
        if not project:
            raise ModelBadRequestError(
                "Vertex AI needs a project. Set GOOGLE_CLOUD_PROJECT, or pass project=."
            )
        return f"projects/{project}/locations/{self._location()}/"

    async def _headers(self) -> dict[str, str]:
        if key := self._api_key():
            return {"x-goog-api-key": key}
        if self.vertex and "authorization" not in httpx.Headers(self.headers):
            return await vertex.headers(self.credentials)
        return {}

    def _reader(self, tools: Sequence[ToolDefinition]) -> Reader:
        return _GeminiReader()

    def _body(self, history: History, tools: Sequence[ToolDefinition]) -> Json:
        functions = [declaration(tool) for tool in tools]
        for function in functions:
            function["parametersJsonSchema"] = _schema(function.pop("parameters"))
        thinks = bool(self.thinking_budget or self.thinking_level) or None
        return present(
            systemInstruction=history.system and {"parts": [{"text": history.system}]},
            contents=_contents(history),
            tools=functions and [{"functionDeclarations": functions}],
            generationConfig=present(
                maxOutputTokens=self.max_tokens,
                temperature=self.temperature,
                topP=self.top_p,
                thinkingConfig=present(
                    thinkingBudget=self.thinking_budget,
                    thinkingLevel=self.thinking_level and self.thinking_level.upper(),
                    includeThoughts=thinks if self.include_thoughts is None else self.include_thoughts,
                ),
            ),
        )


def _schema(schema: Any) -> Any:
    """The schema without the keywords that Gemini refuses. The tool still checks against all of it."""
    if isinstance(schema, list):
        return [_schema(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    kept: Json = {}
    for keyword, value in schema.items():
        if keyword == "const":
            kept["enum"] = [value]
        elif keyword in _NAMED_SCHEMAS:  # A property may well be called "title".
            kept[keyword] = {name: _schema(part) for name, part in value.items()}
        elif keyword not in _REFUSED_KEYWORDS:
            kept[keyword] = value if keyword in ("default", "enum") else _schema(value)
    if form := kept.pop("format", None):
        kept["description"] = f"{kept.get('description', '')} Format: {form}.".lstrip()
    return kept


def _contents(history: History) -> list[Json]:
    contents: list[Json] = []
    previous, own_ids = "", dict[str | None, str]()
    for message, kept in with_attachments_after_results(history.opened_by_the_user()):
        if message.role == "assistant":
            parts = _model_parts(message, kept, own_ids)
        elif message.role == "tool":
            # Always as text: in an object, a "$ref" key would be taken for a reference.
            response = {"error" if message.is_error else "output": message.content}
            answer = present(id=own_ids.get(message.tool_call_id), name=message.name, response=response)
            parts = [{"functionResponse": answer}]
        else:
            parts = (
                [{"text": message.content or NO_TEXT}] if message.content or not message.attachments else []
            )
            parts += [
                {"inlineData": {"mimeType": a.media_type, "data": as_base64(a)}} for a in message.attachments
            ]
        if message.role == previous:
            contents[-1]["parts"] += parts
        else:
            contents.append({"role": "model" if message.role == "assistant" else "user", "parts": parts})
        previous = message.role
    return contents


def _model_parts(message: ChatMessage, kept: Json, own_ids: dict[str | None, str]) -> list[Json]:
    """Only the call ids that Gemini gave go back to it. They are added to `own_ids`, for the results."""
    parts: list[Json] = []
    for part, extra in parts_of(message, kept):
        signature = present(thoughtSignature=extra.get("thoughtSignature"))
        if part is None:
            parts.append(extra)
        elif isinstance(part, ToolCall):
            if "id" in extra:
                own_ids[part.id] = extra["id"]
            call = {**present(id=extra.get("id")), "name": part.name, "args": part.arguments}
            parts.append({"functionCall": call, **signature})
        elif part or signature:
            parts.append({"text": part, **signature})
    if first_call := next((part for part in parts if "functionCall" in part), None):
        first_call.setdefault("thoughtSignature", SKIP_SIGNATURE)
    return parts


class _GeminiReader(Reader):
    def read(self, event: Json) -> Iterator[Delta]:
        self.count({k: v for k, v in (event.get("usageMetadata") or {}).items() if k.endswith("TokenCount")})
        if (event.get("promptFeedback") or {}).get("blockReason"):
            self.set_finish("content_filter")
        for candidate in (event.get("candidates") or ())[:1]:
            for part in (candidate.get("content") or {}).get("parts") or ():
                yield from self._read_part(part)
            reason = candidate.get("finishReason")
            words = f"The reply ended with {reason}. {candidate.get('finishMessage') or ''}".strip()
            if reason in _UNREADABLE:
                raise UnreadableReplyError(words)
            if reason == "MISSING_THOUGHT_SIGNATURE":
                raise ModelBadRequestError(words)
            if reason and reason != "FINISH_REASON_UNSPECIFIED":
                self.set_finish(_FINISH.get(reason.removeprefix("IMAGE_"), "unknown"))

    def _read_part(self, part: Json) -> Iterator[Delta]:
        signature = present(thoughtSignature=part.get("thoughtSignature"))
        if call := part.get("functionCall"):
            extra = {**signature, **present(id=call.get("id"))}
            yield self.call(call.get("id"), call.get("name"), call.get("args") or {}, extra)
        elif part.get("thought"):
            yield from self.thought(part.get("text"))
            if signature:
                self.layout.append({"extra": part})
        elif signature and part.keys() <= {"text", "thought", "thoughtSignature"}:
            # A signed part must not merge with its neighbours.
            self.layout.append({"text": 0})
            yield from self.text(part.get("text"))
            self.layout[-1]["extra"] = signature
        else:
            yield from self.text(part.get("text"))

    def usage(self) -> Usage:
        return Usage(
            self.counted("promptTokenCount", "toolUsePromptTokenCount"),
            self.counted("candidatesTokenCount", "thoughtsTokenCount"),
            self.counted("cachedContentTokenCount"),
            self.counted("thoughtsTokenCount"),
        )

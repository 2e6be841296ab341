"""Ollama's own chat API."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import httpx

from perdure.adapters.base import HttpModel, Service, endpoint
from perdure.adapters.framing import Json
from perdure.adapters.history import History, as_base64, function_tools, is_image, present
from perdure.adapters.reader import Reader
from perdure.adapters.think_tags import ThinkTags
from perdure.messages import ChatMessage, Delta, FinishReason, ToolDefinition, Usage

_FINISH: dict[str, FinishReason] = {"stop": "stop", "length": "length"}


@dataclass(eq=False, kw_only=True)
class OllamaModel(HttpModel):
    """A model behind `/api/chat`.

    Attributes:
        num_ctx: The size of the context in tokens. By default, the server's.
        think: Whether to think, or a level such as "low".
    """

    num_ctx: int | None = None
    think: bool | str | None = None

    _key = "ollama"

    def _service(self) -> Service:
        return Service("http://127.0.0.1:11434", ("OLLAMA_API_KEY",), "OLLAMA_HOST", needs_key=False)

    def _custom_url(self) -> str:
        url = super()._custom_url()
        if url and "://" not in url:  # OLLAMA_HOST may leave out the scheme, the host or the port.
            host, slash, path = url.partition("/")
            host = f"127.0.0.1{host}" if host.startswith(":") else host
            port = "" if re.search(r":\d+$", host) else ":11434"
            url = f"http://{host}{port}{slash}{path}"
        return re.sub(r"/(api|v1)/?$", "", url)

    async def _url(self) -> httpx.URL:
        return endpoint(self._base(), "/api/chat")

    def _reader(self, tools: Sequence[ToolDefinition]) -> Reader:
        return _OllamaReader()

    def _body(self, history: History, tools: Sequence[ToolDefinition]) -> Json:
        system = [{"role": "system", "content": history.system}] if history.system else []
        return present(
            model=self.model,
            messages=[*system, *(_message(message, kept) for message, kept in history.messages)],
            tools=function_tools(tools),
            stream=True,
            think=self.think,
            # Left on, these drop the start of a long conversation without a word.
            truncate=False,
            shift=False,
            options=present(
                num_ctx=self.num_ctx,
                num_predict=self.max_tokens,
                temperature=self.temperature,
                top_p=self.top_p,
            ),
        )


def _message(message: ChatMessage, kept: Json) -> Json:
    # An error here would come back on every later call, since the PDF stays in the conversation.
    unread = [
        f"\n[{a.name or 'A PDF'} is attached, but you cannot read PDFs.]"
        for a in message.attachments
        if not is_image(a)
    ]
    return {"role": message.role, "content": message.content + "".join(unread)} | present(
        thinking=message.reasoning if kept.get("thinking") else None,
        images=[as_base64(attachment) for attachment in message.attachments if is_image(attachment)],
        tool_calls=[
            {"id": c.id, "function": {"name": c.name, "arguments": c.arguments}} for c in message.tool_calls
        ],
        tool_name=message.name if message.role == "tool" else None,
        tool_call_id=message.tool_call_id,
    )


class _OllamaReader(Reader):
    def __init__(self) -> None:
        super().__init__()
        self._tags = ThinkTags()

    def read(self, event: Json) -> Iterator[Delta]:
        message = event.get("message") or {}
        if thought := message.get("thinking"):
            self.kept["thinking"] = True
            yield Delta(reasoning=thought)
        yield from self._tags.feed(message.get("content") or "")
        for call in message.get("tool_calls") or ():
            yield self.call(
                call.get("id"), call["function"].get("name"), call["function"].get("arguments") or {}
            )
        if event.get("done"):
            self.count({name: event.get(name) for name in ("prompt_eval_count", "eval_count")})
            self.finish, self.ended = _FINISH.get(event.get("done_reason") or "stop", "unknown"), True

    def flush(self) -> Iterator[Delta]:
        return self._tags.flush()

    def usage(self) -> Usage:
        return Usage(self.counted("prompt_eval_count"), self.counted("eval_count"))

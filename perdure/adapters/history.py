"""What every API needs done to a conversation before it is sent."""

import base64
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pydantic_core

from perdure.adapters.framing import Json
from perdure.messages import Attachment, ChatMessage, ToolCall, ToolDefinition
from perdure.text import well_formed

NO_TEXT = "(empty)"
"""Stands in where an API refuses a message without text."""

SKIP_SIGNATURE = "skip_thought_signature_validator"
"""What Gemini accepts in place of a signature, on a call that it did not make."""

_SAFE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


@dataclass(frozen=True)
class History:
    """A conversation fit to send.

    Attributes:
        messages: Each with the `provider_data` that this adapter kept for this endpoint and model.
        reasoning_refused: The provider has just refused the reasoning that it was sent back.
    """

    system: str
    messages: list[tuple[ChatMessage, Json]]
    reasoning_refused: bool = False

    def opened_by_the_user(self) -> list[tuple[ChatMessage, Json]]:
        """For APIs that refuse a conversation that is empty or starts with the model."""
        opened = self.messages and self.messages[0][0].role == "user"
        return self.messages if opened else [(ChatMessage("user", NO_TEXT), {}), *self.messages]

    def without_reasoning(self) -> "History":
        return History(self.system, [(message, {}) for message, _ in self.messages], reasoning_refused=True)


def prepare(messages: Sequence[ChatMessage], key: str, target: Json, valid_id: re.Pattern[str]) -> History:
    said = [m for m in messages if m.role != "system" and not _says_nothing(m)]
    # A last message of the assistant's would be refused, or taken for the start of the reply.
    while said and said[-1].interrupted and said[-1].role == "assistant":
        said.pop()
    kept: list[Json] = []
    for message in said:
        data = message.provider_data.get(key)
        data = data if isinstance(data, dict) and data.get("target") == target else {}
        if data.get("afresh"):  # The provider refused what came before, and would do so again.
            kept = [{} for _ in kept]
        kept.append(data)
    system = "\n\n".join(m.content for m in messages if m.role == "system" and m.content.strip())
    return History(system, list(zip(_with_valid_calls(said, valid_id), kept, strict=True)))


def _says_nothing(message: ChatMessage) -> bool:
    return message.role == "assistant" and not message.tool_calls and not message.content.strip()


def _with_valid_calls(messages: list[ChatMessage], valid_id: re.Pattern[str]) -> Iterator[ChatMessage]:
    """Another provider's id, or a name that a model made up, would get every later request refused."""
    used: set[str] = set()
    sent: dict[str | None, ToolCall] = {}
    for message in messages:
        if message.tool_calls:
            calls = []
            for call in message.tool_calls:
                id, name = call.id, _valid_name(call.name)
                if id in used or not valid_id.fullmatch(id):
                    id = digest(f"{id} {len(used)}" if digest(id) in used else id)
                used.add(id)
                sent[call.id] = (
                    call if (id, name) == (call.id, call.name) else ToolCall(id, name, call.arguments)
                )
                calls.append(sent[call.id])
            if calls != message.tool_calls:
                message = replace(message, tool_calls=calls)
        elif (answered := sent.get(message.tool_call_id)) and (
            message.tool_call_id != answered.id or message.name != answered.name
        ):
            message = replace(message, tool_call_id=answered.id, name=answered.name)
        yield message


def _valid_name(name: str) -> str:
    return name if _SAFE_NAME.fullmatch(name) else re.sub(r"[^\w-]", "_", f"_{name}"[:64], flags=re.ASCII)


def digest(text: str) -> str:
    """Nine letters and digits that depend only on the text."""
    hashed = hashlib.sha256(text.encode(errors="replace")).digest()
    return base64.b32encode(hashed)[:9].decode().lower()


def parts_of(message: ChatMessage, kept: Json) -> Iterator[tuple[str | ToolCall | None, Json]]:
    """A reply's text and calls in their first order, each with what the provider attached to it.

    None marks a part that is wholly the provider's. The layout holds only lengths and positions, so
    the text is stored once, and edits to the text or to a call's id are honoured.
    """
    layout: list[Json] = kept.get("layout", [])
    if sum("call" in part for part in layout) != len(message.tool_calls):
        layout = []
    if not any("call" in part for part in layout):
        layout = [*layout, *({"call": index} for index in range(len(message.tool_calls)))]
    if not any("text" in part for part in layout):
        first_call = next((at for at, part in enumerate(layout) if "call" in part), len(layout))
        layout = [*layout[:first_call], {"text": 0}, *layout[first_call:]]
    intact = sum(part.get("text", 0) for part in layout) == len(message.content)
    start = 0
    for part in layout:
        extra = part.get("extra", {})
        if "text" in part:
            end = start + part["text"] if intact else len(message.content)
            yield message.content[start:end], extra
            start = end
        else:
            yield (message.tool_calls[part["call"]] if "call" in part else None), extra


def with_attachments_after_results(
    messages: list[tuple[ChatMessage, Json]],
) -> Iterator[tuple[ChatMessage, Json]]:
    """For APIs whose tool results hold only text. Nothing may come between the results of a step."""
    waiting: list[ChatMessage] = []
    for message, kept in messages:
        if message.role != "tool":
            yield from ((held, {}) for held in waiting)
            waiting = []
        elif message.attachments:
            label = f"Attached to the result of {message.name} ({message.tool_call_id}):"
            waiting.append(ChatMessage("user", label, attachments=message.attachments))
            message = replace(message, attachments=[], content=message.content or "See the attachment.")
        yield message, kept
    yield from ((held, {}) for held in waiting)


def declaration(tool: ToolDefinition) -> Json:
    parameters = {"type": "object", "properties": {}, **tool.parameters}
    return present(name=tool.name, description=tool.description, parameters=parameters)


def function_tools(tools: Sequence[ToolDefinition]) -> list[Json]:
    return [{"type": "function", "function": declaration(tool)} for tool in tools]


def as_json(value: Any) -> bytes:
    try:
        return pydantic_core.to_json(value)
    except pydantic_core.PydanticSerializationError:  # A lone surrogate, most likely.
        return well_formed(json.dumps(value, ensure_ascii=False)).encode()


def as_base64(attachment: Attachment) -> str:
    return base64.b64encode(attachment.data).decode()


def as_data_url(attachment: Attachment) -> str:
    return f"data:{attachment.media_type};base64,{as_base64(attachment)}"


def is_image(attachment: Attachment) -> bool:
    return attachment.media_type.startswith("image/")


def present(**fields: Any) -> Json:
    """The fields that have a value. Zero and False are values."""
    return {name: value for name, value in fields.items() if value not in (None, "", [], {})}

"""What goes to a model and what comes back, the same for every provider."""

import dataclasses
import mimetypes
from dataclasses import field
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ConfigDict, with_config
from pydantic.dataclasses import dataclass

from perdure.errors import InvalidInputError
from perdure.text import well_formed

Role = Literal["system", "user", "assistant", "tool"]
FinishReason = Literal["stop", "tool_calls", "length", "content_filter", "error", "unknown"]

MEDIA_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")


@with_config(ConfigDict(ser_json_bytes="base64", val_json_bytes="base64"))
@dataclasses.dataclass(frozen=True)  # Not pydantic's, which would wrap the errors below in its own.
class Attachment:
    """An image or a PDF, in a user's message or a tool's result."""

    data: bytes = field(repr=False)
    media_type: str
    name: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes):
            raise InvalidInputError(f"An attachment's data must be bytes, not {type(self.data).__name__}.")
        if self.name:
            object.__setattr__(self, "name", well_formed(self.name))
        if self.media_type not in MEDIA_TYPES:
            raise InvalidInputError(
                f"The attachment {self.name or ''!r} is {self.media_type}. Use {', '.join(MEDIA_TYPES)}."
            )

    @classmethod
    def from_file(cls, path: str | Path) -> Self:
        path = Path(path)
        return cls(path.read_bytes(), mimetypes.guess_type(path)[0] or "of an unknown type", path.name)


@dataclass(frozen=True)
class Usage:
    """Token counts. Input includes the cached tokens, and output includes the reasoning tokens."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage | None") -> "Usage":
        if other is None:
            return self
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
        )

    __radd__ = __add__


@dataclass(frozen=True)
class ToolDefinition:
    """A tool as a model sees it. `parameters` is a JSON Schema."""

    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ChatMessage:
    """One message of a conversation.

    Attributes:
        tool_call_id, name, is_error: On a `tool` message: the call it answers, its tool, and if it failed.
        provider_data: JSON that an adapter wants back on later calls, under that adapter's own key.
        interrupted: The text was cut short by an interrupt or a failure.
    """

    role: Role
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_id: str | None = None
    name: str | None = None
    is_error: bool = False
    attachments: list[Attachment] = field(default_factory=list)
    reasoning: str = ""
    provider_data: dict[str, Any] = field(default_factory=dict)
    usage: Usage | None = None
    interrupted: bool = False


@dataclass(frozen=True)
class ToolCallDelta:
    """A fragment of a call. Fragments join by `index`: `arguments` add up, the last `id` and `name` win."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str | None = None


@dataclasses.dataclass(frozen=True)  # There is one for each token, too many to validate.
class Delta:
    """A piece of a streamed reply. Later `usage`, and later keys of `provider_data`, replace earlier ones."""

    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCallDelta] = field(default_factory=list)
    usage: Usage | None = None
    finish_reason: FinishReason | None = None
    provider_data: dict[str, Any] | None = None

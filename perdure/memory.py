"""The record of a session, as typed steps."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, Self

import pydantic_core
from pydantic import BaseModel, Field, ValidationError

from perdure.errors import InvalidInputError, explain
from perdure.messages import Attachment, ChatMessage, FinishReason, ToolCall, Usage

VERSION = 1

ErrorKind = Literal[
    "validation", "execution", "timeout", "unknown_tool", "outcome_unknown", "denied", "not_run"
]


class Record(BaseModel, frozen=True, extra="forbid"):
    pass


class Effects(Record, frozen=True):
    """What a successful call changes in its session, besides adding its result."""

    state: dict[str, Any] = {}
    removed_state: list[str] = []
    skill: str | None = None
    transfer_to: str | None = None
    answer: str | None = None

    def apply_to(self, state: dict[str, Any]) -> None:
        state.update(self.state)
        for key in self.removed_state:
            state.pop(key, None)


class ToolResult(Record, frozen=True):
    tool_call_id: str
    name: str
    content: str
    is_error: bool = False
    error_kind: ErrorKind | None = None
    attachments: list[Attachment] = []
    effects: Effects | None = None

    @classmethod
    def error(cls, call: ToolCall, kind: ErrorKind, content: str) -> Self:
        return cls(tool_call_id=call.id, name=call.name, content=content, is_error=True, error_kind=kind)

    @classmethod
    def missing(cls, call: ToolCall, *, began: bool) -> Self:
        """The truthful result of a call that its turn left behind."""
        if began:
            text = "The call was stopped before it gave a result. It may or may not have taken effect."
            return cls.error(call, "outcome_unknown", text)
        return cls.error(call, "not_run", "The call was not run: the turn stopped first.")

    @property
    def message(self) -> ChatMessage:
        return ChatMessage(
            "tool",
            self.content,
            tool_call_id=self.tool_call_id,
            name=self.name,
            is_error=self.is_error,
            attachments=self.attachments,
        )


class TaskStep(Record, frozen=True):
    """A user's message: the one that starts a turn, or one that steered it."""

    type: Literal["task"] = "task"
    turn_id: str = ""
    task: str
    attachments: list[Attachment] = []

    @property
    def messages(self) -> list[ChatMessage]:
        return [ChatMessage("user", self.task, attachments=self.attachments)]


class ModelStep(Record, frozen=True):
    turn_id: str = ""
    agent_name: str = ""
    model_message: ChatMessage
    finish_reason: FinishReason | None = None

    @property
    def usage(self) -> Usage | None:
        return self.model_message.usage

    @property
    def interrupted(self) -> bool:
        return self.model_message.interrupted


class ActionStep(ModelStep, frozen=True):
    """A reply that called tools. Its results are in call order.

    The last step of an unfinished turn can lack results. `running` names those of its calls that have begun.
    """

    type: Literal["action"] = "action"
    tool_results: list[ToolResult] = []
    running: list[str] = []

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self.model_message.tool_calls

    @property
    def settled_results(self) -> list[ToolResult]:
        """One result for each call, as if the turn went no further."""
        found = {result.tool_call_id: result for result in self.tool_results}
        return [
            found.get(call.id) or ToolResult.missing(call, began=call.id in self.running)
            for call in self.tool_calls
        ]

    @property
    def messages(self) -> list[ChatMessage]:
        return [self.model_message, *(result.message for result in self.settled_results)]


class FinalStep(ModelStep, frozen=True):
    """A reply without calls: the answer or, where `interrupted`, the text shown before a stop."""

    type: Literal["final"] = "final"

    @property
    def answer(self) -> str:
        return self.model_message.content

    @property
    def messages(self) -> list[ChatMessage]:
        return [self.model_message]


Step = Annotated[TaskStep | ActionStep | FinalStep, Field(discriminator="type")]


class Compaction(Record, frozen=True):
    """In the prompt, `messages` stand for the first `steps` steps."""

    steps: int = Field(ge=0)
    messages: list[ChatMessage]


class Memory(Record, frozen=True):
    """A session's whole record at one moment.

    Attributes:
        added_tools, removed_tools: How the session's tools differ from its agent's.
        cursor: Where `session.events(after=...)` carries on from this moment.
    """

    version: int = VERSION
    steps: list[Step] = []
    compaction: Compaction | None = None
    added_tools: list[str] = []
    removed_tools: list[str] = []
    cursor: str = "0"

    @property
    def messages(self) -> list[ChatMessage]:
        return messages_of(self.steps)

    @property
    def usage(self) -> Usage | None:
        """The sum over the steps. `session.usage()` adds sub-agents, summaries and discarded replies."""
        counts = [step.usage for step in self.steps if isinstance(step, ModelStep) and step.usage]
        return sum(counts, Usage()) if counts else None

    @property
    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for effects in self._effects():
            effects.apply_to(state)
        return state

    @property
    def skills(self) -> list[str]:
        """The names of the loaded skills."""
        return list(dict.fromkeys(effects.skill for effects in self._effects() if effects.skill))

    def _effects(self) -> Iterable[Effects]:
        actions = (step for step in self.steps if isinstance(step, ActionStep))
        return (result.effects for step in actions for result in step.tool_results if result.effects)

    def dump_json(self, *, indent: int | None = None) -> str:
        return self.model_dump_json(indent=indent)

    @classmethod
    def load_json(cls, data: str | bytes) -> Self:
        """Read what `dump_json` wrote. Raises `InvalidInputError`, with the cause, if it cannot."""
        try:
            text = data.decode("utf-8-sig") if isinstance(data, bytes) else data.removeprefix("\ufeff")
            parsed = pydantic_core.from_json(text.encode())
        except ValueError as error:
            raise InvalidInputError(f"The memory is not JSON in UTF-8: {error}.") from None
        if not isinstance(parsed, dict) or "version" not in parsed:
            raise InvalidInputError("The memory must be a JSON object with a 'version' field.")
        if parsed["version"] != VERSION:
            raise InvalidInputError(
                f"The memory has version {parsed['version']!r}, and this Perdure reads version {VERSION}."
            )
        if "steps" not in parsed:
            raise InvalidInputError("The memory has the wrong shape: steps: Field required.")
        try:
            memory = cls.model_validate_json(text)
        except ValidationError as error:
            raise InvalidInputError(f"The memory has the wrong shape: {explain(error)}.") from None
        memory.check()
        return memory

    def check(self) -> None:
        """Refuse a record from which no well-formed request could be made."""
        seen: set[str] = set()
        for index, step in enumerate(self.steps):
            if fault := _fault_in(step, seen):
                raise InvalidInputError(f"The memory has the wrong shape: steps.{index}: {fault}.")
        if self.compaction and self.compaction.steps > len(self.steps):
            raise InvalidInputError("The memory has the wrong shape: compaction.steps: past the last step.")


def _fault_in(step: Step, call_ids: set[str]) -> str | None:
    """`call_ids` holds those of the steps before, and gains this step's."""
    if "\0" in step.turn_id:
        return "turn_id holds NUL"
    if isinstance(step, TaskStep):
        return None
    calls = step.model_message.tool_calls
    ids, known = {call.id for call in calls}, len(call_ids)
    call_ids |= ids
    results = step.tool_results if isinstance(step, ActionStep) else []
    if step.model_message.role != "assistant":
        return "model_message must have the role 'assistant'"
    if bool(calls) != isinstance(step, ActionStep):
        return "an action step needs tool calls, and a final step can have none"
    if len(call_ids) < known + len(calls):
        return "a tool call id is used twice"
    if len({result.tool_call_id for result in results} & ids) < len(results):
        return "each tool result must answer a call of its own"
    if "\0" in step.agent_name or any("\0" in call.id + call.name for call in calls):
        return "a name or an id holds NUL"
    return None


def messages_of(steps: Sequence[Step]) -> list[ChatMessage]:
    return [message for step in steps for message in step.messages]

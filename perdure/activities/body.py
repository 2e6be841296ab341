"""Running a tool's body once, and turning whatever comes of it into a result."""

import asyncio
import json
import re
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic_core import to_jsonable_python

from perdure.activities.builtins import Directive
from perdure.activities.cast import describe
from perdure.agent import Agent
from perdure.context import ToolContext
from perdure.errors import OutcomeUnknown, ToolCallError
from perdure.log import logger
from perdure.memory import Effects, ErrorKind, ToolResult
from perdure.messages import Attachment, ToolCall
from perdure.model import MAX_NESTING, nests_too_deep
from perdure.text import MAX_BYTES, byte_size, cut_middle, well_formed
from perdure.tools import Inherit, Tool

V = TypeVar("V")

UNKNOWN = "Its outcome is unknown: it may or may not have taken effect."


@dataclass(frozen=True)
class Ran:
    """`cause` is set where a retry policy may have the body run again."""

    result: ToolResult
    cause: Exception | None = None


def _either(own: V | Inherit, agents: V) -> V:
    return agents if isinstance(own, Inherit) else own


def _is_read_timeout(error: BaseException | None) -> bool:
    """A request went out and no answer came. Each library has its own class for that, so go by name."""
    timed_out = False
    for _ in range(10):
        if error is None:
            break
        names = " ".join(kind.__name__ for kind in type(error).__mro__)
        if re.search(r"(Connect|Connection|Pool)Timeout", names):
            return False
        timed_out |= "Timeout" in names
        error = error.__cause__
    return timed_out


def _gravest(error: BaseException) -> BaseException:
    """Of a task group's errors, the one to report. An unknown outcome comes first."""
    if not isinstance(error, BaseExceptionGroup):
        return error
    leaves = [_gravest(each) for each in error.exceptions]
    return next((e for e in leaves if isinstance(e, OutcomeUnknown) or _is_read_timeout(e)), leaves[0])


class Body:
    def __init__(self, agent: Agent, tool: Tool, call: ToolCall, context: ToolContext) -> None:
        self._tool, self._call, self._context = tool, call, context
        self._timeout = _either(tool.timeout, agent.tool_timeout)
        self._max_chars = _either(tool.max_output_chars, agent.max_tool_output_chars)
        self._redact = _either(tool.redact_errors, agent.redact_errors)
        self._state = {key: json.dumps(value) for key, value in context.state.items()}

    async def run(self, seconds_left: float | None, stopped: Coroutine[Any, Any, None] | None) -> Ran:
        timeout = min((limit for limit in (self._timeout, seconds_left) if limit is not None), default=None)
        body = asyncio.create_task(self._execute())
        tasks = [body, *([asyncio.create_task(stopped)] if stopped else [])]
        try:
            done, _ = await asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        if body in done:
            return body.result()
        await asyncio.wait([body], timeout=1)  # Time to clean up, but a body may ignore its cancellation.
        if done:
            done.pop().exception()
            return Ran(self._error("outcome_unknown", f"The call was cancelled by an interrupt. {UNKNOWN}"))
        return self._timed_out(f"The call timed out after {timeout:.3g} s.", TimeoutError())

    async def _execute(self) -> Ran:
        try:
            value = await self._tool.execute(self._call.arguments, context=self._context)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return self.failure(error)
        try:
            return Ran(self._result(value))
        except Exception as error:
            logger().warning(f"The result of tool {self._call.name!r} cannot be used: {error}")
            return Ran(self._error("execution", f"The tool ran, but its result cannot be used: {error}"))

    def failure(self, error: BaseException) -> Ran:
        error = _gravest(error)
        if isinstance(error, ToolCallError):
            return Ran(self._error("validation", str(error)))
        text = describe(error, self._redact)
        if not isinstance(error, Exception):
            return Ran(self._error("execution", text))
        logger().warning(f"Tool {self._call.name!r} raised {type(error).__name__}.", exc_info=error)
        if isinstance(error, OutcomeUnknown):
            return Ran(
                self._error("outcome_unknown", f"{text}\n{UNKNOWN}"), error if self._tool.idempotent else None
            )
        if _is_read_timeout(error):
            return self._timed_out(f"The call timed out. {text}", error)
        return Ran(self._error("execution", text), error)

    def _timed_out(self, text: str, error: Exception) -> Ran:
        if self._tool.idempotent:
            return Ran(self._error("timeout", text), error)
        return Ran(self._error("outcome_unknown", f"{text}\n{UNKNOWN}"))

    def _error(self, kind: ErrorKind, text: str) -> ToolResult:
        return ToolResult.error(
            self._call, kind, well_formed(cut_middle(text, self._max_chars or MAX_BYTES // 4))
        )

    def _result(self, value: Any) -> ToolResult:
        attachments: list[Attachment] = []
        effects: Effects | None
        if isinstance(value, Directive):
            content, effects = value.content, value.effects
        else:
            parts = value if isinstance(value, list | tuple) else [value]
            if attachments := [part for part in parts if isinstance(part, Attachment)]:
                content = "\n".join(_text(part) for part in parts if not isinstance(part, Attachment))
            else:
                content = _text(value)
            content, effects = cut_middle(content, self._max_chars), self._state_changes()
        size = byte_size(content) + sum(len(attachment.data) for attachment in attachments)
        if size > MAX_BYTES:
            raise ValueError(f"it is {size:,} bytes, and the limit is {MAX_BYTES >> 20} MB")
        return ToolResult(
            tool_call_id=self._call.id,
            name=self._call.name,
            content=well_formed(content),
            attachments=attachments,
            effects=effects,
        )

    def _state_changes(self) -> Effects | None:
        state, changed = self._context.state, {}
        for key, value in state.items():
            try:
                text = json.dumps(value, allow_nan=False)
                if text != self._state.get(key):
                    if not isinstance(key, str) or nests_too_deep(value) or len(text) > MAX_BYTES:
                        raise ValueError(f"it needs a string key, {MAX_NESTING} levels and 32 MB at most")
                    changed[well_formed(key)] = json.loads(well_formed(json.dumps(value, ensure_ascii=False)))
            except (TypeError, ValueError) as error:
                raise ValueError(f"ctx.state[{key!r}] is not JSON: {error}") from None
        removed = [key for key in self._state if key not in state]
        return Effects(state=changed, removed_state=removed) if changed or removed else None


def _text(value: Any) -> str:
    if isinstance(value, str):
        return str.__str__(value)
    try:
        return json.dumps(to_jsonable_python(value, inf_nan_mode="strings"), ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"it is not JSON: {error}") from None

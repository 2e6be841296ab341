"""Limits and rules that users set on agents, tools and turns."""

import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

from perdure.errors import ConfigurationError


def require_positive(owner: str, **values: float | None) -> None:
    for name, value in values.items():
        number = isinstance(value, int | float) and not isinstance(value, bool)
        if value is not None and not (number and 0 < value < math.inf):
            raise ConfigurationError(f"{owner}: {name} must be above zero, or None for no limit: {value!r}.")


def require_kinds(owner: str, holder: object, kinds: Mapping[str, tuple[Any, str]]) -> None:
    """`kinds` gives each attribute its types, and the words for them."""
    for name, (kind, wanted) in kinds.items():
        if not isinstance(value := getattr(holder, name), kind):
            raise ConfigurationError(f"{owner}: {name} must be {wanted}: {value!r}.")


@dataclass(frozen=True)
class RetryPolicy:
    """How often to try again after a failure. The defaults ride out about a minute.

    Attributes:
        max_retries: Attempts after the first. Attempts lost with a worker do not count.
        base_delay: Seconds before the first retry. Each later wait doubles, up to `max_delay`.
        jitter: The share by which each wait varies at random.
        on_retry: Called on the worker with the error, the retry's number from 1, and the wait.
    """

    max_retries: int = 6
    base_delay: float = 1.0
    max_delay: float = 30.0
    jitter: float = 0.1
    on_retry: Callable[[Exception, int, float], Any] | None = None

    def __post_init__(self) -> None:
        for name in ("max_retries", "base_delay", "max_delay", "jitter"):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise ConfigurationError(f"RetryPolicy: {name} must be zero or more: {value!r}.")
        if self.jitter > 1:
            raise ConfigurationError(f"RetryPolicy: jitter is a share, from 0 to 1: {self.jitter!r}.")

    def delay(self, failures: int, retry_after: float | None = None) -> float | None:
        """Seconds to wait after that many failures, or None when the retries are spent."""
        if failures > self.max_retries:
            return None
        backoff = self.base_delay * 2.0 ** min(failures - 1, 64)
        spread = 1 + random.uniform(-self.jitter, self.jitter)
        return max(min(backoff * spread, self.max_delay), retry_after or 0)


@dataclass(frozen=True)
class TurnBudget:
    """What one turn may spend, with its handoffs and sub-agents. None means no limit.

    Attributes:
        max_steps: Model replies. At the limit the model is asked once more, without tools, for its
            best answer; with `on_max_steps="fail"` the turn fails.
        max_tool_calls: The batch that would pass this does not run, and the turn fails.
        timeout_seconds: Time inside model and tool calls. Queueing, outages and approvals are free.
        max_tokens: Input and output tokens, as providers report them.
    """

    max_steps: int | None = 15
    max_tool_calls: int | None = 50
    timeout_seconds: float | None = 1800
    max_tokens: int | None = None
    on_max_steps: Literal["answer", "fail"] = "answer"

    def __post_init__(self) -> None:
        counts = {name: getattr(self, name) for name in ("max_steps", "max_tool_calls", "max_tokens")}
        require_positive("TurnBudget", timeout_seconds=self.timeout_seconds, **counts)
        for name, count in counts.items():
            if count is not None and count != int(count):
                raise ConfigurationError(f"TurnBudget: {name} must be a whole number: {count!r}.")
        if self.on_max_steps not in ("answer", "fail"):
            raise ConfigurationError(
                f"TurnBudget: on_max_steps must be 'answer' or 'fail': {self.on_max_steps!r}."
            )


@dataclass(frozen=True)
class Approval:
    """A person must approve a call before it runs.

    Attributes:
        when: Sync or async, given the validated arguments as a dict and, if it takes a second
            parameter, the `ToolContext`. By default every call needs approval.
        role: Only a holder of this role in the session's tenant decides. By default the owner does.
        expires: Seconds, or a timedelta, after which the call is denied. By default it waits for ever.
    """

    when: Callable[..., Any] | None = None
    role: str | None = None
    expires: float | timedelta | None = None

    def __post_init__(self) -> None:
        require_positive("Approval", expires=self.seconds)
        if self.role is not None and not (isinstance(self.role, str) and self.role):
            raise ConfigurationError(f"Approval: role must be a name, or None for the owner: {self.role!r}.")

    @property
    def seconds(self) -> float | None:
        return self.expires.total_seconds() if isinstance(self.expires, timedelta) else self.expires

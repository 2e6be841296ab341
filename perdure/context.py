"""What a tool, or an instructions function, knows about the call that it serves."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from perdure.errors import ConfigurationError
from perdure.principal import Principal


class RequestInfo(BaseModel, frozen=True):
    """The HTTP request that started a turn, without its credentials."""

    method: str
    path: str
    headers: dict[str, str] = {}
    client_host: str | None = None


@dataclass(frozen=True, kw_only=True)
class ToolContext:
    """Given to a tool's parameter of this type. Every field has a default, for unit tests.

    Attributes:
        attempt: How many times the body has been started, this time included.
        idempotency_key: The same on every attempt of one call, and different for every other call.
        state: JSON that lasts for the session. The keys that a successful call changed are kept.
    """

    principal: Principal = field(default_factory=Principal)
    session_id: str = ""
    turn_id: str = ""
    call_id: str = ""
    agent_name: str = ""
    attempt: int = 1
    idempotency_key: str = ""
    request: RequestInfo | None = None
    state: dict[str, Any] = field(default_factory=dict)
    on_progress: Callable[[str, float | None], None] | None = field(default=None, repr=False)

    @property
    def user_id(self) -> str | None:
        return self.principal.user_id

    @property
    def tenant_id(self) -> str | None:
        return self.principal.tenant_id

    @property
    def roles(self) -> tuple[str, ...]:
        return tuple(self.principal.roles)

    @property
    def scopes(self) -> tuple[str, ...]:
        return tuple(self.principal.scopes)

    def progress(self, message: str = "", fraction: float | None = None) -> "_Sent":
        """Show viewers a `ToolProgressEvent`. It never blocks, and awaiting it is optional."""
        if self.on_progress:
            self.on_progress(str(message), fraction)
        return _Sent()


class _Sent:
    """Lets sync and async tools share one `progress`."""

    def __await__(self) -> Any:
        return iter(())


active_context: ContextVar[ToolContext] = ContextVar("active_context")


def current_tool_context() -> ToolContext:
    """The context of the tool call that is running, from any code that it calls."""
    try:
        return active_context.get()
    except LookupError:
        raise ConfigurationError("current_tool_context() works only while a tool is running.") from None

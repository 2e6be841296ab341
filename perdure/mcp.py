"""The tools of an MCP server, as ordinary durable tools."""

import asyncio
import base64
import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from time import monotonic
from typing import Any, Self, TypedDict, TypeGuard, Unpack
from urllib.parse import parse_qsl, urlsplit

from perdure.context import ToolContext
from perdure.errors import ConfigurationError, OutcomeUnknown, ToolCallError, UnavailableError
from perdure.log import logger
from perdure.mcp_connection import (
    Connection,
    Transport,
    http_transport,
    never_left,
    stdio_transport,
    watch_statuses,
)
from perdure.messages import MEDIA_TYPES, Attachment
from perdure.policies import Approval, require_positive
from perdure.tools import INHERIT, RESERVED_NAMES, Inherit, Tool, Toolset

# isort: split
# These come last, so that a missing extra gets the error that `mcp_connection` words.
from mcp import Client, MCPError, types
from mcp.shared.exceptions import SessionNotFoundError

LISTING_SECONDS = 300
"""How long a listing is trusted, for servers that do not announce changes."""
RELIST_SECONDS = 10
"""How long the last listing stands in after a failure to get a new one."""

_CREDENTIAL = re.compile("auth|cookie|credential|key|pass|secret|token", re.IGNORECASE)


class ServerOptions(TypedDict, total=False):
    """Tools are named here as the server names them, without the prefix.

    Attributes:
        prefix: Goes before each tool's name, with an underscore.
        include: The only tools to offer. By default all.
        idempotent: True, or the tools that may run again when their outcome is unknown.
        needs_approval: True or an `Approval` for all tools, the names of some, or a rule for each name.
        timeout: Seconds for one call. By default the agent's `tool_timeout`.
        connect_timeout: Seconds to connect, and again to list the tools. By default 30.
    """

    prefix: str
    include: Collection[str] | None
    idempotent: bool | Collection[str]
    needs_approval: bool | Approval | Collection[str] | Mapping[str, bool | Approval | Callable[..., Any]]
    timeout: float | Inherit | None
    connect_timeout: float


class MCPServer(Toolset):
    """Make one with `stdio` or `http`, and put it in `Agent(tools=[...])`. It connects on first use."""

    @classmethod
    def stdio(
        cls,
        command: str | os.PathLike[str],
        args: Sequence[str | os.PathLike[str]] = (),
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        **options: Unpack[ServerOptions],
    ) -> Self:
        """A child process of the worker. It gets `env` and a few safe variables such as PATH."""
        label = Path(command).name
        if isinstance(args, str):
            raise ConfigurationError(f"MCP server {label}: args must be a list, one entry per argument.")
        env = _strings(label, "env", env)
        transport = stdio_transport(
            command=os.fspath(command), args=[*map(str, args)], env=env, cwd=cwd and os.fspath(cwd)
        )
        return cls(label, transport, env, **options)

    @classmethod
    def http(
        cls, url: str, *, headers: Mapping[str, str] | None = None, **options: Unpack[ServerOptions]
    ) -> Self:
        """A server that speaks streamable HTTP."""
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ConfigurationError("An MCP server's URL must start with http:// or https:// and a host.")
        label = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"  # The rest may hold a token.
        headers = {name: value.strip() for name, value in _strings(label, "headers", headers).items()}
        for name, value in headers.items():
            if not (value.isascii() and value.isprintable()):
                raise ConfigurationError(
                    f"MCP server {label}: the header {name!r} must be one line of ASCII."
                )
        private = {**dict(parse_qsl(parts.query)), **headers, "password": parts.password or ""}
        return cls(label, http_transport(url, headers, label), private, **options)

    def __init__(
        self, label: str, transport: Transport, private: Mapping[str, str], **options: Unpack[ServerOptions]
    ) -> None:
        self._owner = f"MCP server {label}"
        self._transport = transport
        self._private = private
        self._options = options
        self._connect_timeout = options.get("connect_timeout", 30)
        self._check_options()
        self._connections: dict[asyncio.AbstractEventLoop, Connection] = {}
        self._tools: list[Tool] | None = None
        self._fresh_until = 0.0

    def _check_options(self) -> None:
        if unknown := self._options.keys() - ServerOptions.__annotations__.keys():
            known = ", ".join(ServerOptions.__annotations__)
            raise ConfigurationError(f"{self._owner}: there is no option {min(unknown)!r}. Use {known}.")
        timeout = self._options.get("timeout")
        require_positive(
            self._owner,
            timeout=None if timeout is INHERIT else timeout,
            connect_timeout=self._connect_timeout,
        )
        others: dict[str, Any] = {
            "include": type(None),
            "idempotent": bool,
            "needs_approval": bool | Approval,
        }
        for option, value in self._options.items():
            if option in others and not (isinstance(value, others[option]) or _is_names(value)):
                raise ConfigurationError(f"{self._owner}: {option} takes a list of tool names: {value!r}.")
        rules = self._options.get("needs_approval")
        for name, rule in rules.items() if isinstance(rules, Mapping) else ():
            if not (isinstance(rule, bool | Approval) or callable(rule)):
                raise ConfigurationError(
                    f"{self._owner}: needs_approval must be True, a predicate or an Approval for {name!r}."
                )

    def __repr__(self) -> str:
        return f"<{self._owner}>"

    async def tools(self) -> Sequence[Tool]:
        if self._tools is None or monotonic() >= self._fresh_until:
            try:
                await self._refresh()
            except UnavailableError as error:
                if self._tools is None:
                    raise
                # The turn can go on: a call that finds the server still down tells the model so.
                logger().warning("Keeping an MCP server's last listing", cause=str(error))
                self._fresh_until = monotonic() + RELIST_SECONDS
        return self._tools or []

    async def aclose(self) -> None:
        if connection := self._connections.pop(asyncio.get_running_loop(), None):
            await connection.close()
        self._expire()

    def _expire(self) -> None:
        self._fresh_until = 0

    async def _connect(self, stack: AsyncExitStack) -> tuple[Connection, Client]:
        loop = asyncio.get_running_loop()
        connection = self._connections.get(loop)
        if connection is None or connection.retired:
            connection = Connection(self._transport, self._connect_timeout, self._expire)
            self._connections = {key: old for key, old in self._connections.items() if not key.is_closed()}
            self._connections[loop] = connection
            self._expire()  # A server that has restarted may have other tools.
        try:
            return connection, await stack.enter_async_context(connection.use())
        except Exception as error:
            raise self._unavailable(error, connection.statuses) from None

    async def _refresh(self) -> None:
        async with AsyncExitStack() as stack:
            connection, client = await self._connect(stack)
            async with connection.listing:
                if monotonic() < self._fresh_until:
                    return
                statuses = watch_statuses()
                try:
                    async with asyncio.timeout(self._connect_timeout):
                        listed = await _list_tools(client)
                except Exception as error:
                    connection.retire()
                    raise self._unavailable(error, statuses) from None
                self._tools = self._adapt(listed)
                self._fresh_until = monotonic() + LISTING_SECONDS

    def _adapt(self, listed: Mapping[str, types.Tool]) -> list[Tool]:
        options = self._options
        for option, names in options.items():
            # A slip in `needs_approval` would otherwise let the real tool run unchecked.
            if _is_names(names) and (missing := set(names) - listed.keys()):
                raise ConfigurationError(
                    f"{self._owner}: {option} names {', '.join(sorted(missing))}, "
                    f"but its tools are {', '.join(listed) or 'none'}."
                )
        include = options.get("include")
        offered = [name for name in listed if include is None or name in include]
        tools: list[Tool] = []
        for remote, name in _safe_names(offered, options.get("prefix")).items():
            made = _MCPTool(self, name, listed[remote])
            made.timeout = options.get("timeout", INHERIT)
            made.idempotent = _rule_for(remote, options.get("idempotent", False))
            made.needs_approval = _rule_for(remote, options.get("needs_approval", False))
            try:
                made.check()
            except ConfigurationError as error:  # A provider would refuse every request that held it.
                logger().warning("Leaving out an MCP tool", server=self._owner, cause=str(error))
            else:
                tools.append(made)
        return tools

    async def _call(self, name: str, arguments: dict[str, Any], context: ToolContext) -> types.CallToolResult:
        async def report(progress: float, total: float | None, message: str | None) -> None:
            context.progress(self._scrub(message or ""), progress / total if total else None)

        may_renew = True
        while True:
            async with AsyncExitStack() as stack:
                connection, client = await self._connect(stack)
                statuses = watch_statuses()
                try:
                    return await client.call_tool(name, arguments, progress_callback=report)
                except Exception as error:
                    failure = self._failure_of_call(error, statuses)
                    if isinstance(failure, UnavailableError):
                        connection.retire()
                    # A server that has forgotten the session turns the call away without running it.
                    if not (may_renew and isinstance(error, SessionNotFoundError)):
                        raise failure from None
                    may_renew = False

    def _failure_of_call(self, error: Exception, statuses: Sequence[int]) -> Exception:
        status = statuses[-1] if statuses else 200
        code = error.code if isinstance(error, MCPError) else None
        if never_left(error) or (400 <= status < 500 and code != types.INVALID_PARAMS):
            return self._unavailable(error, statuses)
        if status >= 500 or code in (None, types.CONNECTION_CLOSED, types.PARSE_ERROR):
            return OutcomeUnknown(f"{self._owner} failed during the call: {self._cause(error, statuses)}.")
        return ToolCallError(self._scrub(str(error)))

    def _unavailable(self, error: Exception, statuses: Sequence[int]) -> UnavailableError:
        failure = UnavailableError(f"{self._owner} is unavailable: {self._cause(error, statuses)}.")
        # No wait mends a wrong token, URL or command.
        refused = bool(statuses) and 400 <= statuses[-1] < 500 and statuses[-1] not in (408, 409, 429)
        cannot_start = isinstance(_first_of(error), FileNotFoundError | PermissionError)
        failure.retryable = not (refused or cannot_start)
        return failure

    def _cause(self, error: BaseException, statuses: Sequence[int]) -> str:
        error = _first_of(error)
        if statuses and statuses[-1] >= 400:
            advice = {401: "; check the token", 403: "; check the token", 404: "; check the URL"}
            return f"it answered HTTP {statuses[-1]}{advice.get(statuses[-1], '')}"
        if isinstance(error, TimeoutError):
            return f"it did not answer in {self._connect_timeout} seconds"
        return self._scrub(str(error.__cause__ or "") or str(error) or type(error).__name__).rstrip(".")

    def _scrub(self, text: str) -> str:
        """Remove credentials that the server sent back. Other settings, such as paths, belong in results."""
        for name, value in self._private.items():
            secret = value.split()[-1] if value.strip() else ""  # Without a scheme such as "Bearer".
            if _CREDENTIAL.search(name) and len(secret) >= 6:
                text = text.replace(secret, "[redacted]")
        return text


class _MCPTool(Tool):
    def __init__(self, server: MCPServer, name: str, listed: types.Tool) -> None:
        self.name = name
        self.description = listed.description or listed.title or ""
        self.parameters = listed.input_schema
        self._server = server
        self._remote_name = listed.name

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> str | list[str | Attachment]:
        result = await self._server._call(self._remote_name, arguments, context)
        parts = [_part(block) for block in result.content]
        text = "\n".join(part for part in parts if isinstance(part, str))
        if not text and result.structured_content is not None:
            text = json.dumps(result.structured_content, ensure_ascii=False)
        text = self._server._scrub(text)
        if result.is_error:
            raise ToolCallError(text or "The server reported an error and gave no reason.")
        attachments = [part for part in parts if isinstance(part, Attachment)]
        return [*filter(None, [text]), *attachments] if attachments else text


def _first_of(error: BaseException) -> BaseException:
    return _first_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _part(block: types.ContentBlock) -> str | Attachment:
    item = block.resource if isinstance(block, types.EmbeddedResource) else block
    if isinstance(item, types.TextContent | types.TextResourceContents):
        return item.text
    if isinstance(item, types.ResourceLink):
        return f"{item.name}: {item.uri}"
    if item.mime_type not in MEDIA_TYPES:
        return f"[Content of type {item.mime_type or 'unknown'} was left out.]"
    try:
        data = base64.b64decode(item.blob if isinstance(item, types.BlobResourceContents) else item.data)
    except ValueError:
        return f"[Content of type {item.mime_type} was left out: it is not valid base64.]"
    return Attachment(data, item.mime_type)


async def _list_tools(client: Client) -> dict[str, types.Tool]:
    listed: dict[str, types.Tool] = {}
    cursor = None
    while True:
        page = await client.list_tools(cursor=cursor)
        listed |= {each.name: each for each in page.tools}
        if not (cursor := page.next_cursor):
            return listed


def _safe_names(names: Sequence[str], prefix: str | None) -> dict[str, str]:
    """A name that providers accept for each tool, the same on every worker and in any order of listing."""
    wanted = {name: f"{prefix.removesuffix('_')}_{name}" if prefix else name for name in names}
    safe = {
        name: re.sub(r"[^\w-]|^(?![A-Za-z_])", "_", full, flags=re.ASCII) for name, full in wanted.items()
    }
    uses = Counter(safe.values())
    for name, made in safe.items():
        if len(made) > 64 or made in RESERVED_NAMES or (uses[made] > 1 and made != wanted[name]):
            safe[name] = f"{made[:55]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    return safe


def _is_names(value: object) -> TypeGuard[Collection[str]]:
    return isinstance(value, Collection) and not isinstance(value, str)


def _rule_for(name: str, rule: Any) -> Any:
    if isinstance(rule, Mapping):
        return rule.get(name, False)
    return name in rule if _is_names(rule) else rule


def _strings(label: str, option: str, values: Mapping[str, str] | None) -> dict[str, str]:
    for name, value in (values or {}).items():
        if not isinstance(value, str):
            kind = type(value).__name__
            raise ConfigurationError(f"MCP server {label}: {option}[{name!r}] must be a string, not {kind}.")
    return dict(values or {})

"""One streamed HTTP call, the same for every API."""

import asyncio
import base64
import os
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import KW_ONLY, dataclass, field
from functools import lru_cache
from typing import Any, ClassVar, cast

import httpx

from perdure.adapters import connections, failures
from perdure.adapters.credentials import credentials_in, public_url, redact
from perdure.adapters.framing import Framer, Json, garbled
from perdure.adapters.history import History, as_json, digest, prepare
from perdure.adapters.reader import Reader
from perdure.errors import ConfigurationError, ModelAuthError, ModelBadRequestError, ModelError
from perdure.messages import ChatMessage, Delta, ToolDefinition
from perdure.text import shorten, well_formed

# For a caller's own transport. The shared connections have their own.
_TIMEOUT = httpx.Timeout(None, connect=connections.CONNECT_SECONDS, write=120).as_dict()
_MAX_ERROR_BYTES = 1 << 20
_NOWHERE = httpx.URL()


@dataclass(frozen=True)
class Service:
    """Where an API is served, and the environment variables that say otherwise and hold the key."""

    url: str
    key_variables: tuple[str, ...] = ()
    url_variable: str = ""
    needs_key: bool = True


@dataclass(eq=False)
class HttpModel(ABC):
    """The settings and the plumbing that all adapters share.

    Attributes:
        model: The provider's name for the model.
        base_url: By default the provider's usual variable, and else its own endpoint.
        api_key: By default the provider's usual variable, read when a call is made.
        max_tokens: The cap on a reply, reasoning included.
        headers: Added to each request.
        extra_body: Merged into each request. Objects merge, `tools` add up, and None removes a field.
        transport: Carries the requests in place of the shared connections. It is never closed here.
    """

    model: str
    _: KW_ONLY
    base_url: str | None = field(default=None, repr=False)
    api_key: str | None = field(default=None, repr=False)
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    headers: Mapping[str, str] | None = field(default=None, repr=False)
    extra_body: Mapping[str, Any] | None = field(default=None, repr=False)
    transport: httpx.AsyncBaseTransport | None = field(default=None, repr=False)

    _key: ClassVar[str]
    """This adapter's key in `provider_data`."""
    _refused_reasoning: ClassVar[str] = "(?!)"
    """How the provider words a refusal of the reasoning sent back to it. The default never matches."""

    def __post_init__(self) -> None:
        if not isinstance(self.model, str) or not self.model.strip():
            raise ConfigurationError(f"{type(self).__name__} needs the name of a model.")
        if self.max_tokens is not None and self.max_tokens < 1:
            raise ConfigurationError("max_tokens must be above zero, or None.")
        if self.base_url and not re.match(r"https?://[^/\s]", str(self.base_url), re.IGNORECASE):
            raise ConfigurationError("base_url must start with http:// or https:// and a host.")

    @abstractmethod
    def _service(self) -> Service: ...

    @abstractmethod
    async def _url(self) -> httpx.URL: ...

    @abstractmethod
    def _body(self, history: History, tools: Sequence[ToolDefinition]) -> Json: ...

    @abstractmethod
    def _reader(self, tools: Sequence[ToolDefinition]) -> Reader: ...

    def _valid_id(self) -> re.Pattern[str]:
        return re.compile(r"[A-Za-z0-9_-]{1,64}")

    async def _headers(self) -> dict[str, str]:
        key = self._api_key()
        return {"authorization": f"Bearer {key}"} if key else {}

    async def aclose(self) -> None:
        """Close the idle connections. A later call opens a new one."""
        await connections.close_idle()

    async def stream(
        self, messages: Sequence[ChatMessage], tools: Sequence[ToolDefinition] = ()
    ) -> AsyncIterator[Delta]:
        url, headers = _NOWHERE, {}
        try:
            url = await self._url()
            headers = await self._all_headers(url)
            target = {"model": self.model, "endpoint": digest(public_url(url))}
            history = prepare(messages, self._key, target, self._valid_id())
            while True:
                request, started = self._request(url, headers, history, tools), False
                reader = self._reader(tools)
                try:
                    async with aclosing(self._exchange(request, reader)) as deltas:
                        async for delta in deltas:
                            started = True
                            yield delta
                    break
                except ModelBadRequestError as error:
                    # The loop's retry would send the same reasoning again, and the session would be stuck.
                    if started or not re.search(self._refused_reasoning, str(error), re.IGNORECASE):
                        raise
                    history = history.without_reasoning()
                    if self._request(url, headers, history, tools).content == request.content:
                        raise
            yield self._last_delta(reader, target, afresh=history.reasoning_refused)
        except Exception as error:
            # Without its cause, whose text may hold the key.
            raise self._for_the_user(error, url, headers) from None

    def _custom_url(self) -> str:
        return str(self.base_url or os.environ.get(self._service().url_variable, "")).strip()

    def _base(self) -> httpx.URL:
        with suppress(httpx.InvalidURL):
            url = _parsed(self._custom_url() or self._service().url)
            if url.scheme in ("http", "https") and url.host:
                return url
        source = "base_url" if self.base_url else self._service().url_variable or "base_url"
        raise ModelBadRequestError(f"Set {source} to a URL that starts with http:// or https://.")

    def _api_key(self) -> str | None:
        service = self._service()
        found = [self.api_key] if self.api_key is not None else map(os.environ.get, service.key_variables)
        key = next(filter(None, found), "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ModelAuthError("The API key holds a character that no key has. Copy it again.")
        own_endpoint = not self.base_url and self._custom_url().rstrip("/") in ("", service.url)
        if (
            not key
            and service.needs_key
            and own_endpoint
            and not credentials_in(_NOWHERE, self.headers or {})
        ):
            raise ModelAuthError(
                f"There is no API key. Set {service.key_variables[0]} for the worker, or pass api_key=."
            )
        return key or None

    async def _all_headers(self, url: httpx.URL) -> dict[str, str]:
        headers = {"content-type": "application/json", "user-agent": "perdure"}
        if url.userinfo:
            headers["authorization"] = (
                "Basic " + base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
            )
        own = {name.lower(): value.strip() for name, value in (self.headers or {}).items()}
        return headers | await self._headers() | own

    def _request(
        self, url: httpx.URL, headers: dict[str, str], history: History, tools: Sequence[ToolDefinition]
    ) -> httpx.Request:
        extra = dict(self.extra_body or {})
        if not tools and not extra.get("tools"):  # Providers refuse these settings without tools.
            for name in ("tool_choice", "parallel_tool_calls", "toolConfig"):
                extra.pop(name, None)
        content = as_json(_merged(self._body(history, tools), extra))
        return httpx.Request("POST", url, headers=headers, content=content, extensions={"timeout": _TIMEOUT})

    async def _exchange(self, request: httpx.Request, reader: Reader) -> AsyncGenerator[Delta, None]:
        reading = _Reading(reader)
        async with connections.send(request, self.transport) as response:
            if not response.is_success:
                raise failures.from_response(response, await _start_of(response))
            async with aclosing(cast(AsyncGenerator[bytes, None], response.aiter_bytes())) as chunks:
                try:
                    async for chunk in chunks:
                        for delta in reading.feed(chunk):
                            yield delta
                        if reader.ended:
                            await _drain(chunks)
                            break
                except httpx.TransportError as error:
                    reading.severed = error
        for delta in reading.close():
            yield delta

    def _last_delta(self, reader: Reader, target: Json, *, afresh: bool) -> Delta:
        kept = dict(reader.kept)
        if any(part.get("extra") for part in reader.layout):
            kept["layout"] = reader.layout
        if afresh:
            kept["afresh"] = True
        return Delta(
            usage=reader.usage() if reader.counts else None,
            finish_reason=reader.finish_reason(),
            provider_data={self._key: {"target": target, **kept}} if kept else None,
        )

    def _for_the_user(self, cause: Exception, url: httpx.URL, headers: dict[str, str]) -> ModelError:
        error = cause if isinstance(cause, ModelError) else failures.from_transport(cause)
        place = f" at {url.netloc.decode()}" if url.host else ""
        status = f" (status {error.status})" if error.status else ""
        words = shorten(well_formed(redact(str(error), credentials_in(url, headers))), 2000)
        error.args = (f"{self.model}{place}{status}: {words}",)
        return error


class _Reading:
    """Takes a response's bytes to a reader as events, and raises the errors among them."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.severed: Exception | None = None
        self._framer = Framer()
        self._had_events = False

    def feed(self, chunk: bytes) -> Iterator[Delta]:
        return self._read(self._framer.feed(chunk))

    def close(self) -> Iterator[Delta]:
        # Also after a severed connection: a server that fails often says why, and then hangs up.
        if not self.reader.ended:
            yield from self._read(self._framer.close())
        if not self.reader.finish:
            raise self.severed or failures.from_early_end(
                bytes(self._framer.stray), had_events=self._had_events
            )
        yield from self.reader.flush()

    def _read(self, events: Iterable[Json]) -> Iterator[Delta]:
        for event in events:
            self._had_events = True
            if failures.reports_error(event):
                raise failures.from_report(event)
            try:
                yield from self.reader.read(event)
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
                raise garbled(event) from None
            if self.reader.ended:
                return


_parsed = lru_cache(httpx.URL)


@lru_cache
def endpoint(base: httpx.URL, path: str, *, version: str = "") -> httpx.URL:
    """Add a path to a base URL, which may have a query, and may have the version or the path already."""
    root = base.path.rstrip("/").removesuffix(path)
    if version and not re.search(r"/v\d\w*(/|$)", root):
        root += version
    return base.copy_with(path=root + path)


def _merged(body: Mapping[str, Any], extra: Mapping[str, Any]) -> Json:
    merged = dict(body)
    for name, value in extra.items():
        if value is None:
            merged.pop(name, None)
        elif isinstance(value, Mapping) and isinstance(merged.get(name), Mapping):
            merged[name] = _merged(merged[name], value)
        else:
            merged[name] = [*merged.get(name, ()), *value] if name == "tools" else value
    return merged


async def _start_of(response: httpx.Response) -> bytes:
    """As much of an error's body as comes soon. The status already tells most."""
    body = bytearray()
    with suppress(httpx.HTTPError, TimeoutError):
        async with asyncio.timeout(5):
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > _MAX_ERROR_BYTES:
                    break
    return bytes(body)


async def _drain(chunks: AsyncIterator[bytes]) -> None:
    """A connection can be used again only if its response was read to the end, which is normally here."""
    with suppress(httpx.HTTPError, TimeoutError):
        async with asyncio.timeout(0.1):
            async for _ in chunks:
                await asyncio.sleep(0)  # Lets the timeout end a source that never waits.

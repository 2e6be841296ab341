"""Record an adapter's HTTP traffic without its credentials, and play it back."""

import json
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Literal

import httpx
from pydantic import BaseModel, ValidationError

from perdure.adapters import connections
from perdure.adapters.credentials import REDACTED, credentials_in, public_url, redact
from perdure.errors import ConfigurationError, ModelError, explain

# Lists of what is safe to keep, because a credential can go by any name.
_KEPT_HEADERS = ("content-type", "retry-after", "retry-after-ms", "x-should-retry")
_KEPT_PARAMETERS = ("alt", "api-version")
_SECRET_FIELD = re.compile(
    r'("(?:api_?key|(?:access|auth|authorization|refresh)_token|client_secret|password)"\s*:\s*)"(?:[^"\\]|\\.)*"',
    re.IGNORECASE,
)


class Exchange(BaseModel, frozen=True):
    """A request and its response. Of the headers, only a few of the response's are kept."""

    method: str = "POST"
    url: str = ""
    request: str = ""
    status: int = 200
    headers: dict[str, str] = {}
    body: str = ""


class _Recording(BaseModel):
    version: Literal[1] = 1
    exchanges: list[Exchange]


class _Body(httpx.AsyncByteStream):
    def __init__(self, chunks: AsyncIterator[bytes], close: Callable[[], Awaitable[None]]) -> None:
        self._chunks, self._close = chunks, close

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._chunks

    async def aclose(self) -> None:
        await self._close()


class RecordingTransport(httpx.AsyncBaseTransport):
    """Passes requests on, still streaming, and keeps each exchange once its response is closed.

    Args:
        path: A file to write after each exchange.
        transport: What carries the requests. By default, the network.
    """

    def __init__(
        self, path: str | os.PathLike[str] | None = None, *, transport: httpx.AsyncBaseTransport | None = None
    ) -> None:
        self.exchanges: list[Exchange] = []
        self._path = path
        self._transport = transport

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        await request.aread()
        stack, body = AsyncExitStack(), bytearray()
        response = await stack.enter_async_context(connections.send(request, self._transport))
        stack.callback(self._keep, request, response, body)

        async def chunks() -> AsyncIterator[bytes]:
            async for chunk in response.aiter_bytes():
                body.extend(chunk)
                yield chunk

        decoded = [
            (k, v) for k, v in response.headers.items() if k not in ("content-encoding", "content-length")
        ]
        return httpx.Response(response.status_code, headers=decoded, stream=_Body(chunks(), stack.aclose))

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        text = json.dumps(_Recording(exchanges=self.exchanges).model_dump(), indent=2)
        Path(path).write_text(text + "\n", encoding="utf-8")

    def _keep(self, request: httpx.Request, response: httpx.Response, body: bytearray) -> None:
        credentials = credentials_in(request.url, request.headers) + credentials_in(
            httpx.URL(), response.headers
        )
        # Replacing a placeholder key such as "text" would break the reply.
        secrets = [value for value in credentials if len(value) >= 8 or not response.is_success]

        def clean(data: bytes | bytearray) -> str:
            return _SECRET_FIELD.sub(rf'\1"{REDACTED}"', redact(data.decode(errors="replace"), secrets))

        query = "&".join(f"{k}={v}" for k, v in request.url.params.items() if k in _KEPT_PARAMETERS)
        self.exchanges.append(
            Exchange(
                method=request.method,
                url=redact(public_url(request.url), secrets) + (query and f"?{query}"),
                request=clean(request.content),
                status=response.status_code,
                headers={name: response.headers[name] for name in _KEPT_HEADERS if name in response.headers},
                body=clean(body),
            )
        )
        if self._path:
            self.save(self._path)


class ReplayTransport(httpx.AsyncBaseTransport):
    """Answers each request with the next recorded response, whatever the request says.

    Args:
        recording: A file that `RecordingTransport` wrote, or the exchanges themselves.
        chunk_size: Send each body in pieces of this many bytes.
    """

    def __init__(
        self, recording: str | os.PathLike[str] | Iterable[Exchange], *, chunk_size: int | None = None
    ) -> None:
        self.requests: list[httpx.Request] = []
        self.exchanges = (
            _load(Path(recording)) if isinstance(recording, str | os.PathLike) else list(recording)
        )
        self._chunk_size = chunk_size

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        await request.aread()
        self.requests.append(request)
        if len(self.requests) > len(self.exchanges):
            raise ModelError(f"The recording ran out after {len(self.exchanges)} responses. Record it again.")
        exchange = self.exchanges[len(self.requests) - 1]
        return httpx.Response(
            exchange.status, headers=exchange.headers, content=self._chunks(exchange.body.encode())
        )

    async def _chunks(self, body: bytes) -> AsyncIterator[bytes]:
        size = self._chunk_size or len(body) or 1
        for start in range(0, len(body), size):
            yield body[start : start + size]


def _load(path: Path) -> Sequence[Exchange]:
    try:
        return _Recording.model_validate_json(path.read_bytes()).exchanges
    except OSError as error:
        raise ConfigurationError(f"The recording {path} cannot be read: {error.strerror}.") from None
    except ValidationError as error:
        raise ConfigurationError(f"{path} is not a recording: {explain(error)}.") from None

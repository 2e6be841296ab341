"""Who is calling, and whether they may."""

import hashlib
import hmac
import inspect
import json
import os
from collections.abc import Awaitable, Callable, Mapping
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

from litestar.connection import ASGIConnection
from litestar.exceptions import NotAuthorizedException, PermissionDeniedException
from litestar.middleware import AbstractAuthenticationMiddleware
from pydantic import TypeAdapter, ValidationError

from perdure.context import RequestInfo
from perdure.errors import ConfigurationError, explain
from perdure.principal import Principal

Connection = ASGIConnection[Any, Any, Any, Any]
Authenticate = Callable[[Any], Principal | Awaitable[Principal | None] | None]
"""Takes Litestar's `Request`. None refuses it."""

KEYS_VARIABLE = "PERDURE_API_KEYS"
PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")
TOOL_HEADERS = (
    "accept-language",
    "traceparent",
    "tracestate",
    "user-agent",
    "x-correlation-id",
    "x-request-id",
)
"""What `ctx.request` may hold. It is stored, and any other header could be a credential."""


class Access:
    """Tries the hook, the host app's user and the keys. With none of them, it admits this machine only."""

    def __init__(self, authenticate: Authenticate | None, keys: Mapping[str, Principal] | None) -> None:
        self._authenticate = authenticate
        source = KEYS_VARIABLE if keys is None else "api_keys"
        keys = _keys_from_environment() if keys is None else keys
        _check_keys(keys or {}, source)
        self._keys = None if keys is None else [(_digest(key), owner) for key, owner in keys.items()]
        self.uses_keys = self._keys is not None and not authenticate
        self.configured = self._keys is not None or bool(authenticate)

    async def principal(self, connection: Connection) -> Principal:
        _refuse_forgery(connection)
        if principal := await self._identify(connection):
            return principal
        if self._is_guarded(connection):
            wanted = "a valid key, as `Authorization: Bearer KEY`" if self.uses_keys else "authentication"
            raise NotAuthorizedException(f"This needs {wanted}.", headers={"WWW-Authenticate": "Bearer"})
        _require_local(connection)
        return Principal()

    def admit_anyone(self, connection: Connection) -> None:
        """For what holds nobody's data."""
        if not self._is_guarded(connection):
            _require_local(connection)

    def _is_guarded(self, connection: Connection) -> bool:
        return self.configured or _host_authenticates(connection)

    async def _identify(self, connection: Connection) -> Principal | None:
        if self._authenticate:
            answer = self._authenticate(connection)
            principal = await answer if inspect.isawaitable(answer) else answer
            if not isinstance(principal, Principal | None):
                raise ConfigurationError("`authenticate` must return a Principal, or None to refuse.")
            return principal
        user = connection.scope.get("user")
        if user and getattr(user, "is_authenticated", True):
            return _principal_of(user, connection.scope.get("auth"))
        scheme, _, key = connection.headers.get("authorization", "").partition(" ")
        if not (self._keys and key and scheme.lower() == "bearer"):
            return None
        # Digests have one length, and all are compared, so the time taken says nothing of any key.
        offered = _digest(key.strip())
        matches = [owner for digest, owner in self._keys if hmac.compare_digest(digest, offered)]
        return matches[0] if matches else None


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _check_keys(keys: Mapping[str, Principal], source: str) -> None:
    """An empty key, as an unset variable gives, would admit whoever sends a blank one."""
    for number, (key, owner) in enumerate(keys.items(), 1):
        if not (isinstance(key, str) and key and key.isascii() and key.isprintable() and key == key.strip()):
            raise ConfigurationError(f"Key {number} of {source} must be printable ASCII, unpadded.")
        if not isinstance(owner, Principal):
            raise ConfigurationError(f"The owner of key {number} of {source} must be a Principal.")


def _keys_from_environment() -> dict[str, Principal] | None:
    """No error here may quote a key."""
    if not (text := os.environ.get(KEYS_VARIABLE, "").strip()):
        return None
    shape = (
        f'{KEYS_VARIABLE} must be JSON like {{"KEY": {{"tenant_id": "acme", "user_id": "ann", "roles": []}}}}'
    )
    try:
        entries = json.loads(text)
    except json.JSONDecodeError as error:
        raise ConfigurationError(f"{shape}. {error.msg} at character {error.pos}.") from None
    if not (isinstance(entries, dict) and entries):
        raise ConfigurationError(f"{shape}, with at least one key.")
    keys = {}
    for number, (key, fields) in enumerate(entries.items(), 1):
        try:
            keys[key] = TypeAdapter(Principal).validate_python(fields, extra="forbid")
        except ValidationError as error:
            raise ConfigurationError(f"{shape}. Entry {number} is wrong: {explain(error)}.") from None
    return keys


def _principal_of(user: Any, auth: Any) -> Principal:
    if isinstance(user, Principal):
        return user

    def field(*names: str) -> Any:
        values = (
            user.get(name) if isinstance(user, Mapping) else getattr(user, name, None) for name in names
        )
        return next((value for value in values if value is not None), None)

    def strings(given: Any) -> list[str]:
        items = given.split() if isinstance(given, str) else given or ()
        return [item for item in items if isinstance(item, str)]

    user_id = user if isinstance(user, str) else field("user_id", "id", "sub", "username")
    if user_id is None:
        raise ConfigurationError(
            f"The app's user, a {type(user).__name__}, has no `user_id`, `id`, `sub` or `username`. "
            "Pass `authenticate=`, a function from the request to a Principal."
        )
    tenant_id = field("tenant_id")
    return Principal(
        None if tenant_id is None else str(tenant_id),
        str(user_id),
        strings(field("roles")),
        strings(field("scopes") or getattr(auth, "scopes", None)),
    )


def _host_authenticates(connection: Connection) -> bool:
    """Also where its middleware skipped this request, which must not make the caller the default owner."""
    layers = (getattr(layer, "middleware", layer) for layer in connection.route_handler.resolve_middleware())
    return "user" in connection.scope or any(
        isinstance(layer, type) and issubclass(layer, AbstractAuthenticationMiddleware) for layer in layers
    )


def is_loopback(host: str | None) -> bool:
    try:
        address = ip_address(host or "")
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _require_local(connection: Connection) -> None:
    """The peer keeps other machines out. Host and Origin keep out web pages in this machine's browser."""
    headers, peer = connection.headers, connection.client
    host = headers.get("host", "")
    try:
        local_host = is_loopback(urlsplit(f"//{host}").hostname)
    except ValueError:
        local_host = False
    if not (peer and is_loopback(peer.host)) or any(name in headers for name in PROXY_HEADERS):
        fault = "comes from another machine, or through a proxy"
    elif not local_host:
        fault = "has a foreign Host"
    elif headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
        fault = "has a foreign Origin"
    else:
        return
    raise PermissionDeniedException(
        f"The request {fault}, and with no authentication only local ones are served. "
        f"Set {KEYS_VARIABLE}, or pass `authenticate=`."
    )


def _refuse_forgery(connection: Connection) -> None:
    """A browser sends another site's form with the user's cookies. For JSON it must ask us first."""
    headers = connection.headers
    if (
        connection.scope.get("method") == "POST"
        and headers.get("sec-fetch-site") in ("cross-site", "same-site")
        and not headers.get("content-type", "").startswith("application/json")
        and not headers.get("authorization", "").lower().startswith("bearer ")
    ):
        raise PermissionDeniedException("A request from another site needs `Content-Type: application/json`.")


def request_info(connection: Connection) -> RequestInfo:
    return RequestInfo(
        method=str(connection.scope.get("method")),
        path=connection.scope.get("root_path", "") + connection.scope["path"],
        headers={name: connection.headers[name] for name in TOOL_HEADERS if name in connection.headers},
        client_host=connection.client.host if connection.client else None,
    )

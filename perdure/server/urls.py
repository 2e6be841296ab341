"""Session ids in URLs. An id is any printable text, and a path segment is not."""

from typing import Any, cast
from urllib.parse import quote, unquote, urlencode

from litestar.types import ASGIApp, Receive, Scope, Send

from perdure.server.access import Connection

IN_QUERY = "-"
"""`/sessions/-?id=ID` names any session. Browsers drop a segment of dots, and some proxies decode slashes."""

_SLASH = "\x1f"  # No id holds a control character.


def keeping_slashes(app: ASGIApp) -> ASGIApp:
    """Routers see the decoded path, where `/sessions/a%2Fb` has become three segments."""

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        raw = (scope.get("raw_path") or b"").partition(b"?")[0].decode("latin-1")
        before, sessions, rest = raw.rpartition("/sessions/")
        if sessions and "%2f" in rest.lower() and unquote(raw) == scope["path"]:
            segments = (unquote(segment).replace("/", _SLASH) for segment in rest.split("/"))
            path = unquote(before) + sessions + "/".join(segments)
            if _is_ours(path, scope):
                scope["path"] = path
        await app(scope, receive, send)

    return route


def _is_ours(path: str, scope: Scope) -> bool:
    """A host app's own routes keep the path that they expect."""
    routed = path.removeprefix(scope.get("root_path", "")).rstrip("/")
    try:
        handler = scope["litestar_app"].asgi_router.handle_routing(routed, cast(Any, scope.get("method")))[1]
    except Exception:
        return False
    return "perdure" in handler.opt


def session_id_from(segment: str, in_query: str | None) -> str:
    return in_query if segment == IN_QUERY and in_query is not None else segment.replace(_SLASH, "/")


def prefix(connection: Connection) -> str:
    """Where the API is served: the mount's path, then the controller's."""
    (own,) = connection.route_handler.paths
    above = connection.scope["path"].rsplit("/", own.count("/"))[0]
    return quote(connection.scope.get("root_path", "").rstrip("/") + above)


def session_url(connection: Connection, session_id: str, tail: str = "", **query: str) -> str:
    if "/" in session_id or session_id in (".", ".."):
        session_id, query = IN_QUERY, {"id": session_id, **query}
    path = f"{prefix(connection)}/sessions/{quote(session_id, safe='')}{tail}"
    return f"{path}?{urlencode(query)}" if query else path

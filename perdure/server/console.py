"""The web console's page and files. They hold nobody's data: the page gets that from the API."""

import hashlib
from functools import cache
from pathlib import Path
from typing import NamedTuple

from litestar import Response, Router, get
from litestar.exceptions import NotFoundException
from litestar.params import FromPath

from perdure.server.routing import AnyRequest

STATIC = Path(__file__).with_name("static")

# The system's own table can be wrong, and a browser runs no module of the wrong type.
MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
    ".txt": "text/plain",
}
POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these two, the browser itself refuses to parse any string as HTML.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
HEADERS = {
    "Content-Security-Policy": "; ".join(POLICY),
    "Cache-Control": "no-cache",  # Modules of two releases must not meet.
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class _File(NamedTuple):
    content: bytes
    media_type: str
    etag: str


@cache
def _files() -> dict[str, _File]:
    """A request only ever picks from this table, so no path can lead out of the folder."""
    contents = {path: path.read_bytes() for path in STATIC.rglob("*") if path.suffix in MEDIA_TYPES}
    return {
        path.relative_to(STATIC).as_posix(): _File(
            content, MEDIA_TYPES[path.suffix], f'"{hashlib.sha256(content).hexdigest()[:16]}"'
        )
        for path, content in contents.items()
    }


def _respond(request: AnyRequest, name: str) -> Response[bytes]:
    if not (file := _files().get(name)):
        raise NotFoundException
    headers = {**HEADERS, "ETag": file.etag}
    if file.etag in request.headers.get("if-none-match", ""):
        return Response(b"", status_code=304, media_type=file.media_type, headers=headers)
    return Response(file.content, media_type=file.media_type, headers=headers)


@get("/")
async def _page(request: AnyRequest) -> Response[bytes]:
    path = (request.scope.get("raw_path") or b"").partition(b"?")[0].decode("latin-1")
    if mount := path.rpartition("/")[2]:  # The page's URLs are relative, so its own must end in a slash.
        return Response(b"", status_code=307, headers={"Location": f"./{mount}/"})
    return _respond(request, "index.html")


@get("/console/{name:path}")
async def _file(request: AnyRequest, name: FromPath[str]) -> Response[bytes]:
    return _respond(request, name.removeprefix("/"))


router = Router("/", route_handlers=[_page, _file])

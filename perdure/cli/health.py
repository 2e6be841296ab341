"""A worker's probes and metrics, over HTTP.

They are served from threads. If a tool that blocks the event loop failed the liveness probe, the worker would
be killed in the middle of that tool.
"""

import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from perdure.errors import ConfigurationError

LOOPBACK = "127.0.0.1"
LIVE, READY, METRICS = "/livez", "/readyz", "/metrics"
PATIENCE_SECONDS = 3


@contextmanager
def serving(host: str, port: int, ready: Callable[[], bool], metrics: Callable[[], str]) -> Iterator[int]:
    """Gives the port, which is any free one for 0."""

    def answer(path: str) -> tuple[int, str]:
        if path == LIVE:
            return 200, "live\n"
        if path == READY:
            return (200, "ready\n") if ready() else (503, "not ready\n")
        return (200, metrics()) if path == METRICS else (404, f"Try {LIVE}, {READY} or {METRICS}.\n")

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def handle(self) -> None:
            with suppress(ConnectionError):  # A prober that has its status hangs up.
                super().handle()

        def do_GET(self) -> None:
            status, text = answer(self.path.partition("?")[0])
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.send_header("Content-Length", str(len(body := text.encode())))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            """Probes would drown the log."""

    class Server(ThreadingTCPServer):  # Not HTTPServer, whose start waits for a look-up of the host's name.
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True

    try:
        server = Server((host, port), Handler)
    except (OSError, TypeError) as error:
        raise ConfigurationError(f"Cannot serve health checks on {host}, port {port}: {error}.") from None
    with server:
        threading.Thread(target=server.serve_forever, args=[0.2], daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def fetch(port: int | None, path: str) -> str:
    """From a loopback port. Empty unless it answers with 200."""
    if port is None:
        return ""
    connection = HTTPConnection(LOOPBACK, port, timeout=PATIENCE_SECONDS)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.read().decode() if response.status == 200 else ""
    except (OSError, HTTPException):
        return ""
    finally:
        connection.close()


def merged(pages: Iterable[str]) -> str:
    """Prometheus wants each metric described once, with all its samples together."""
    families: dict[str, dict[str, None]] = {}
    for page in pages:
        name = ""
        for line in filter(None, page.split("\n")):
            if line.startswith(("# HELP ", "# TYPE ")):
                name = line.split()[2]
            families.setdefault(name, {})[line] = None
    return "".join(f"{line}\n" for lines in families.values() for line in lines)

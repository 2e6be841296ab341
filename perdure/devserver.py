"""A real Temporal dev server: found or fetched, started, and stopped with its parent."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import AsyncFileLock, FileLock, Timeout
from platformdirs import user_cache_path
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client as TemporalClient

from perdure.errors import ConfigurationError, ConflictError, UnavailableError
from perdure.link import Link
from perdure.settings import store_in

START_SECONDS = 60

SETTINGS = {
    # Together these take a turn of seven activities from 750 ms to under 100 ms.
    "system.enableActivityEagerExecution": "true",
    "history.transferProcessorMaxPollRPS": "1000",
    # Without these, no retry or timer fires in under a second.
    "history.timerProcessorMaxTimeShift": '"20ms"',
    "history.timerProcessorMaxPollRPS": "1000",
    "history.workflowIdReuseMinimalInterval": '"0s"',
    "matching.numTaskqueueReadPartitions": "1",
    "matching.numTaskqueueWritePartitions": "1",
    "history.hostLevelCacheMaxSize": "2000",  # Some thousands more would fill GOMEMLIMIT.
    "frontend.enableServerVersionCheck": "false",  # It would report to an outside host.
}
# A power cut can undo the last commits, though it never damages the file. `Link.catch_up` makes up for them.
PRAGMAS = ["journal_mode=WAL", "synchronous=NORMAL", "locking_mode=EXCLUSIVE", "wal_autocheckpoint=10000"]
# Less of its time goes to collecting garbage, and to threads that spin while workers need the cores.
GO_SETTINGS = {"GOGC": "400", "GOMEMLIMIT": "1GiB", "GOMAXPROCS": str(max((os.cpu_count() or 1) // 2, 1))}

# The pipe closes when its other end's process ends, by whatever means. The server's file is crash-safe.
WATCHDOG = """
import os, subprocess, sys, threading
server = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
threading.Thread(target=lambda: (os.read(0, 1), server.kill()), daemon=True).start()
os._exit(abs(server.wait()))
"""


@dataclass(frozen=True)
class DevServer:
    client: TemporalClient
    address: str
    ui_url: str | None


async def find_binary() -> str:
    """`temporal` from PATH; else conda-forge's, where there is micromamba; else the SDK's download."""
    if found := shutil.which("temporal"):
        return found
    cache = user_cache_path("perdure", ensure_exists=True)
    async with AsyncFileLock(cache / "fetch.lock"):
        binary = cache / ("temporal.exe" if sys.platform == "win32" else "temporal")
        if not binary.exists():
            print(f"Fetching the Temporal dev server into {cache} (once)...", file=sys.stderr, flush=True)
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                shutil.copy(await _fetch(Path(scratch)), Path(scratch, "whole"))
                Path(scratch, "whole").replace(binary)
    return str(binary)


async def _fetch(folder: Path) -> Path:
    try:
        if micromamba := shutil.which("micromamba"):
            command = [micromamba, "create", "-y", "-q", "-p", str(folder / "env"), "--override-channels"]
            command += ["-c", "conda-forge", "temporalio-cli"]
            await asyncio.to_thread(subprocess.run, command, check=True, capture_output=True, text=True)
            return next(path for path in (folder / "env").glob("**/bin/temporal*") if path.stem == "temporal")
        from temporalio.testing import WorkflowEnvironment

        # The SDK offers its download only as part of a start.
        await (await WorkflowEnvironment.start_local(download_dest_dir=str(folder))).shutdown()
        return next(folder.glob("temporal*"))
    except (RuntimeError, subprocess.CalledProcessError) as error:
        raise UnavailableError(
            "The Temporal dev server could not be fetched. Install the Temporal CLI, so that `temporal` is "
            f"on PATH. ({getattr(error, 'stderr', None) or error})"
        ) from None


def free_port(wanted: int = 0) -> int:
    try:
        with socket.create_server(("127.0.0.1", wanted)) as probe:
            return int(probe.getsockname()[1])
    except (OSError, OverflowError) as error:
        raise ConfigurationError(
            f"Port {wanted} is not free: {error}. Is Temporal running already?"
        ) from None


@asynccontextmanager
async def dev_server(
    database: Path | None = None, *, port: int = 0, ui_port: int | None = None
) -> AsyncIterator[DevServer]:
    """With no `database` it keeps its state in memory, and with no `ui_port` it has no UI. 0 is any port."""
    command = [await find_binary(), "server", "start-dev", "--ip", "127.0.0.1", "--log-level", "error"]
    port, ui_port = free_port(port), None if ui_port is None else free_port(ui_port)
    command += ["--port", str(port), *(["--ui-port", str(ui_port)] if ui_port else ["--headless"])]
    if database:
        command += ["--db-filename", str(database), *(f"--sqlite-pragma={pragma}" for pragma in PRAGMAS)]
    for name, value in SETTINGS.items():
        command += ["--dynamic-config-value", f"{name}={value}"]
    with tempfile.TemporaryFile() as output:
        # Its own session keeps Ctrl-C from it: the worker needs it while draining.
        watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", WATCHDOG, *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
            env={**GO_SETTINGS, **os.environ},
        )
        try:
            address = f"127.0.0.1:{port}"
            if not (client := await _connect(address, watchdog)):
                output.seek(0)
                log = output.read()[-2000:].decode(errors="replace")
                raise UnavailableError(f"The Temporal dev server did not start. Its last words:\n{log}")
            yield DevServer(client, address, f"http://127.0.0.1:{ui_port}" if ui_port else None)
        finally:
            assert watchdog.stdin
            with suppress(OSError):  # A forked child may hold the pipe open too, so write before closing.
                watchdog.stdin.write(b"x")
                watchdog.stdin.close()
            watchdog.wait()


@asynccontextmanager
async def dev_server_in(folder: Path, *, port: int, ui_port: int | None) -> AsyncIterator[DevServer]:
    """A server that keeps its state beside the folder's store, which no other may use meanwhile."""
    try:
        lock = FileLock(folder / "lock", thread_local=False).acquire(blocking=False)
    except Timeout:
        raise ConflictError(
            f"Another embedded stack is using {folder}. Stop it first, or use another folder."
        ) from None
    with lock:
        async with dev_server(folder / "temporal.db", port=port, ui_port=ui_port) as server:
            link = await Link.open(server.client, store_in(folder))
            try:
                await link.catch_up()
            finally:
                await link.store.close()
            yield server


async def _connect(address: str, watchdog: subprocess.Popen[bytes]) -> TemporalClient | None:
    deadline = time.monotonic() + START_SECONDS
    while watchdog.poll() is None and time.monotonic() < deadline:
        with suppress(Exception):
            client = await asyncio.wait_for(TemporalClient.connect(address), 5)
            await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace="default"))
            return client
        await asyncio.sleep(0.02)
    return None

import asyncio
import json
import re
import subprocess
import sys
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import asdict
from pathlib import Path

import httpx
import pytest
import uvicorn
from http_agents import other, shop
from http_kit import KEYS, bearer
from support.kit import until

from perdure.server import create_app, serving


@pytest.fixture(autouse=True)
def settings(monkeypatch, effects):
    monkeypatch.setenv("EFFECTS", str(effects.folder))
    for name in ("PERDURE_API_KEYS", "PERDURE_TEMPORAL_UI"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
async def stack(serve):
    """A client whose agents have a worker."""
    return await serve(shop, other)


@pytest.fixture
async def closing(client):
    async with AsyncExitStack() as exits:
        yield exits


@pytest.fixture
def connect(closing):
    async def make(url, **options):
        http = httpx.AsyncClient(base_url=url, timeout=90, trust_env=False, **options)
        return await closing.enter_async_context(http)

    return make


@pytest.fixture
async def http(stack, closing, connect):
    """Ann's connection to a server that has keys."""
    url = await closing.enter_async_context(serving(create_app(stack, api_keys=KEYS), port=0))
    return await connect(url, headers=bearer("ann"))


@pytest.fixture
def host(closing, connect):
    """`http = await host(app)` serves somebody else's app on a plain uvicorn."""

    @asynccontextmanager
    async def running(app):
        server = uvicorn.Server(uvicorn.Config(app, port=0, log_config=None, ws="none"))
        task = asyncio.create_task(server.serve())
        await until(lambda: server.started)
        try:
            yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
        finally:
            server.should_exit = True
            await task

    async def start(app):
        return await connect(await closing.enter_async_context(running(app)))

    return start


@pytest.fixture
def api_process(env, tmp_path, connect):
    """`process, http = await api_process()` runs `perdure serve`, or other arguments of Python."""
    processes = []
    keys = json.dumps({key: asdict(owner) for key, owner in KEYS.items()})

    async def start(*arguments, **options):
        log = tmp_path / f"api-{len(processes)}.log"
        arguments = arguments or ("-c", "from perdure.cli import main; main()", "serve", "--port", "0")
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                env={**env, "PERDURE_API_KEYS": keys},
                cwd=Path(__file__).parent,
                stdout=output,
                stderr=output,
            )
        processes.append(process)
        process.log = log
        await until(lambda: re.search(r"http://\S+:\d+\s", log.read_text()) or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        url = re.search(r"http://\S+:\d+", log.read_text())[0]
        return process, await connect(url, headers=bearer("ann"), **options)

    yield start
    for process in processes:
        process.kill()
        process.wait()

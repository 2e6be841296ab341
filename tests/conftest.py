import os
import signal
import subprocess
import sys
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import pytest
from support.kit import Effects, until
from support.postgres import any_postgres, with_new_schema
from support.services import if_installed

from perdure import Client, Worker

pytest_plugins = ["perdure.testing.fixtures"]

TESTS = Path(__file__).parent
STORES = {"sqlite_only": ["sqlite"], "postgres_only": ["postgres"], "both_stores": ["sqlite", "postgres"]}


def pytest_configure(config):
    for marker, stores in STORES.items():
        config.addinivalue_line("markers", f"{marker}: `store_url` is {' and then '.join(stores)}")


def pytest_generate_tests(metafunc):
    test = metafunc.definition
    default = "both_stores" if test.path.is_relative_to(TESTS / "sessions") else None
    marker = next((mark.name for mark in test.iter_markers() if mark.name in STORES), default)
    if marker and "store_url" in metafunc.fixturenames:
        metafunc.parametrize("store_url", STORES[marker], indirect=True)


@pytest.fixture
async def temporal(perdure_temporal_address):
    from perdure.testing.fixtures import fresh_namespace  # pytest must be the first to import its plugin.

    return await fresh_namespace(perdure_temporal_address)


@pytest.fixture(scope="session")
def postgres_url():
    with if_installed(), any_postgres() as url:
        yield url


@pytest.fixture
def store_url(request, tmp_path):
    """An empty store. It is SQLite, unless the test's folder or marker says otherwise."""
    if getattr(request, "param", "sqlite") == "postgres":
        return with_new_schema(request.getfixturevalue("postgres_url"))
    return f"sqlite:///{tmp_path / 'store.db'}"


@pytest.fixture
async def client(temporal, store_url):
    async with await Client.connect(temporal, store=store_url) as client:
        yield client


@pytest.fixture
async def serve(temporal, store_url, client):
    """`client = await serve(agent)` runs a worker in this process until the test ends."""
    async with AsyncExitStack() as stack:

        async def start(*agents, **options):
            options.setdefault("drain_seconds", 1)
            await stack.enter_async_context(Worker(*agents, temporal=temporal, store=store_url, **options))
            return client

        yield start


@pytest.fixture
def effects(tmp_path):
    """The file in which the tools of worker processes record their side effects."""
    return Effects(tmp_path / "effects")


@pytest.fixture
def env(temporal, store_url, effects):
    """The environment that points another process at this test's Temporal and store."""
    return {
        **os.environ,
        "TEMPORAL_ADDRESS": temporal.service_client.config.target_host,
        "TEMPORAL_NAMESPACE": temporal.namespace,
        "PERDURE_STORE": store_url,
        "EFFECTS": str(effects.folder),
        "PYTHONPATH": str(TESTS),
    }


@pytest.fixture
def spawn(env, tmp_path):
    """`process = await spawn("support.agents:shop")` starts a worker process, and waits until it polls."""
    processes = []

    async def start(*targets, **variables):
        ready = tmp_path / f"worker-{len(processes)}.ready"
        command = [sys.executable, "-m", "support.worker", str(ready), *targets]
        processes.append(process := subprocess.Popen(command, env={**env, **variables}, cwd=tmp_path))
        await until(lambda: ready.exists() or process.poll() is not None)
        assert process.poll() is None, "The worker did not start."
        return process

    yield start
    for process in processes:
        with suppress(ProcessLookupError):
            process.send_signal(signal.SIGKILL)
        process.wait()


@pytest.fixture(scope="session")
def model_server():
    """The base URL of a scripted OpenAI-style server that refuses malformed transcripts."""
    command = [sys.executable, str(TESTS / "support" / "model_server.py")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        yield process.stdout.readline().strip()
        process.kill()

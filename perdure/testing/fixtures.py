"""pytest fixtures. Enable them with `pytest_plugins = ["perdure.testing.fixtures"]` in conftest.py."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from pathlib import Path
from typing import Unpack

import pytest
from google.protobuf.duration_pb2 import Duration
from temporalio.api.workflowservice.v1 import RegisterNamespaceRequest
from temporalio.client import Client as TemporalClient
from temporalio.service import RPCError

from perdure.agent import Runnable
from perdure.client import Client
from perdure.devserver import dev_server
from perdure.worker import Worker
from perdure.worker_options import WorkerOptions


@pytest.fixture(scope="session")
def perdure_temporal_address() -> Iterator[str]:
    """One real Temporal dev server for the whole test run."""
    server = dev_server()
    # On a loop and thread of its own, so that it suits any async test plugin.
    with ThreadPoolExecutor(1) as thread:
        runner = asyncio.Runner()
        yield thread.submit(runner.run, server.__aenter__()).result().address
        thread.submit(runner.run, server.__aexit__(None, None, None)).result()
        thread.submit(runner.close).result()


async def fresh_namespace(address: str) -> TemporalClient:
    """A client for a new namespace, in which no other test's workflows or workers are."""
    client = await TemporalClient.connect(address, namespace=f"test-{secrets.token_hex(6)}")
    day = Duration(seconds=86400)
    await client.workflow_service.register_namespace(
        RegisterNamespaceRequest(namespace=client.namespace, workflow_execution_retention_period=day)
    )
    async with asyncio.timeout(60):
        while True:
            with suppress(RPCError):
                await client.count_workflows()
                return client
            await asyncio.sleep(0.02)


@pytest.fixture
def perdure_local(
    perdure_temporal_address: str, tmp_path: Path
) -> Callable[..., AbstractAsyncContextManager[Client]]:
    """As `perdure.local`, but quick: `async with perdure_local(agent) as client`. Each test starts empty."""
    store = f"sqlite:///{tmp_path / 'perdure.db'}"
    namespace: list[TemporalClient] = []

    @asynccontextmanager
    async def serve(*agents: Runnable, **options: Unpack[WorkerOptions]) -> AsyncIterator[Client]:
        if not namespace:
            namespace.append(await fresh_namespace(perdure_temporal_address))
        async with (
            Worker(*agents, temporal=namespace[0], store=store, **options),
            await Client.connect(namespace[0], store=store) as client,
        ):
            yield client

    return serve

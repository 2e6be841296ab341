"""One worker in this process, with its logs, metrics and probes."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial

from temporalio.client import Client as TemporalClient
from temporalio.runtime import Runtime

from perdure.cli import health
from perdure.cli.loading import load_worker
from perdure.cli.running import run, until_stopped
from perdure.cli.telemetry import temporal_runtime
from perdure.devserver import free_port
from perdure.log import logger
from perdure.worker import Worker
from perdure.worker_options import WorkerOptions


@dataclass(frozen=True)
class Recipe:
    """All that a process needs to start its worker.

    Attributes:
        probes: The host and port for probes and metrics.
        process: Its number among several, which labels its metrics.
        stack: The addresses of a dev server and its store, which replace all other settings.
    """

    targets: list[str]
    options: WorkerOptions = field(default_factory=WorkerOptions)
    probes: tuple[str, int] | None = None
    process: int | None = None
    stack: tuple[str, str] | None = None


@dataclass(frozen=True)
class Started:
    agents: list[str]
    health_port: int | None


class Launch:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.worker: Worker | None = None

    def run(self, on_start: Callable[[Started], object] = lambda _: None) -> None:
        """Until SIGTERM or Ctrl-C, and then the drain."""
        recipe = self._recipe
        with ExitStack() as stack:
            port = self._serve_probes(stack, *recipe.probes) if recipe.probes else None
            worker = self.worker = load_worker(recipe.targets, **recipe.options)
            with suppress(RuntimeError):  # The user's module has a runtime already.
                if port is None:
                    Runtime.set_default(temporal_runtime(None, None))
            run(until_stopped(self._serve(worker, port, on_start)), service=True)

    def _serve_probes(self, stack: ExitStack, host: str, port: int) -> int:
        """Before the user's module is imported: a Temporal client that it makes must find this runtime."""
        exporter = free_port()
        Runtime.set_default(temporal_runtime(f"{health.LOOPBACK}:{exporter}", self._recipe.process))
        metrics = partial(health.fetch, exporter, health.METRICS)
        return stack.enter_context(health.serving(host, port, self._is_ready, metrics))

    def _is_ready(self) -> bool:
        return self.worker is not None and self.worker.healthy

    async def _serve(self, worker: Worker, port: int | None, on_start: Callable[[Started], object]) -> None:
        if self._recipe.stack:
            address, worker.store = self._recipe.stack
            worker.temporal = await TemporalClient.connect(address)
        if port and _has_own_runtime(worker):
            logger().warning("Metrics go to your Temporal client's own runtime, and not to the health port.")

        async def announce() -> None:
            await worker.ready.wait()
            on_start(Started(worker.agent_names, port))

        announcing = asyncio.create_task(announce())
        try:
            await worker.run()
        finally:
            announcing.cancel()


def _has_own_runtime(worker: Worker) -> bool:
    own = worker.temporal
    return isinstance(own, TemporalClient) and own.service_client.config.runtime not in (
        None,
        Runtime.default(),
    )

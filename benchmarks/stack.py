"""All that one measurement runs on. It is new each time, so that no system inherits another's backlog."""

import asyncio
import json
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import httpx
import psutil
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest

from benchmarks.environments import python_for
from benchmarks.script import ANSWER, Failed, Script, expect
from benchmarks.systems import AGENT, PERDURE, System
from perdure import Client, devserver
from perdure.plans import task_queue

ROOT = Path(__file__).parent.parent
PERDURE_COMMAND = (sys.executable, "-m", "perdure")
NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
    "NO_PROXY": "127.0.0.1",
}
STOCK_SERVER: dict[str, Any] = {
    "SETTINGS": {"frontend.enableServerVersionCheck": "false"},
    "PRAGMAS": ["journal_mode=WAL"],
    "GO_SETTINGS": {},
}
# The user's own settings could point a system at a real service.
FOREIGN = ("TEMPORAL_", "PERDURE_", "OPENAI_", "LANGCHAIN_", "LANGSMITH_", "LOGFIRE_", "DBOS_", "OTEL_")


@dataclass(frozen=True)
class Options:
    """`store` is the address of an empty store for Perdure, or None for SQLite."""

    quick: bool = False
    server: str = "tuned"
    store: str | None = None
    wrap_worker: Sequence[str] = ()


class Stack:
    """A workload starts the worker and the client that it needs. All stop with the stack."""

    temporal: devserver.DevServer
    sdk: Client
    """Perdure's client, in the harness's own process."""
    worker: psutil.Process
    """The latest one. For a system of one process, it is the client."""

    def __init__(self, system: System, options: Options, folder: Path, closing: AsyncExitStack) -> None:
        self.system, self.options, self.folder, self.closing = system, options, folder, closing
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(FOREIGN)}
        self.env |= {**NO_TELEMETRY, "BENCH_FOLDER": str(folder), "PYTHONPATH": str(ROOT)}
        self._log = closing.enter_context((folder / "log").open("ab"))
        self._module = (python_for(system.name), "-m", "benchmarks.systems", system.module)
        self._effects = closing.enter_context((folder / "effects").open("a+"))

    async def start_services(self) -> None:
        model = await self.spawn(sys.executable, str(ROOT / "tests/support/model_server.py"), piped=True)
        self.env["BENCH_MODEL_URL"] = await self.line_from(model)
        self.http = await self.closing.enter_async_context(httpx.AsyncClient(timeout=None, trust_env=False))
        if self.system.on_temporal:
            stock = self.options.server == "stock"
            with patch.multiple(devserver, **STOCK_SERVER) if stock else nullcontext():
                server = devserver.dev_server(self.folder / "temporal.db")
                self.temporal = await self.closing.enter_async_context(server)
            self.env["TEMPORAL_ADDRESS"] = self.temporal.address
        if self.system == PERDURE:
            store = self.env["PERDURE_STORE"] = self.options.store or f"sqlite:///{self.folder}/store.db"
            self.sdk = await Client.connect(self.temporal.address, store=store)
            self.closing.push_async_callback(self.sdk.close)

    def size(self, full: int, quick: int) -> int:
        return quick if self.options.quick else full

    async def spawn(self, *command: str, piped: bool = False) -> asyncio.subprocess.Process:
        process = await asyncio.create_subprocess_exec(
            *command,
            env=self.env,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE if piped else self._log,
            stderr=self._log,
            limit=2**28,
        )
        self.closing.push_async_callback(_stop, process)
        return process

    async def line_from(self, process: asyncio.subprocess.Process) -> str:
        assert process.stdout
        if not (line := await process.stdout.readline()):
            raise Failed("a process ended early")
        return line.decode().strip()

    async def start(self) -> None:
        """The system's standard worker and its client."""
        await asyncio.gather(self.start_worker(), *([self.start_client()] if self.system.on_temporal else []))

    async def start_worker(self, variant: str | None = None, agent: str = AGENT) -> float:
        """Seconds from the start of its process until the server has seen it poll.

        Args:
            variant: What Perdure's worker serves instead of the standard agent.
        """
        began = time.perf_counter()
        if not self.system.on_temporal:
            await self.start_client()
            self.worker = self.client
            return time.perf_counter() - began
        command, queue = (*self._module, "worker"), agent
        if self.system == PERDURE:
            target = f"perdure_variants:{variant}" if variant else "perdure_agent:agent"
            command = (*self.options.wrap_worker, *PERDURE_COMMAND, "worker", f"benchmarks.systems.{target}")
            queue = task_queue(agent)
        known, process = await self._pollers(queue), await self.spawn(*command)
        while not (new := await self._pollers(queue) - known):
            if process.returncode is not None:
                raise Failed("the worker ended before it polled")
            await asyncio.sleep(0.02)
        self.worker = psutil.Process(new.pop())  # Under a wrapper, it is not the process that we started.
        return time.perf_counter() - began

    async def _pollers(self, queue: str) -> set[int]:
        request = DescribeTaskQueueRequest(
            namespace="default",
            task_queue=TaskQueue(name=queue),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
        )
        reply = await self.temporal.client.workflow_service.describe_task_queue(request)
        return {int(poller.identity.partition("@")[0]) for poller in reply.pollers}

    async def start_client(self) -> None:
        self._client = await self.spawn(*self._module, "client", piped=True)
        self.client = psutil.Process(self._client.pid)
        await self.line_from(self._client)

    @property
    def server(self) -> psutil.Process:
        database = str(self.folder / "temporal.db")
        (watchdog,) = (child for child in psutil.Process().children() if database in child.cmdline())
        return watchdog.children()[0]

    async def ask(self, command: str, **arguments: object) -> Any:
        """Have the client's process do something. `benchmarks.systems.__main__` has the commands."""
        assert self._client.stdin
        self._client.stdin.write(json.dumps([command, arguments]).encode() + b"\n")
        reply = json.loads(await self.line_from(self._client))
        if "error" in reply:
            raise Failed(reply["error"])
        return reply["result"]

    async def run(self, scripts: Sequence[Script], at_once: int = 1) -> float:
        """Seconds for these turns, as the client saw them."""
        done = await self.ask("turns", prompts={each.id: each.prompt for each in scripts}, at_once=at_once)
        self.check(scripts, done["answers"])
        return float(done["seconds"])

    def check(self, scripts: Sequence[Script], answers: Iterable[str]) -> None:
        """Every answer is right, and since the last check each of these calls ran once, and no other."""
        expect("the answers", {answer.strip() for answer in answers}, {ANSWER})
        found, wanted = Counter(self.new_effects()), Counter(e for each in scripts for e in each.effects)
        expect("tool calls that never ran", list(wanted - found), [])
        expect("tool calls too many", list(found - wanted), [])

    def new_effects(self) -> list[str]:
        return self._effects.read().split()

    async def model_stats(self) -> Any:
        return (await self.http.get(f"{self.env['BENCH_MODEL_URL']}/stats")).json()

    async def history(self, script: Script) -> list[HistoryEvent]:
        """The events of all its workflow's runs."""
        id = self.sdk.session(AGENT, script.id).workflow_id if self.system == PERDURE else script.id
        events: list[HistoryEvent] = []
        run_id = None
        while run_id != "":
            run = await self.temporal.client.get_workflow_handle(id, run_id=run_id).fetch_history()
            events += run.events
            run_id = run.events[0].workflow_execution_started_event_attributes.continued_execution_run_id
        return events


async def _stop(process: asyncio.subprocess.Process) -> None:
    """The innermost process is asked first, so that a profiler around it can write its report."""
    if process.returncode is not None:
        return
    with suppress(psutil.NoSuchProcess):
        outer = psutil.Process(process.pid)
        family = [outer, *outer.children(recursive=True)]
        family[-1].terminate()
        try:
            await asyncio.wait_for(process.wait(), 30)
        except TimeoutError:
            for member in reversed(family):
                with suppress(psutil.NoSuchProcess):
                    member.kill()
    await process.wait()


@asynccontextmanager
async def fresh_stack(system: System, options: Options) -> AsyncIterator[Stack]:
    async with AsyncExitStack() as closing:
        folder = Path(closing.enter_context(tempfile.TemporaryDirectory(prefix="perdure-bench-")))
        stack = Stack(system, options, folder, closing)
        try:
            await stack.start_services()
            yield stack
        except Exception:
            print((folder / "log").read_text(errors="replace")[-1500:], file=sys.stderr)
            raise

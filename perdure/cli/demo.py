"""`perdure demo`. Each claim that it prints is checked against what happened."""

import asyncio
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import typer
from pydantic import BaseModel

from perdure import events as ev
from perdure.cli.running import INTERRUPTED, run, until_stopped
from perdure.cli.screen import Screen
from perdure.client import Client
from perdure.devserver import dev_server
from perdure.errors import PerdureError
from perdure.memory import ActionStep, FinalStep
from perdure.session import Session
from perdure.settings import store_in

PATIENCE_SECONDS = 100
LAST_WORDS = "warm the pot first,"
"""The demo interrupts the model when it has said this."""


def demo() -> None:
    """Watch an agent survive the death of its worker. It needs no key."""
    if run(until_stopped(_main(), hurry=False)):
        raise typer.Exit(INTERRUPTED)


class DemoError(PerdureError):
    pass


class Effect(BaseModel):
    call_id: str
    tool: str
    pid: int


class Ledger:
    """The file to which each tool appends a line when its body runs. Perdure knows nothing of it."""

    def __init__(self, folder: str | Path) -> None:
        self._path = Path(folder, "side-effects.jsonl")

    def append(self, effect: Effect) -> None:
        with self._path.open("a") as file:
            file.write(effect.model_dump_json() + "\n")

    def read(self) -> list[Effect]:
        lines = self._path.read_text().splitlines() if self._path.exists() else []
        return [Effect.model_validate_json(line) for line in lines]


async def _main() -> None:
    screen = Screen()
    screen.line("Perdure: an agent that outlives its worker", "bold")
    screen.line("The model is scripted. The server, the workers and the kill are real.", "dim")
    with tempfile.TemporaryDirectory(prefix="perdure-demo-") as folder:
        store = store_in(Path(folder))
        async with dev_server() as server, await Client.connect(server.client, store=store) as client:
            with ExitStack() as processes:
                command = [sys.executable, "-m", "perdure.cli.demo_shop", server.address, store]
                show = Show(screen, client.session("shop"), Path(folder), command, processes)
                try:
                    async with asyncio.timeout(PATIENCE_SECONDS):
                        await show.play()
                except TimeoutError:
                    raise DemoError(f"The demo had not ended after {PATIENCE_SECONDS} s.") from None
                finally:
                    screen.end_line()


@contextmanager
def _process(command: list[str], folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    # Its own session keeps Ctrl-C from it, so that it ends here and quietly.
    with subprocess.Popen(
        command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


class Show:
    def __init__(
        self, screen: Screen, session: Session, folder: Path, command: list[str], processes: ExitStack
    ) -> None:
        self._screen, self._session, self._ledger = screen, session, Ledger(folder)
        self._folder, self._command, self._processes = folder, command, processes
        self._names: dict[int, str] = {}

    async def play(self) -> None:
        await self._kill_a_worker()
        await self._interrupt_and_resume()
        await self._count_side_effects()
        self._screen.line()
        self._screen.line("Next, run your own agent: perdure dev app:agent", "bold")

    async def _kill_a_worker(self) -> None:
        self._heading("1. Kill the worker in the middle of a refund")
        first = await self._start_worker("A")
        events = self._session.stream("My teapot arrived broken. Please refund order 7.")
        async for event in events:
            self._show(event)
            if isinstance(event, ev.ToolCallEvent) and event.tool_call.name == "refund":
                break
        while not self._ran("refund"):
            await asyncio.sleep(0.02)
        self._narrate("The money has moved, and the tool has not returned yet.")
        await asyncio.sleep(0.7)  # For the reader.
        self._screen.line(f"$ kill -9 {first.pid}", "bold red")
        first.kill()
        killed_at = time.monotonic()
        killed = first.wait() == (1 if sys.platform == "win32" else -signal.SIGKILL)
        self._check(killed and await self._session.status() == "running", "Worker A died in mid-turn.")

        second = await self._start_worker("B")
        self._narrate("It takes over once it is sure that A is dead, and not just slow.")
        final = await self._show_rest(events)
        self._check(
            final.status == "completed" and self._ran("list_payments") == [second.pid],
            f"Worker B finished the turn, {time.monotonic() - killed_at:.1f} s after the kill.",
        )
        told = [r.error_kind for step in await self._actions() for r in step.tool_results if r.is_error]
        self._check(
            self._ran("refund") == [first.pid] and told == ["outcome_unknown"],
            "The refund did not run again. The model was told its outcome is unknown.",
        )

    async def _interrupt_and_resume(self) -> None:
        self._heading("2. Interrupt a reply, then resume it")
        events, shown = self._session.stream("Thanks. Send me a new one?"), ""
        async for event in events:
            self._show(event)
            shown = shown + event.text if isinstance(event, ev.TextDelta) else ""
            if shown.endswith(LAST_WORDS):
                break
        self._screen.line(">>> await session.interrupt()", "bold red")
        await self._session.interrupt()
        final = await self._show_rest(events)
        cut = (await self._session.memory()).steps[-1]
        kept = isinstance(cut, FinalStep) and cut.interrupted and cut.answer == shown
        self._check(
            final.status == "interrupted" and kept, "The turn stopped. Its record keeps what you saw."
        )
        await asyncio.sleep(0.7)

        self._screen.line(">>> await session.resume()", "bold red")
        final = await self._show_rest((await self._session.resume()).events())
        self._check(
            final.status == "completed" and len(self._ran("ship")) == 1,
            "The reply was redone, and the parcel was not sent again.",
        )

    async def _count_side_effects(self) -> None:
        self._heading("3. Count the side effects")
        self._narrate("Each tool appends a line to a file when it runs. The file holds:")
        effects = self._ledger.read()
        runs = Counter(effect.call_id for effect in effects)
        self._screen.table(
            ["Tool", "Ran on", "Times"],
            ((e.tool, f"worker {self._names[e.pid]} (pid {e.pid})", runs[e.call_id]) for e in effects),
        )
        asked = Counter(call.id for step in await self._actions() for call in step.tool_calls)
        self._check(runs == asked, f"The model made {len(asked)} tool calls, and each ran exactly once.")

    async def _start_worker(self, name: str) -> subprocess.Popen[bytes]:
        process = self._processes.enter_context(_process(self._command, self._folder))
        assert process.stdout
        if not await asyncio.to_thread(process.stdout.readline):
            raise DemoError(f"Worker {name} did not start.")
        self._names[process.pid] = name
        self._narrate(f"Worker {name} is running (pid {process.pid}).")
        return process

    def _ran(self, tool: str) -> list[int]:
        """The process of each run."""
        return [effect.pid for effect in self._ledger.read() if effect.tool == tool]

    async def _actions(self) -> list[ActionStep]:
        return [step for step in (await self._session.memory()).steps if isinstance(step, ActionStep)]

    async def _show_rest(self, events: AsyncIterator[ev.Event]) -> ev.FinalEvent:
        final = None
        async for event in events:
            self._show(event)
            final = event if isinstance(event, ev.FinalEvent) else final
        if final is None:
            raise DemoError("The turn ended early.")
        return final

    def _show(self, event: ev.Event) -> None:
        self._screen.event(event)
        if isinstance(event, ev.FinalEvent) and event.error:
            raise event.error.to_error()

    def _heading(self, text: str) -> None:
        self._screen.line()
        self._screen.line(f"{text} ".ljust(78, "─"), "bold")

    def _narrate(self, text: str) -> None:
        self._screen.line(text, "cyan")

    def _check(self, holds: bool, claim: str) -> None:
        if not holds:
            raise DemoError(f"This should have held, and did not: {claim}")
        self._screen.line(f"✓ {claim}", "bold green")

"""Lines from a person or from a pipe. Waiting for one can be cancelled."""

import asyncio
import sys
import threading
from contextlib import suppress
from typing import Protocol


class Keyboard(Protocol):
    interactive: bool

    async def read(self, prompt: str, *, answer: bool = False) -> str | None:
        """None means Ctrl-C, and the end of input raises `EOFError`. An `answer` stays out of the history."""


def keyboard() -> Keyboard:
    return _Terminal() if sys.stdin.isatty() and sys.stdout.isatty() else _Pipe()


class _Terminal:
    interactive = True

    def __init__(self) -> None:
        from prompt_toolkit import PromptSession  # Slow to import, and no other command needs it.

        self._messages, self._answers = PromptSession[str](), PromptSession[str]()

    async def read(self, prompt: str, *, answer: bool = False) -> str | None:
        session = self._answers if answer else self._messages
        try:
            return await session.prompt_async([("bold", prompt)], handle_sigint=False)
        except KeyboardInterrupt:
            return None


class _Pipe:
    interactive = False

    def __init__(self) -> None:
        self._lines: asyncio.Queue[str] = asyncio.Queue()
        # A daemon, since a read cannot be cancelled and must not hold up the exit.
        threading.Thread(target=self._pump, args=[asyncio.get_running_loop()], daemon=True).start()

    def _pump(self, loop: asyncio.AbstractEventLoop) -> None:
        with (
            open(sys.stdin.fileno(), encoding="utf-8-sig", errors="surrogateescape", closefd=False) as lines,
            suppress(RuntimeError),  # The loop has closed.
        ):
            for line in lines:
                loop.call_soon_threadsafe(self._lines.put_nowait, line)
            loop.call_soon_threadsafe(self._lines.put_nowait, "")

    async def read(self, prompt: str, *, answer: bool = False) -> str | None:
        if line := await self._lines.get():
            return line.removesuffix("\n")
        self._lines.put_nowait("")
        raise EOFError

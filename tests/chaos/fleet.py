"""Worker processes, kept at full strength as a supervisor would."""

import asyncio
import itertools
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from chaos.worker import COULD_NOT_START

SIZE = 3


@dataclass
class Member:
    """`ending` is the exit code that a fault has made due."""

    process: subprocess.Popen
    ready: Path
    ending: int | None = None


class Fleet:
    def __init__(self, folder, env, arguments):
        self._folder, self._env, self._arguments = folder, env, arguments
        self._numbers = itertools.count()
        self.members = []
        self.surprises = []

    def serving(self):
        return [member for member in self.members if member.ending is None and member.ready.exists()]

    async def supervise(self):
        try:
            while True:
                for member in [member for member in self.members if member.process.poll() is not None]:
                    self._bury(member)
                while sum(member.ending is None for member in self.members) < SIZE:
                    self._start()
                await asyncio.sleep(0.05)
        finally:
            for member in self.members:
                member.process.kill()
                member.process.communicate()

    def _start(self):
        ready = self._folder / f"worker-{next(self._numbers)}.ready"
        with ready.with_suffix(".log").open("w") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "chaos.worker", ready, *self._arguments],
                env=self._env,
                cwd=self._folder,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Linux shares the processors out by session, as if between hosts.
            )
        self.members.append(Member(process, ready))

    def _bury(self, member):
        self.members.remove(member)
        member.process.communicate()
        if (code := member.process.returncode) not in (member.ending, COULD_NOT_START):
            last_words = member.ready.with_suffix(".log").read_text()[-1000:]
            self.surprises.append(f"{member.ready.stem} exited with {code}: {last_words}")

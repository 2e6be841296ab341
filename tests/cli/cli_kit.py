"""Running the real command."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
from support.kit import until

from perdure.cli import main

PERDURE = [sys.executable, "-m", "perdure"]

forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload(["perdure.cli", "pytest"])


def alive(processes):
    def runs(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if runs(process)]


def descendants(command):
    return psutil.Process(command.process.pid).children(recursive=True)


async def get(url):
    """Plain HTTP, so it spares itself the slow loading of certificates."""
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=60) as http:
        return await http.get(url)


def afresh(arguments, env, folder, files):
    """In a new interpreter."""
    with open(files / "in") as stdin, open(files / "out", "w") as out, open(files / "err", "w") as err:
        return subprocess.Popen(
            [*PERDURE, *arguments], env=env, cwd=folder, stdin=stdin, stdout=out, stderr=err
        )


class Forked(forks.Process):
    """A process of its own too, but with its imports done, which are most of a short command's cost."""

    def __init__(self, *setting):
        super().__init__(target=_as_the_command, args=setting)
        for name in ("out", "err"):
            (setting[-1] / name).touch()
        self.start()

    def poll(self):
        return self.exitcode

    def wait(self):
        self.join()

    def send_signal(self, number):
        os.kill(self.pid, number)


def _as_the_command(arguments, env, folder, files):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    sys.argv, sys.stdin = ["perdure", *arguments], (files / "in").open()
    for number, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(files / name, os.O_WRONLY), number)
    main()


class Command:
    """A process whose output can be read while it runs. Await it for its end."""

    def __init__(self, start, arguments, env, folder, input):
        self._files = Path(tempfile.mkdtemp(dir=folder))
        (self._files / "in").write_text(input, encoding="utf-8")
        self.process = start([*map(str, arguments)], env, folder, self._files)

    @property
    def out(self):
        return (self._files / "out").read_text(encoding="utf-8", errors="replace")

    @property
    def err(self):
        return (self._files / "err").read_text(encoding="utf-8", errors="replace")

    @property
    def code(self):
        return self.process.poll()

    def __await__(self):
        yield from until(lambda: self.code is not None, timeout=110).__await__()
        return self

    async def says(self, text):
        await until(lambda: self.code is not None or text in self.out + self.err, timeout=110)
        assert text in self.out + self.err

    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    def assert_refused(self, *words):
        """One line that names the cause, and nothing else."""
        assert (self.code, self.out) == (1, ""), self.err
        (line,) = self.err.splitlines()
        assert line.startswith("Error: ")
        assert all(word in line for word in words), line

"""Running the real command."""

import json
import subprocess
import tempfile
from pathlib import Path

from support.kit import until


class Command:
    """A process whose output can be read while it runs. Await it for its end."""

    def __init__(self, command, env, folder, input):
        self._files = Path(tempfile.mkdtemp(dir=folder))
        (self._files / "in").write_text(input, encoding="utf-8")
        with (
            open(self._files / "in") as stdin,
            open(self._files / "out", "w") as stdout,
            open(self._files / "err", "w") as stderr,
        ):
            self.process = subprocess.Popen(
                command, env=env, cwd=folder, stdin=stdin, stdout=stdout, stderr=stderr
            )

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

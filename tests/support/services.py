"""Servers that tests start from local programs. None outlives the process that started it."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from filelock import FileLock
from platformdirs import site_cache_path, user_cache_path

IS_ROOT = hasattr(os, "geteuid") and os.geteuid() == 0
# PostgreSQL and PgBouncer refuse to run as root.
UNPRIVILEGED = {"user": "nobody", "extra_groups": []} if IS_ROOT else {}

# The shell is told by a line which signal to send. If this process dies instead, its input just ends.
KEEPER = 'fallback=$1; shift; "$@" </dev/null & read signal; kill -s "${signal:-$fallback}" $!; wait'


class NotInstalled(Exception):
    def skip_unless_ci(self):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(self))


@contextmanager
def if_installed():
    """A missing program skips the test, but fails it in CI."""
    try:
        yield
    except NotInstalled as missing:
        missing.skip_unless_ci()


def server_folder():
    """Not under pytest's own folder, which another user cannot enter."""
    folder = Path(tempfile.mkdtemp(prefix="perdure-test-"))
    if IS_ROOT:
        shutil.chown(folder, "nobody")
    return folder


def from_conda(package):
    """The folder of a conda-forge package's programs, installed once."""
    # Root's own cache is closed to the user that servers run as.
    cache = (site_cache_path if IS_ROOT else user_cache_path)("perdure", ensure_exists=True)
    prefix = cache / package
    with FileLock(cache / f"{package}.lock"):
        if not (prefix / "complete").exists():
            if not (micromamba := shutil.which("micromamba")):
                raise NotInstalled(f"Install {package}, or micromamba so that the tests can fetch it.")
            print(f"Fetching {package} into {prefix} (once)...", file=sys.stderr, flush=True)
            shutil.rmtree(prefix, ignore_errors=True)
            options = ["-y", "-q", "-p", prefix, "--override-channels", "-c", "conda-forge"]
            subprocess.run([micromamba, "create", *options, package], check=True)
            (prefix / "complete").touch()
    return prefix / "bin"


def limit_files(pid, size, **as_user):
    """Writes past that size fail in the process, as on a full disk. None lifts the limit."""
    command = ["prlimit", f"--pid={pid}", f"--fsize={size or 'unlimited'}:"]
    subprocess.run(command, capture_output=True, **as_user)  # It fails if the process has just ended.


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Daemon:
    def __init__(self, command, folder, stop_signal):
        self._command, self._folder, self._stop_signal = command, folder, stop_signal
        self._keeper = None

    def start(self, is_ready):
        log = self._folder / "log"
        with log.open("a") as output:
            self._keeper = subprocess.Popen(
                ["sh", "-c", KEEPER, "keeper", self._stop_signal, *map(str, self._command)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                text=True,
                cwd=self._folder,
                start_new_session=True,
                **UNPRIVILEGED,
            )
        deadline = time.monotonic() + 60
        while not is_ready():
            if time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"{self._command[0]} did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.02)

    def stop(self, signal=""):
        if self._keeper:
            self._keeper.communicate(f"{signal}\n")
            self._keeper = None

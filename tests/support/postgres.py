"""A real PostgreSQL for tests, and a real pooler to put before it."""

import os
import secrets
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import asyncpg

from perdure.devserver import free_port
from support.services import (
    UNPRIVILEGED,
    Daemon,
    NotInstalled,
    from_conda,
    is_listening,
    limit_files,
    server_folder,
)

PASSWORD = "sesame-7c1f"
# Without flushes it survives its own crash, though not the machine's.
SETTINGS = ["fsync=off", "listen_addresses=127.0.0.1", "unix_socket_directories=", "max_connections=200"]


def find_programs():
    on_path = [Path(found).resolve()] if (found := shutil.which("initdb")) else []
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: -float(path.parts[-3]))
    # A client-only installation has initdb without the server.
    usable = (initdb.parent for initdb in (*on_path, *debian) if initdb.with_name("postgres").exists())
    return next(usable, None) or from_conda("postgresql")


def with_new_schema(url):
    """An empty store, at much less cost than a database."""
    return f"{url}?schema=test_{secrets.token_hex(6)}"


async def query(url, sql, *args):
    """On a connection of its own, as an operator would."""
    connection = await asyncpg.connect(url.partition("?")[0])
    try:
        return await connection.fetch(sql, *args)
    finally:
        await connection.close()


class LocalPostgres:
    """A server from local programs, which a test may stop and start."""

    def __init__(self):
        self._programs = find_programs()
        self.folder, self.port = server_folder(), free_port()
        self.url = f"postgresql://tester:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        self.data = self.folder / "data"
        command = [self._programs / "postgres", "-D", self.data, "-p", self.port]
        self._daemon = Daemon([*command, *(f"--{setting}" for setting in SETTINGS)], self.folder, "QUIT")

    def __enter__(self):
        (self.folder / "password").write_text(PASSWORD)
        options = ["--username=tester", "--pwfile=password", "--auth=password", "--no-sync"]
        options += ["--encoding=UTF8", "--no-locale", "--wal-segsize=1"]
        subprocess.run(
            [self._programs / "initdb", *options, self.data],
            check=True,
            stdout=subprocess.DEVNULL,
            cwd=self.folder,
            **UNPRIVILEGED,
        )
        self.start()
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self.folder)

    def start(self):
        probe = [self._programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(self.port)]
        self._daemon.start(lambda: subprocess.run(probe).returncode == 0)

    def stop(self):
        self._daemon.stop("INT")

    def crash(self):
        """No checkpoint is written, so the next start recovers from the log."""
        self._daemon.stop("QUIT")

    async def limit_files(self, size):
        """For the backends to come, and then for those there are."""
        limit_files((self.data / "postmaster.pid").read_text().split()[0], size, **UNPRIVILEGED)
        for (pid,) in await query(self.url, "SELECT pid FROM pg_stat_activity"):
            limit_files(pid, size, **UNPRIVILEGED)


@contextmanager
def any_postgres():
    """The address of a server: in a container where there is a Docker engine, or else from local programs."""
    if os.environ.get("DOCKER_HOST") or Path("/var/run/docker.sock").exists():
        from testcontainers.postgres import PostgresContainer

        with PostgresContainer("postgres:17-alpine", password=PASSWORD, driver=None) as container:
            yield container.get_connection_url()
    else:
        with LocalPostgres() as server:
            yield server.url


@contextmanager
def pgbouncer(url):
    """The address of the same database through a transaction pooler with few server connections."""
    if not (program := shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")):
        raise NotInstalled("Install pgbouncer to test Perdure behind a pooler.")
    server, folder, port = urlsplit(url), server_folder(), free_port()
    (folder / "users").write_text(f'"{server.username}" "{server.password}"\n')
    (folder / "pgbouncer.ini").write_text(
        f"[databases]\n{server.path[1:]} = host={server.hostname} port={server.port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = plain\nauth_file = users\npool_mode = transaction\ndefault_pool_size = 3\n"
        "server_round_robin = 1\n"
    )
    daemon = Daemon([program, "pgbouncer.ini"], folder, "KILL")
    try:
        daemon.start(lambda: is_listening(port))
        yield f"postgresql://{server.username}:{server.password}@127.0.0.1:{port}{server.path}"
    finally:
        daemon.stop()
        shutil.rmtree(folder)

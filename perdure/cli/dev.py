"""`perdure dev`."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import typer
from rich.table import Table

from perdure import settings
from perdure.cli.launch import Recipe
from perdure.cli.loading import Targets, load_worker
from perdure.cli.output import tell
from perdure.cli.reloading import keep_current
from perdure.cli.running import run, until_stopped
from perdure.cli.screen import Screen, plain
from perdure.client import Client
from perdure.devserver import DevServer, dev_server_in, free_port
from perdure.errors import ConfigurationError
from perdure.worker import Worker

TEMPORAL_PORT, UI_PORT, HTTP_PORT = 7233, 8233, 8000


class Ports(NamedTuple):
    temporal: int
    ui: int
    http: int | None


@dataclass(frozen=True)
class Stack:
    """All but the worker, which is all that a reload replaces."""

    temporal: DevServer
    store: str
    url: str


def dev(
    targets: Targets,
    port: Annotated[int, typer.Option(min=0, max=65535, help="Temporal's port. 0 is any.")] = TEMPORAL_PORT,
    ui_port: Annotated[int, typer.Option(min=0, max=65535, help="Its UI's port. 0 is any.")] = UI_PORT,
    http_port: Annotated[
        int | None,
        typer.Option(
            min=0, max=65535, help="The console's and API's port. 0 is any.", show_default="8000, if free"
        ),
    ] = None,
    reload: Annotated[bool, typer.Option(help="Replace the worker when code or a skill changes.")] = True,
    watch: Annotated[
        list[Path] | None,
        typer.Option(exists=True, file_okay=False, help="Watch this folder too. Can be repeated."),
    ] = None,
) -> None:
    """Run agents with Temporal, its UI, the HTTP API and the console. Sessions are kept in .perdure/."""
    ports = Ports(port, ui_port, http_port)
    if reload:
        files = (Path(target.rpartition(":")[0]) for target in targets)
        folders = [Path.cwd(), *(watch or ()), *(file.parent for file in files if file.is_file())]
        main = _serve_and_reload(targets, list({folder.resolve() for folder in folders}), ports)
    else:
        main = _serve(load_worker(targets), ports)
    run(until_stopped(main), service=True)


async def _serve_and_reload(targets: list[str], folders: list[Path], ports: Ports) -> None:
    async with _stack(ports) as stack:
        recipe = Recipe(targets, stack=(stack.temporal.address, stack.store))
        await keep_current(recipe, folders, lambda started: _announce(stack, started.agents))


async def _serve(worker: Worker, ports: Ports) -> None:
    """In this process, where a debugger can reach it."""
    async with _stack(ports) as stack:
        worker.temporal, worker.store = stack.temporal.client, stack.store
        async with worker:
            _announce(stack, worker.agent_names)
            await asyncio.Event().wait()


@asynccontextmanager
async def _stack(ports: Ports) -> AsyncIterator[Stack]:
    folder = Path(settings.FOLDER).absolute()
    store = settings.store_in(folder)
    async with AsyncExitStack() as exits:
        temporal = await exits.enter_async_context(
            dev_server_in(folder, port=ports.temporal, ui_port=ports.ui)
        )
        from perdure.server import create_app, serving

        client = await exits.enter_async_context(await Client.connect(temporal.client, store=store))
        app = create_app(client, temporal_ui=temporal.ui_url)
        url = await exits.enter_async_context(serving(app, port=_http_port(ports.http)))
        yield Stack(temporal, store, url)


def _http_port(wanted: int | None) -> int:
    """The user's own app is likely to have the usual one."""
    try:
        return free_port(HTTP_PORT) if wanted is None else wanted
    except ConfigurationError:
        return 0


def _announce(stack: Stack, agents: list[str]) -> None:
    temporal = stack.temporal.address
    address = "" if temporal.endswith(f":{TEMPORAL_PORT}") else f"TEMPORAL_ADDRESS={temporal} "
    rows = {
        "Console and API": stack.url,
        "Temporal UI": stack.temporal.ui_url,
        "Temporal": temporal,
        "Store": stack.store,
        "Agents": ", ".join(agents),
    }
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in rows.items():
        table.add_row(name, plain(value))
    screen = Screen()
    screen.console.print("", table, "")
    screen.line(f"In another terminal, in this folder: {address}perdure chat {agents[0]}")
    for name in ("TEMPORAL_ADDRESS", "TEMPORAL_NAMESPACE", "TEMPORAL_PROFILE", "PERDURE_STORE"):
        if os.environ.get(name):
            tell(f"{name} is set. `perdure dev` ignores it, but clients follow it, so unset it for them.")

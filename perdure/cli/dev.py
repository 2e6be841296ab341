"""`perdure dev`."""

import asyncio
import os
from typing import Annotated

import typer
from rich.table import Table

from perdure.cli.common import run, tell, until_stopped
from perdure.cli.loading import Targets, load_worker
from perdure.cli.screen import Screen, plain
from perdure.embedded import LocalClient, local
from perdure.worker import Worker

TEMPORAL_PORT, UI_PORT = 7233, 8233


def dev(
    targets: Targets,
    port: Annotated[int, typer.Option(min=0, max=65535, help="Temporal's port. 0 is any.")] = TEMPORAL_PORT,
    ui_port: Annotated[int, typer.Option(min=0, max=65535, help="Its UI's port. 0 is any.")] = UI_PORT,
) -> None:
    """Run agents with a Temporal server and its UI. Sessions are kept in .perdure/."""
    run(until_stopped(_serve(load_worker(targets), port, ui_port)), service=True)


async def _serve(worker: Worker, port: int, ui_port: int) -> None:
    async with local(*worker.agents, port=port, ui_port=ui_port, **worker.options) as client:
        _announce(client, worker.agent_names)
        await asyncio.Event().wait()


def _announce(client: LocalClient, agents: list[str]) -> None:
    address = "" if client.address.endswith(f":{TEMPORAL_PORT}") else f"TEMPORAL_ADDRESS={client.address} "
    rows = {
        "Temporal": client.address,
        "Temporal UI": client.ui_url,
        "Store": client.store_url,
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

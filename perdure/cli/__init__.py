"""The `perdure` command."""

import io
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from perdure.cli import approvals, batch, chat, demo, dev, migrate, models, serve, sessions, worker
from perdure.cli.output import complain
from perdure.errors import PerdureError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"perdure {version('perdure')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """AI agents as durable sessions on Temporal."""


for command in (
    demo.demo,
    dev.dev,
    chat.chat,
    worker.worker,
    serve.serve,
    batch.batch,
    approvals.approvals,
    migrate.migrate,
    models.check_model,
    models.record,
):
    app.command()(command)
app.add_typer(sessions.app, name="sessions")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model may write what the terminal cannot encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="perdure")
    except PerdureError as error:
        complain(error)
        raise SystemExit(1) from None

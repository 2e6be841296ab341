"""`perdure worker`."""

from typing import Annotated

import typer

from perdure.cli.common import run, until_stopped
from perdure.cli.loading import Targets, load_worker
from perdure.worker import WorkerOptions


def worker(
    targets: Targets,
    drain_seconds: Annotated[
        float | None,
        typer.Option(min=0, help="How long running tools get to finish at shutdown.", show_default="30"),
    ] = None,
    max_model_calls: Annotated[
        int | None, typer.Option(min=1, help="Model calls at once.", show_default="no limit")
    ] = None,
) -> None:
    """Run agents. SIGTERM or Ctrl-C lets running tools finish, and a second Ctrl-C exits at once."""
    options: WorkerOptions = {}
    if drain_seconds is not None:
        options["drain_seconds"] = drain_seconds
    if max_model_calls is not None:
        options["max_model_calls"] = max_model_calls
    run(until_stopped(load_worker(targets, **options).run()), service=True)

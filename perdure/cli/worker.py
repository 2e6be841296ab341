"""`perdure worker`."""

import os
from contextlib import ExitStack
from dataclasses import replace
from typing import Annotated, cast

import typer

from perdure.cli import health, logs
from perdure.cli.children import Keeper
from perdure.cli.launch import Launch, Recipe, Started
from perdure.cli.loading import Targets
from perdure.cli.running import first_of, run, until_stopped
from perdure.log import logger
from perdure.worker_options import WorkerOptions


def worker(
    targets: Targets,
    drain_seconds: Annotated[
        float | None,
        typer.Option(
            min=0,
            envvar="PERDURE_DRAIN_SECONDS",
            help="How long running tools get to finish at shutdown.",
            show_default="30",
        ),
    ] = None,
    max_model_calls: Annotated[
        int | None,
        typer.Option(
            min=1, envvar="PERDURE_MAX_MODEL_CALLS", help="Model calls at once.", show_default="no limit"
        ),
    ] = None,
    max_activities: Annotated[
        int | None,
        typer.Option(
            min=1,
            envvar="PERDURE_MAX_ACTIVITIES",
            help="Model and tool calls at once, for each agent.",
            show_default="1000",
        ),
    ] = None,
    previews: Annotated[
        bool | None,
        typer.Option(
            envvar="PERDURE_PREVIEWS", help="Show short previews in Temporal's history.", show_default="on"
        ),
    ] = None,
    retention_days: Annotated[
        float | None,
        typer.Option(
            envvar="PERDURE_RETENTION_DAYS",
            help="Delete sessions after that long at rest.",
            show_default="for ever",
        ),
    ] = None,
    processes: Annotated[
        int, typer.Option(min=1, envvar="PERDURE_PROCESSES", help="Worker processes. Limits apply to each.")
    ] = 1,
    health_port: Annotated[
        int | None,
        typer.Option(
            min=0, max=65535, envvar="PERDURE_HEALTH_PORT", help="Serve /livez, /readyz and /metrics."
        ),
    ] = None,
    health_host: Annotated[
        str, typer.Option(envvar="PERDURE_HEALTH_HOST", help="The health port's address.")
    ] = health.LOOPBACK,
    log_format: Annotated[
        logs.Format, typer.Option(envvar=logs.FORMAT_VARIABLE, help="With json, one object a line.")
    ] = logs.Format.TEXT,
) -> None:
    """Run agents. SIGTERM or Ctrl-C lets running tools finish, and a second Ctrl-C exits at once."""
    os.environ[logs.FORMAT_VARIABLE] = log_format  # For child processes too.
    logs.follow_variable()
    flags = {
        "drain_seconds": drain_seconds,
        "max_model_calls": max_model_calls,
        "max_activities": max_activities,
        "previews": previews,
        "retention_days": retention_days,
    }
    options = cast(WorkerOptions, {name: value for name, value in flags.items() if value is not None})
    recipe = Recipe(targets, options, None if health_port is None else (health_host, health_port))
    if processes == 1:
        Launch(recipe).run(_announce_single)
    else:
        run(until_stopped(_supervise(recipe, processes)), service=True)


def _announce_single(started: Started) -> None:
    if started.health_port:
        _announce(started.health_port)


def _announce(port: int) -> None:
    logger(port=port).info("serving probes and metrics")


async def _supervise(recipe: Recipe, count: int) -> None:
    private = recipe.probes and (health.LOOPBACK, 0)
    keepers = [Keeper(replace(recipe, probes=private, process=number)) for number in range(count)]

    def ask_each(path: str) -> list[str]:
        everyone = [keeper.started for keeper in keepers]
        return [health.fetch(each.health_port, path) if each else "" for each in everyone]

    def ready() -> bool:
        return all(ask_each(health.READY))

    def metrics() -> str:
        return health.merged(ask_each(health.METRICS))

    with ExitStack() as stack:
        if recipe.probes:
            _announce(stack.enter_context(health.serving(*recipe.probes, ready, metrics)))
        await first_of(*(keeper.run() for keeper in keepers))

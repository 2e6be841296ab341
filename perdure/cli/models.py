"""Commands that check an adapter and record its traffic."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from perdure.cli.loading import load
from perdure.errors import ConfigurationError

ModelName = Annotated[
    str, typer.Argument(help="PROVIDER:MODEL, or MODULE:FUNCTION that builds an adapter from a transport.")
]
BaseUrl = Annotated[str | None, typer.Option(help="Where the provider's API is served.")]
Temperature = Annotated[float | None, typer.Option(help="0 makes a small model more dependable.")]
Tools = Annotated[bool, typer.Option(help="Make the tool call and its follow-up too.")]


def check_model(
    model: ModelName,
    recorded: Annotated[Path | None, typer.Option(help="Play this recording, and call no server.")] = None,
    base_url: BaseUrl = None,
    temperature: Temperature = None,
    tools: Tools = True,
) -> None:
    """Check an adapter against the model contract, with three calls to the model."""
    factory = _factory(model, offline=recorded is not None, base_url=base_url, temperature=temperature)
    if not _check(factory, live=recorded is None, recorded=recorded, expects_tool_calls=tools):
        raise typer.Exit(1)


def record(
    model: ModelName,
    path: Annotated[Path, typer.Argument(help="The JSON file to write.")],
    base_url: BaseUrl = None,
    temperature: Temperature = None,
    tools: Tools = True,
) -> None:
    """Record the calls of check-model, without credentials, so that it can run offline."""
    from perdure.testing import RecordingTransport

    factory = _factory(model, offline=False, base_url=base_url, temperature=temperature)
    recorder = RecordingTransport()
    ok = _check(factory, live=True, transport=recorder, expects_tool_calls=tools)
    if not any(exchange.status < 300 for exchange in recorder.exchanges):
        typer.echo(f"No call succeeded, so {path} was not written.", err=True)
        raise typer.Exit(1)
    try:
        recorder.save(path)
    except OSError as error:
        raise typer.BadParameter(f"{path} cannot be written: {error.strerror}.") from None
    typer.echo(f"Recorded {len(recorder.exchanges)} calls in {path}.")
    if not ok:
        raise typer.Exit(1)


def _check(factory: Callable[..., Any], **options: Any) -> bool:
    from perdure import testing

    try:
        report = asyncio.run(testing.check_model(factory, **options))
    except ConfigurationError as error:
        raise typer.BadParameter(str(error)) from None
    typer.echo(report)
    return report.ok


def _factory(model: str, *, offline: bool, **settings: Any) -> Callable[..., Any]:
    from perdure.adapters import PROVIDERS, from_name

    if model.partition(":")[0] in PROVIDERS:
        key = "no-key-is-needed" if offline else None
        return lambda transport: from_name(model, api_key=key, transport=transport, **settings)
    if any(value is not None for value in settings.values()):
        raise typer.BadParameter(f"--base-url and --temperature need a provider: {', '.join(PROVIDERS)}.")
    try:
        factory = load(model)
    except ConfigurationError as error:
        raise typer.BadParameter(
            f"{model!r} names neither a provider ({', '.join(PROVIDERS)}) nor a function. {error}"
        ) from None
    if not callable(factory):
        raise typer.BadParameter(f"{model} must be a function that takes a transport and returns an adapter.")
    return factory

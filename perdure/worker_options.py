"""A worker's options, their defaults and their checks."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from temporalio.worker import Interceptor, Plugin

from perdure.activities import Settings
from perdure.activities.cast import Defaults
from perdure.agent import ModelSource, resolve_model
from perdure.errors import ConfigurationError
from perdure.injection import Providers
from perdure.policies import TurnBudget, require_positive

DRAIN_SECONDS = 30.0
# A worker that takes a session over replays its run within one workflow task, and starts again if that times
# out. At Temporal's own limit of 4,096 events, a busy worker never finishes. A new run costs next to nothing.
MAX_HISTORY_EVENTS = 400


class WorkerOptions(TypedDict, total=False):
    """What `Worker`, `local` and the fixtures take.

    Attributes:
        default_model, budget: For agents that set none.
        dependencies, container: Providers by parameter name, and a Dishka container, for tools.
        max_model_calls: Model calls at once, over all of this worker's agents. By default, any number.
        max_activities: Model and tool calls at once, for each agent. The default is 1,000.
        drain_seconds: How long running tools get to finish at shutdown. The default is 30.
        idle_seconds: The longest that an idle session's workflow stays open. The default is 60.
        max_history_events: Continue as new at this length. The default is 400.
        retention_days: Delete these agents' sessions after that long at rest. By default, never.
        previews: False keeps all content out of Temporal. By default its history shows short previews.
        interceptors, plugins: For Temporal's worker. Those of your own Temporal client apply too.
    """

    default_model: ModelSource | None
    budget: TurnBudget | None
    dependencies: Mapping[str, Any] | None
    container: Any
    max_model_calls: int | None
    max_activities: int
    drain_seconds: float
    idle_seconds: float
    max_history_events: int | None
    retention_days: float | None
    previews: bool
    interceptors: Sequence[Interceptor]
    plugins: Sequence[Plugin]


_LIMITS = ("max_model_calls", "max_activities", "idle_seconds", "max_history_events", "retention_days")


def check(options: WorkerOptions) -> None:
    if unknown := options.keys() - WorkerOptions.__annotations__.keys():
        raise ConfigurationError(f"Worker has no option {unknown.pop()!r}.")
    require_positive("Worker", **{name: options.get(name) for name in _LIMITS})  # type: ignore[arg-type]
    require_positive("Worker", drain_seconds=options.get("drain_seconds") or None)
    if not isinstance(options.get("budget"), TurnBudget | None):
        raise ConfigurationError(f"Worker: budget must be a TurnBudget: {options['budget']!r}.")


def defaults_of(options: WorkerOptions) -> Defaults:
    model = options.get("default_model")
    return Defaults(
        None if model is None else resolve_model(model),
        options.get("budget") or TurnBudget(),
        Providers(options.get("dependencies"), options.get("container")),
    )


def settings_of(options: WorkerOptions) -> Settings:
    return Settings(
        options.get("max_model_calls"),
        options.get("idle_seconds", 60),
        options.get("max_history_events") or MAX_HISTORY_EVENTS,
        options.get("previews", True),
    )

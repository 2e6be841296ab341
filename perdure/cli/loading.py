"""From MODULE:ATTR to agents."""

import importlib
import sys
import traceback
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Annotated, Unpack

import typer

from perdure.agent import Runnable
from perdure.errors import ConfigurationError
from perdure.worker import Worker
from perdure.worker_options import WorkerOptions

Targets = Annotated[
    list[str],
    typer.Argument(
        metavar="MODULE:ATTR",
        help="Such as app:agent or app.py:agent. ATTR is an agent, a group, a list of them, or a Worker.",
    ),
]


def load_worker(targets: Sequence[str], **options: Unpack[WorkerOptions]) -> Worker:
    """One worker for all the targets. `options` replace those of a ready `Worker`."""
    agents: list[Runnable] = []
    for target in targets:
        found = load(target)
        if isinstance(found, Worker):
            if len(targets) > 1:
                raise ConfigurationError(f"{target} is a Worker, so it must be the only MODULE:ATTR.")
            options = {**found.options, **options}
            return Worker(*found.agents, temporal=found.temporal, store=found.store, **options)
        for item in found if isinstance(found, list | tuple) else [found]:
            if not isinstance(item, Runnable):
                raise ConfigurationError(
                    f"{target} must be an Agent, an AgentGroup, a list of them or a Worker. "
                    f"Found: {type(item).__name__}."
                )
            agents.append(item)
    return Worker(*agents, **options)


def load(target: str) -> object:
    source, _, attribute = target.rpartition(":")
    if not source or not attribute:
        raise ConfigurationError(f"{target!r} is not MODULE:ATTR, such as app:agent or app.py:agent.")
    module = _import(source)
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        agents = [name for name, value in vars(module).items() if isinstance(value, Runnable)]
        raise ConfigurationError(
            f"{module.__file__ or source} has no {attribute!r}. Its agents: {', '.join(agents) or 'none'}."
        ) from None


def _import(source: str) -> ModuleType:
    folder, name, file = Path.cwd(), source, None
    _make_importable(folder)
    if source.endswith(".py"):
        if not (file := Path(source).resolve()).is_file():
            raise ConfigurationError(f"There is no file {file}.")
        folder, name = file.parent, file.stem
        while (folder / "__init__.py").exists():  # Under its full name, its relative imports work.
            folder, name = folder.parent, f"{folder.name}.{name}"
        _make_importable(folder)
    try:
        module = importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise ConfigurationError(f"There is no module {name!r} in {folder}, or installed.") from None
        raise ConfigurationError(
            f"Importing {source} failed{_place(error)}: {type(error).__name__}: {error}"
        ) from None
    if file and Path(module.__file__ or "").resolve() != file:
        raise ConfigurationError(f"Another module is already named {name!r}. Rename {file}.")
    return module


def _make_importable(folder: Path) -> None:
    if sys.path[0] != str(folder):
        sys.path.insert(0, str(folder))


def _place(error: Exception) -> str:
    """The deepest line that ran as part of a module's body: the user's, and not a library's insides."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    return f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""

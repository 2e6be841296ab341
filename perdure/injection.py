"""Dependency injection: deciding where each parameter that the model does not write comes from.

FastAPI's, Litestar's and Dishka's markers are known by their class names, so none of them is needed.
"""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncContextDecorator,
    ContextDecorator,
    asynccontextmanager,
    contextmanager,
)
from dataclasses import dataclass
from functools import partial
from typing import Any

from perdure.context import ToolContext
from perdure.errors import ConfigurationError
from perdure.scope import Scope
from perdure.signatures import EMPTY, Parameter, origin_of, read_parameters

Source = Callable[[Scope], Awaitable[Any]]
"""Makes one parameter's value for one call."""


@dataclass(frozen=True, eq=False)
class _Depends:
    dependency: Callable[..., Any] | None
    use_cache: bool


@dataclass(frozen=True)
class _Inject:
    name: str | None


def Depends(dependency: Callable[..., Any] | None = None, *, use_cache: bool = True) -> Any:
    """Fill a parameter by calling `dependency`, or the parameter's own type if none is given.

    A provider runs once per tool call however many parameters name it, unless `use_cache` is False.
    """
    return _Depends(dependency, use_cache)


def Inject(name: str | None = None) -> Any:
    """Fill a parameter from `dependencies=`, by its own name or by `name`, else from the container."""
    return _Inject(name)


class Providers:
    """Providers by name, and a Dishka container. A value that cannot be called is passed as it is."""

    def __init__(self, dependencies: Mapping[str, Any] | None = None, container: Any = None) -> None:
        named = {} if dependencies is None else dependencies
        if not isinstance(named, Mapping) or not all(isinstance(name, str) for name in named):
            raise ConfigurationError("dependencies must map parameter names to providers.")
        if container is not None and not _is_a(container, "dishka.Container", "dishka.AsyncContainer"):
            raise ConfigurationError(f"container must be a Dishka container, not {type(container).__name__}.")
        self.dependencies = dict(named)
        self.container = container

    def over(self, farther: "Providers") -> "Providers":
        """Both sets together. Where they share a name, this one wins."""
        return Providers(farther.dependencies | self.dependencies, self.container or farther.container)


def _is_a(value: Any, *names: str) -> bool:
    return _descends_from(type(value), *names)


def _descends_from(kind: Any, *names: str) -> bool:
    bases = getattr(kind, "__mro__", ())
    return any(f"{base.__module__.partition('.')[0]}.{base.__name__}" in names for base in bases)


def _marker(parameter: Parameter, *names: str) -> Any:
    return next((marker for marker in parameter.markers if _is_a(marker, *names)), None)


_DEPENDS = ("perdure._Depends", "fastapi.Depends")
_INJECT = ("perdure._Inject", "litestar.Dependency", "litestar.DependencyKwarg")
_FROM_DISHKA = ("dishka._FromComponent", "dishka.FromDishka")


def refuse_request(parameter: Parameter, where: str) -> None:
    kind = getattr(parameter.core, "__origin__", parameter.core)
    is_request = _descends_from(kind, "litestar.ASGIConnection", "starlette.HTTPConnection")
    if is_request or _marker(parameter, "fastapi.Header", "fastapi.Cookie"):
        raise ConfigurationError(
            f"{where}: a tool runs on a worker, away from the HTTP request. "
            "Take `ctx: ToolContext` and read `ctx.request`."
        )


def is_injected(parameter: Parameter, providers: Providers) -> bool:
    return (
        parameter.core is ToolContext
        or parameter.name in providers.dependencies
        or _marker(parameter, *_DEPENDS, *_INJECT, *_FROM_DISHKA) is not None
    )


def plan(
    parameters: Sequence[Parameter], providers: Providers, where: str, chain: tuple[Any, ...] = ()
) -> dict[str, Source]:
    """Find each parameter's source, running nothing. `chain` holds the providers that led here."""
    found = {
        each.name: _source(each, providers, f"{where}, parameter {each.name!r}", chain)
        for each in parameters
        if not each.variadic
    }
    return {name: source for name, source in found.items() if source}


async def invoke(
    function: Callable[..., Any], arguments: Mapping[str, Any], sources: Mapping[str, Source], scope: Scope
) -> Any:
    injected = {name: await source(scope) for name, source in sources.items()}
    return await scope.call(function, **{**arguments, **injected})


def _source(parameter: Parameter, providers: Providers, where: str, chain: tuple[Any, ...]) -> Source | None:
    """None leaves the parameter to its default."""
    if depends := _marker(parameter, *_DEPENDS):
        provider = depends.dependency or parameter.core
        if provider is EMPTY or not callable(provider):
            raise ConfigurationError(f"{where}: Depends needs a function or a class to call.")
        return _from_provider(provider, depends.use_cache, providers, where, chain)
    if parameter.core is ToolContext:
        return _context
    if dishka := _marker(parameter, *_FROM_DISHKA):
        source = _from_container(providers.container, parameter.core, dishka.component)
        if source is None:
            fix = "The container does not provide it" if providers.container else "Pass Worker(container=...)"
            raise ConfigurationError(f"{where}: it needs {_name(parameter.core)} from Dishka. {fix}.")
        return source
    inject = _marker(parameter, *_INJECT)
    name = getattr(inject, "name", None) or parameter.name
    if name in providers.dependencies:
        return _from_provider(providers.dependencies[name], True, providers, where, chain)
    if inject and (source := _from_container(providers.container, parameter.core, "")):
        return source
    if chain and parameter.hint is EMPTY and name in ("ctx", "context"):  # A lambda has no hints.
        return _context
    refuse_request(parameter, where)
    if parameter.default is not EMPTY and not _is_a(parameter.default, *_INJECT, "pydantic.FieldInfo"):
        return None
    cause = parameter.fault or "nothing provides it"
    if not (chain or inject or parameter.fault):
        cause = f"a model cannot write its type, {_name(parameter.core)}, and nothing provides it"
    raise ConfigurationError(
        f"{where}: {cause}. Add dependencies={{{name!r}: provider}} to the tool, its skill or the worker."
    )


def _name(thing: Any) -> str:
    return getattr(thing, "__name__", type(thing).__name__)


async def _context(scope: Scope) -> ToolContext:
    return scope.context


def _from_provider(
    provider: Any, use_cache: bool, providers: Providers, where: str, chain: tuple[Any, ...]
) -> Source:
    if not callable(provider):
        return partial(_constant, provider)
    function, keeps_value = provider, False
    if _is_a(provider, "litestar.Provide"):
        function, keeps_value = provider.dependency, provider.use_cache
        if _is_a(function, "litestar.AsyncCallable"):
            function = function.func
    if function in chain:
        circle = " -> ".join(_name(each) for each in (*chain[chain.index(function) :], function))
        raise ConfigurationError(f"{where}: providers depend on each other in a circle: {circle}.")
    where = f"{where}, provider {_name(origin_of(function))}"
    parameters = read_parameters(function)
    if any(not (each.by_keyword or each.variadic) and each.default is EMPTY for each in parameters):
        raise ConfigurationError(f"{where}: its parameters cannot be positional-only.")
    sources = plan(parameters, providers, where, (*chain, function))
    # A `Provide` that caches does so itself, which shares the value with the web application.
    make = provider.__call__ if keeps_value else function
    # A bound method is a new object at each look-up, and a callable object may not be hashable.
    key = function if inspect.ismethod(function) else id(function)

    async def provide(scope: Scope) -> Any:
        if use_cache and key in scope.cache:
            return scope.cache[key]
        value = await invoke(make, {}, sources, scope)
        if not keeps_value and (manager := _manager_of(value, function)) is not None:
            value = await scope.enter(manager)
        if use_cache:
            scope.cache[key] = value
        return value

    return provide


async def _constant(value: Any, scope: Scope) -> Any:
    return value


def _manager_of(value: Any, function: Callable[..., Any]) -> Any:
    """What to enter, if anything. An object that a plain function returns may be shared, so it stays open."""
    if inspect.isasyncgen(value):
        return asynccontextmanager(lambda: value)()
    if inspect.isgenerator(value):
        return contextmanager(lambda: value)()
    made_for_this_call = isinstance(value, ContextDecorator | AsyncContextDecorator) or inspect.isclass(
        origin_of(function)
    )
    is_manager = isinstance(value, AbstractContextManager | AbstractAsyncContextManager)
    return value if made_for_this_call and is_manager else None


def _from_container(container: Any, kind: Any, component: str) -> Source | None:
    if container is None:
        return None
    from dishka import DependencyKey  # Whoever passed a container has Dishka.

    root = container
    while root.parent_container:
        root = root.parent_container
    registry = root.registry
    while registry and not registry.get_factory(DependencyKey(kind, component)):
        registry = registry.child_registry
    if registry is None:
        return None

    async def get(scope: Scope) -> Any:
        if id(container) not in scope.cache:
            scope.cache[id(container)] = await scope.enter(container({ToolContext: scope.context}))
        return await scope.call(scope.cache[id(container)].get, kind, component)

    return get

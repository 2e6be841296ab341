"""Reading a user's function: its parameters, their hints, and its docstring."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import FrameType, NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import docstring_parser

EMPTY: Any = inspect.Parameter.empty


@dataclass(frozen=True)
class Parameter:
    """One parameter of a function.

    Attributes:
        by_keyword: False for `*args`, `**kwargs` and positional-only parameters.
        fault: Why the hint could not be evaluated. That matters only if something needs the hint.
    """

    name: str
    hint: Any
    default: Any
    by_keyword: bool
    variadic: bool
    fault: str | None = None

    @property
    def core(self) -> Any:
        """The hint without `Annotated` and `| None`."""
        return _peel(self.hint)[0]

    @property
    def markers(self) -> tuple[Any, ...]:
        """The default and the `Annotated` extras: the places where a dependency can be declared."""
        return self.default, *_peel(self.hint)[1]

    @property
    def nullable(self) -> bool:
        return NoneType in _members(split_annotated(self.hint)[0])


def split_annotated(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    return (get_args(hint)[0], get_args(hint)[1:]) if get_origin(hint) is Annotated else (hint, ())


def _members(hint: Any) -> tuple[Any, ...]:
    hint = _unaliased(hint)
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _unaliased(hint: Any) -> Any:
    return hint.__value__ if type(hint).__name__ == "TypeAliasType" else hint


def _peel(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    inner, extras = split_annotated(_unaliased(hint))
    members = [member for member in _members(inner) if member is not NoneType]
    if len(members) != 1 or members[0] is hint:
        return inner, extras
    core, more = _peel(members[0])
    return core, (*more, *extras)


def origin_of(function: Callable[..., Any]) -> Any:
    """What is under any `partial`: the thing that has the name and the docstring."""
    return origin_of(function.func) if isinstance(function, partial) else function


def is_unbound_method(function: Callable[..., Any]) -> bool:
    return inspect.isfunction(function) and next(iter(inspect.signature(function).parameters), "") == "self"


def read_parameters(function: Callable[..., Any]) -> list[Parameter]:
    """The parameters that a caller has to think about, with their hints evaluated one by one."""
    try:
        found = list(inspect.signature(function).parameters.values())
    except ValueError:  # Some built-ins, such as `dict`, publish no signature.
        return []
    fixed = function.keywords if isinstance(function, partial) else {}
    namespaces = _namespaces(function)
    parameters = []
    for each in found[1:] if is_unbound_method(function) else found:
        if each.name in fixed:
            continue
        hint, fault = EMPTY, None
        if each.annotation is not EMPTY:
            holder = SimpleNamespace(__annotations__={"hint": each.annotation})
            try:
                hint = get_type_hints(holder, *namespaces, include_extras=True)["hint"]
            except Exception as error:
                fault = f"its type hint {each.annotation!r} cannot be resolved ({error})"
        variadic = each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        by_keyword = not variadic and each.kind is not each.POSITIONAL_ONLY
        parameters.append(Parameter(each.name, hint, each.default, by_keyword, variadic, fault))
    return parameters


def _namespaces(function: Callable[..., Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The names that the function's hints can mean, with those of enclosing scopes that are still running."""
    code = inspect.unwrap(origin_of(function))
    if not inspect.isroutine(code):
        code = inspect.unwrap(code.__init__ if inspect.isclass(code) else code.__call__)
    module_names = getattr(code, "__globals__", {})
    local_names: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals is module_names and code.__qualname__.startswith(f"{frame.f_code.co_qualname}."):
            local_names = {**frame.f_locals, **local_names}
        frame = frame.f_back
    return module_names, local_names


def read_docstring(function: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """The function's description, and each parameter's."""
    parsed = docstring_parser.parse(inspect.getdoc(origin_of(function)) or "")
    parameters = {
        name.strip(): " ".join(entry.description.split())
        for entry in parsed.params
        if entry.description
        for name in entry.arg_name.split(",")  # NumPy style lets several share one entry.
    }
    return (parsed.description or "").strip(), parameters

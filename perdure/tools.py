"""Tools: what a model may call."""

import copy
import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypedDict, TypeVar, Unpack, overload

from perdure.calling import call
from perdure.context import ToolContext, active_context
from perdure.errors import ConfigurationError
from perdure.injection import Providers, Source, invoke, is_injected, plan, refuse_request
from perdure.messages import ToolDefinition
from perdure.policies import Approval, RetryPolicy, require_kinds, require_positive
from perdure.schemas import TypedArguments, check_schema, has_schema, invalid_arguments, validate_against
from perdure.scope import Scope
from perdure.signatures import Parameter, is_unbound_method, origin_of, read_docstring, read_parameters

RESERVED_NAMES = frozenset({"final_answer", "load_skill", "transfer_to_agent"})

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")  # What every provider accepts.
_AGENT_SPELLINGS = {"tool_timeout": "timeout", "max_tool_output_chars": "max_output_chars"}

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")


class Inherit(Enum):
    """Use the agent's setting. None cannot say that, because it means no limit."""

    INHERIT = "inherit"


INHERIT = Inherit.INHERIT


class ToolOptions(TypedDict, total=False):
    """The keywords of `@tool` and `Tool.from_schema`. `Tool` describes them."""

    timeout: float | Inherit | None
    tool_timeout: float | Inherit | None
    max_output_chars: int | Inherit | None
    max_tool_output_chars: int | Inherit | None
    redact_errors: bool | Inherit
    retry: RetryPolicy | None
    idempotent: bool
    cancellable: bool
    parallel_safe: bool
    needs_approval: bool | Callable[..., Any] | Approval
    dependencies: Mapping[str, Any] | None


class Tool:
    """Something a model may call. A subclass sets these attributes and overrides `run`.

    Attributes:
        parameters: The JSON Schema of the arguments.
        timeout: Seconds for one attempt. By default the agent's `tool_timeout`.
        max_output_chars: A longer result loses its middle. By default the agent's `max_tool_output_chars`.
        redact_errors: Show the model only an exception's type. By default as the agent says.
        retry: Run the body again after it raises. By default it runs once.
        idempotent: The body may run again when nobody knows whether it took effect.
        cancellable: An interrupt cancels the body. By default it finishes.
        parallel_safe: False makes any step that calls this tool run its calls one by one.
        needs_approval: True, a predicate as in `Approval.when`, or an `Approval`.
    """

    name: str = ""
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}  # noqa: RUF012
    timeout: float | Inherit | None = INHERIT
    max_output_chars: int | Inherit | None = INHERIT
    redact_errors: bool | Inherit = INHERIT
    retry: RetryPolicy | None = None
    idempotent: bool = False
    cancellable: bool = False
    parallel_safe: bool = True
    needs_approval: bool | Callable[..., Any] | Approval = False

    @staticmethod
    def from_schema(
        name: str,
        description: str,
        parameters: dict[str, Any],
        function: Callable[P, R],
        **options: Unpack[ToolOptions],
    ) -> "FunctionTool[P, R]":
        """A tool with a ready JSON Schema. `function` gets the arguments as keywords."""
        check_schema(name, parameters)
        made = FunctionTool(function, name=name, description=description, parameters=parameters, **options)
        made.check()
        return made

    @property
    def definition(self) -> ToolDefinition:
        return ToolDefinition(self.name, self.description, self.parameters)

    @property
    def approval(self) -> Approval | None:
        rule = self.needs_approval
        if isinstance(rule, Approval):
            return rule
        return Approval(when=rule) if callable(rule) else Approval() if rule else None

    def check(self) -> None:
        """Raise `ConfigurationError` if the name, the schema or an option is wrong."""
        self._check_settings()
        check_schema(self.name, self.parameters)
        if type(self).run is Tool.run and type(self).execute is Tool.execute:
            raise ConfigurationError(f"Tool {self.name!r}: define `run(self, arguments, context)`.")

    def _check_settings(self) -> None:
        owner = f"Tool {self.name!r}"
        if not (isinstance(self.name, str) and _NAME.fullmatch(self.name)):
            raise ConfigurationError(
                f"{owner}: a name has 1 to 64 ASCII letters, digits, '_' or '-', and starts with a letter "
                "or '_'. Give it one with `name`."
            )
        if self.name in RESERVED_NAMES:
            raise ConfigurationError(f"{owner}: that name is reserved for a built-in tool.")
        kinds: dict[str, tuple[Any, str]] = {
            "description": (str, "a string"),
            "max_output_chars": (int | Inherit | None, "a whole number or None"),
            "redact_errors": (bool | Inherit, "True or False"),
            "retry": (RetryPolicy | None, "a RetryPolicy or None"),
            "needs_approval": ((bool, Approval, Callable), "True, False, a predicate or an Approval"),
            **dict.fromkeys(("idempotent", "cancellable", "parallel_safe"), (bool, "True or False")),
        }
        require_kinds(owner, self, kinds)
        limits = {"timeout": self.timeout, "max_output_chars": self.max_output_chars}
        require_positive(owner, **{name: limit for name, limit in limits.items() if limit is not INHERIT})

    def validate(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments as the body will get them, or `ToolCallError`. It runs no body and no provider."""
        return validate_against(self.name, self.parameters, arguments)

    def run(self, arguments: dict[str, Any], context: ToolContext) -> Any:
        """The body, given validated arguments. An override may be sync or async."""
        raise NotImplementedError

    async def execute(self, arguments: Mapping[str, Any], context: ToolContext | None = None) -> Any:
        """Validate and run, here and now: with no timeout, retry or approval."""
        validated = self.validate(arguments)
        context = context or ToolContext()
        token = active_context.set(context)
        try:
            return await call(self.run, validated, context)
        finally:
            active_context.reset(token)

    def with_providers(self, providers: Providers) -> "Tool":
        """This tool with more providers, behind those it has. Others may follow, so nothing is checked."""
        return self

    def bind(self, providers: Providers) -> "Tool":
        """This tool with its last providers. Raises `ConfigurationError` if a dependency has none."""
        return self

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"


class FunctionTool(Tool, Generic[P, R]):
    """A function as a tool. Calling it calls the function, with no validation or injection."""

    def __init__(
        self,
        function: Callable[P, R],
        *,
        name: str | None = None,
        description: str | None = None,
        parameters: dict[str, Any] | None = None,
        **options: Unpack[ToolOptions],
    ) -> None:
        if hasattr(type(function), "as_tool"):
            raise ConfigurationError("An agent is not a tool. To delegate to it, pass agent.as_tool().")
        if not callable(function) or inspect.isclass(function):
            raise ConfigurationError(f"A tool is a function or an instance of Tool, not {function!r}.")
        if isinstance(function, FunctionTool):
            raise ConfigurationError(f"{function.name!r} is a tool already. Wrap its `.function` instead.")
        origin = origin_of(function)
        update_wrapper(self, function, updated=())
        self.function: Callable[..., Any] = function
        self.name = getattr(origin, "__name__", type(origin).__name__) if name is None else name
        summary, self._descriptions = read_docstring(function)
        self.description = summary if description is None else description
        self._owner = f"Tool {self.name!r}"
        if inspect.isgeneratorfunction(origin) or inspect.isasyncgenfunction(origin):
            raise ConfigurationError(f"{self._owner}: return one result, and report with `ctx.progress()`.")
        providers = Providers(options.pop("dependencies", None))
        for option, value in options.items():
            if option not in ToolOptions.__annotations__:
                known = ", ".join(ToolOptions.__annotations__)
                raise ConfigurationError(f"{self._owner}: there is no option {option!r}. Use {known}.")
            setattr(self, _AGENT_SPELLINGS.get(option, option), value)
        self._ready_schema = parameters
        self._signature = read_parameters(function)
        for parameter in self._signature:
            self._check_parameter(parameter, providers)
        self._split(providers)

    def _check_parameter(self, parameter: Parameter, providers: Providers) -> None:
        where = f"{self._owner}, parameter {parameter.name!r}"
        if not parameter.by_keyword and not (self._ready_schema and parameter.variadic):
            raise ConfigurationError(
                f"{where}: *args, **kwargs and positional-only parameters are not allowed, "
                "because a model passes each argument by name."
            )
        if not is_injected(parameter, providers):
            refuse_request(parameter, where)
            if parameter.fault:
                raise ConfigurationError(f"{where}: {parameter.fault}. Define or import the type first.")

    def _split(self, providers: Providers) -> None:
        """Share the parameters out between the model and the providers."""
        self._providers = providers
        self._sources: dict[str, Source] | None = None
        self._typed: TypedArguments | None = None
        written = [each for each in self._signature if not is_injected(each, providers)]
        if self._ready_schema is None:
            try:
                self._typed = TypedArguments(self.name, written, self._descriptions)
            except ConfigurationError:
                # A skill or worker may yet supply, by name, what no model can write. `bind` finds out.
                written = [each for each in written if has_schema(each)]
                self._typed = TypedArguments(self.name, written, self._descriptions)
        names = {each.name for each in written}
        self._injected = {each.name: each for each in self._signature if each.name not in names}
        self.parameters = self._typed.schema if self._typed else _without(self._ready_schema, self._injected)

    def _plan(self) -> dict[str, Source]:
        if self._sources is None:
            self._sources = plan(list(self._injected.values()), self._providers, self._owner)
        return self._sources

    def check(self) -> None:
        self._check_settings()
        if is_unbound_method(self.function):
            raise ConfigurationError(f"{self._owner} is a method. Take it from an instance of its class.")

    def validate(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(arguments, Mapping):
            raise invalid_arguments(self.name, "they must be a JSON object")
        if self._typed:
            return self._typed.validate(dict(arguments))
        if taken := sorted(self._injected.keys() & arguments.keys()):  # An open schema would let them in.
            raise invalid_arguments(self.name, f"{', '.join(taken)}: no such argument")
        return super().validate(arguments)

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> Any:
        scope = Scope(context)
        return await scope.run(partial(invoke, self.function, arguments, self._plan(), scope))

    def with_providers(self, providers: Providers) -> Self:
        if not (providers.dependencies or providers.container):
            return self
        made = copy.copy(self)
        made._split(self._providers.over(providers))
        return made

    def bind(self, providers: Providers) -> Self:
        made = self.with_providers(providers)
        made._plan()
        return made

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = self.function(*args, **kwargs)
        return result

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "FunctionTool[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
    ) -> "FunctionTool[Q, R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None or not is_unbound_method(self.function):
            return self
        bound = copy.copy(self)
        bound.function = MethodType(self.function, instance)
        update_wrapper(bound, bound.function, updated=())
        return bound


def _without(schema: Any, names: Mapping[str, Any]) -> dict[str, Any]:
    kept = dict(schema)
    if "properties" in kept:
        kept["properties"] = {name: rule for name, rule in kept["properties"].items() if name not in names}
    if "required" in kept:
        kept["required"] = [name for name in kept["required"] if name not in names]
    return kept


@overload
def tool(
    function: Callable[P, R],
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    **options: Unpack[ToolOptions],
) -> FunctionTool[P, R]: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, **options: Unpack[ToolOptions]
) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a function or a method a tool. Its hints give the schema, and its docstring the descriptions."""
    if function is None:
        return partial(tool, **options)
    made = FunctionTool(function, **options)
    made._check_settings()
    return made


def as_tool(value: Tool | Callable[..., Any]) -> Tool:
    return value if isinstance(value, Tool) else tool(value)


class Toolset(ABC):
    """Tools that are known only at run time, such as an MCP server's."""

    @abstractmethod
    async def tools(self) -> Sequence[Tool]:
        """Asked before each model call and tool call, so cache it. Raise `UnavailableError` on failure."""

    async def aclose(self) -> None:  # noqa: B027
        """Called when the worker stops. The set may be used again afterwards, from any event loop."""

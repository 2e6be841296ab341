"""An agent: a model, instructions and tools. It is configuration, and holds no session's state."""

import dataclasses
import os
import re
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, Literal, Self, overload

from pydantic import PydanticUserError, TypeAdapter

from perdure.approvals import ApprovalRequest
from perdure.context import ToolContext
from perdure.errors import ConfigurationError
from perdure.events import Event
from perdure.memory import ActionStep, FinalStep
from perdure.messages import ChatMessage
from perdure.model import Model
from perdure.policies import Approval, RetryPolicy, TurnBudget, require_kinds, require_positive
from perdure.skills import Skill, SkillController, read_skills
from perdure.tools import Tool, Toolset, as_tool

ModelSource = Model | str | Callable[[ToolContext], Any]
SkillSource = Skill | SkillController | type[SkillController] | str | os.PathLike[str]
Decider = Callable[[ApprovalRequest], Any]


def resolve_model(model: ModelSource) -> Model | Callable[[ToolContext], Any]:
    if isinstance(model, str):
        from perdure.adapters import from_name  # Clients need no adapter, nor the time to import one.

        return from_name(model)
    if isinstance(model, type) or not (isinstance(model, Model) or callable(model)):
        raise ConfigurationError(
            f"A model is an object with `stream`, a 'provider:name' or a function of the context: {model!r}."
        )
    return model


def refuse_duplicates(owner: str, what: str, names: Iterable[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ConfigurationError(f"{owner} has a duplicate {what} name: {repeated[0]!r}.")


class Runnable:
    """What an `Agent` and an `AgentGroup` share."""

    name: str
    description: str

    @overload
    def run(
        self, task: str, *, stream: Literal[False] = False, approve: Decider | None = None
    ) -> Coroutine[Any, Any, str]: ...
    @overload
    def run(
        self, task: str, *, stream: Literal[True], approve: Decider | None = None
    ) -> AsyncIterator[Event]: ...
    def run(self, task: str, *, stream: bool = False, approve: Decider | None = None) -> Any:
        """Answer one task in a throwaway session, on an embedded stack that is gone afterwards.

        Args:
            stream: Give an async iterator of events instead of an awaitable answer.
            approve: Decides calls that need approval: True, False, or a dict of edited arguments.
        """
        from perdure import oneshot

        return (oneshot.events if stream else oneshot.answer)(self, task, approve)

    def as_tool(
        self,
        name: str | None = None,
        description: str | None = None,
        *,
        needs_approval: bool | Callable[..., Any] | Approval = False,
        parallel_safe: bool = True,
    ) -> "AgentTool":
        """A tool that gives this agent a task. It has its own transcript, and its answer is the result."""
        made = AgentTool(self, name, description)
        made.needs_approval, made.parallel_safe = needs_approval, parallel_safe
        made.check()
        return made


class AgentTool(Tool):
    def __init__(self, agent: Runnable, name: str | None, description: str | None) -> None:
        self.agent = agent
        self.name = name or agent.name.replace(".", "_")
        self.description = description or agent.description or f"Give a task to the agent {agent.name}."
        task = {
            "type": "string",
            "minLength": 1,
            "description": "The whole task. The agent sees nothing else.",
        }
        self.parameters = {
            "type": "object",
            "properties": {"task": task},
            "required": ["task"],
            "additionalProperties": False,
        }

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> str:
        """For unit tests. In a session, the agent runs as a child workflow instead."""
        return await self.agent.run(arguments["task"])


@dataclass(frozen=True, eq=False)
class Agent(Runnable):
    """What to run. It is checked when it is made, and any number of sessions can share it.

    Attributes:
        model: A model, a "provider:name", or a function of the context. None means the worker's default.
        instructions: The system prompt, or a sync or async function of the context that returns it.
        optional_tools: Tools that a session has only after `session.add_tools`.
        skills: Folders with a SKILL.md, which load on demand, and controllers, which are always on.
        budget: None means the worker's, or else `TurnBudget()`.
        retry: For model calls, and the listing of a toolset before them. None turns retries off.
        output_type: The answer must be JSON of this type.
        final_answer: Offer the built-in tool of that name.
        model_timeout: Seconds to wait for each chunk of a reply.
        step_callbacks: Called with each step that the model made, after it is stored, at least once.
        context_manager: Maps the messages of one model call to those that the model sees.
        compaction_hook: Maps the conversation to a shorter one, which replaces it in all later prompts.
    """

    name: str = "agent"
    _: KW_ONLY
    model: ModelSource | None = None
    description: str = ""
    instructions: str | Callable[..., Any] = ""
    tools: Sequence[Tool | Toolset | Callable[..., Any]] = ()
    optional_tools: Sequence[Tool | Callable[..., Any]] = ()
    skills: Sequence[SkillSource] = ()
    budget: TurnBudget | None = None
    retry: RetryPolicy | None = field(default_factory=RetryPolicy)
    output_type: Any = None
    final_answer: bool = False
    parallel_tools: bool = True
    tool_timeout: float | None = None
    model_timeout: float | None = 300
    max_tool_output_chars: int | None = None
    redact_errors: bool = False
    step_callbacks: Sequence[Callable[[ActionStep | FinalStep], Any]] = ()
    context_manager: Callable[[list[ChatMessage]], Any] | None = None
    compaction_hook: Callable[[list[ChatMessage]], Any] | None = None

    def __post_init__(self) -> None:
        self._check_settings()
        normal = {
            "model": None if self.model is None else resolve_model(self.model),
            "tools": tuple(item if isinstance(item, Toolset) else as_tool(item) for item in self.tools),
            "optional_tools": tuple(map(as_tool, self.optional_tools)),
            "skills": tuple(skill for source in self.skills for skill in _skills_in(source)),
            "step_callbacks": tuple(self.step_callbacks),
        }
        for name, value in normal.items():
            object.__setattr__(self, name, value)
        every_tool = [*self.tool_set, *map(as_tool, self.optional_tools)]
        for tool in every_tool:
            tool.check()
        owner = f"Agent {self.name!r}"
        refuse_duplicates(owner, "tool", (tool.name for tool in every_tool))
        refuse_duplicates(
            owner, "skill", [s.name for s in self.skill_instances] + [s.name for s in self.skill_folders]
        )
        try:
            _ = self.output_adapter and self.output_adapter.json_schema()
        except PydanticUserError as error:
            raise ConfigurationError(f"{owner}: output_type has no JSON Schema: {error.message}") from None

    def _check_settings(self) -> None:
        if not (isinstance(self.name, str) and re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}", self.name)):
            raise ConfigurationError(
                f"An agent's name has 1 to 64 ASCII letters, digits, '_', '.' or '-': {self.name!r}."
            )
        owner = f"Agent {self.name!r}"
        kinds: dict[str, tuple[Any, str]] = {
            "description": (str, "a string"),
            "instructions": ((str, Callable), "a string or a function"),
            "budget": (TurnBudget | None, "a TurnBudget or None"),
            "retry": (RetryPolicy | None, "a RetryPolicy or None"),
            "max_tool_output_chars": (int | None, "a whole number or None"),
            **dict.fromkeys(
                ("tools", "optional_tools", "skills", "step_callbacks"), (list | tuple, "a list")
            ),
            **dict.fromkeys(("context_manager", "compaction_hook"), ((Callable, type(None)), "a function")),
        }
        require_kinds(owner, self, kinds)
        limits = ("tool_timeout", "model_timeout", "max_tool_output_chars")
        require_positive(owner, **{name: getattr(self, name) for name in limits})

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @cached_property
    def skill_instances(self) -> list[SkillController]:
        return [skill for skill in self.skills if isinstance(skill, SkillController)]

    @cached_property
    def skill_folders(self) -> list[Skill]:
        return [skill for skill in self.skills if isinstance(skill, Skill)]

    @cached_property
    def tool_set(self) -> list[Tool]:
        """The tools that every session starts with: the agent's own and its controllers'."""
        own = [tool for tool in self.tools if isinstance(tool, Tool)]
        return own + [as_tool(tool) for skill in self.skill_instances for tool in skill.get_tools()]

    @property
    def combined_instructions(self) -> str:
        """The instructions, unless they are a function, followed by those of the controllers."""
        own = self.instructions if isinstance(self.instructions, str) else ""
        return "\n\n".join(filter(None, [own, *(skill.get_instructions() for skill in self.skill_instances)]))

    @cached_property
    def output_adapter(self) -> TypeAdapter[Any] | None:
        return None if self.output_type in (None, str) else TypeAdapter(self.output_type)


def _skills_in(source: SkillSource) -> Sequence[Skill | SkillController]:
    if isinstance(source, type) and issubclass(source, SkillController):
        return [source()]
    if isinstance(source, Skill | SkillController):
        return [source]
    if isinstance(source, str | os.PathLike):
        return read_skills(source)
    raise ConfigurationError(f"A skill is a folder, a Skill or a SkillController: {source!r}.")


class AgentGroup(Runnable):
    """A coordinator that can hand a turn to a specialist. It is served under the coordinator's name."""

    def __init__(self, coordinator: Agent, specialists: Iterable[Agent]) -> None:
        self.coordinator = coordinator
        self.specialists = tuple(specialists)
        if not self.specialists or not all(isinstance(a, Agent) for a in (coordinator, *self.specialists)):
            raise ConfigurationError("An AgentGroup takes an Agent and a list of at least one more Agent.")
        self.name, self.description = coordinator.name, coordinator.description
        refuse_duplicates(f"Group {self.name!r}", "agent", (a.name for a in (coordinator, *self.specialists)))

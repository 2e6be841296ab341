"""An agent as one worker runs it: its tools bound to their providers, and its prompt."""

import asyncio
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from perdure.activities import builtins
from perdure.agent import Agent, AgentGroup, AgentTool, Runnable, resolve_model
from perdure.calling import call, takes
from perdure.context import ToolContext
from perdure.errors import AgentCodeError, ConfigurationError, ModelError
from perdure.injection import Providers
from perdure.log import logger
from perdure.model import Model
from perdure.policies import TurnBudget
from perdure.skills import Skill
from perdure.store.head import Head, Rules
from perdure.tools import Tool, Toolset, as_tool

HOOK_SECONDS = 600


@dataclass(frozen=True)
class Defaults:
    """What a worker gives the agents that set none of their own."""

    model: Model | Callable[[ToolContext], Any] | None = None
    budget: TurnBudget = field(default_factory=TurnBudget)
    providers: Providers = field(default_factory=Providers)


class Member:
    """One agent of a cast. Nothing here belongs to a session: what varies comes from its head."""

    def __init__(self, agent: Agent, defaults: Defaults, specialists: Sequence[Agent] = ()) -> None:
        self.agent = agent
        self.model_source = defaults.model if agent.model is None else resolve_model(agent.model)
        self.toolsets = [item for item in agent.tools if isinstance(item, Toolset)]
        self._providers = defaults.providers
        self._skills = {skill.name: skill for skill in agent.skill_folders}
        self._skill_tools: dict[str, list[Tool]] = {}
        self._built_in = [
            *([builtins.final_answer(agent)] if agent.final_answer else []),
            *([builtins.transfer_to_agent(specialists)] if specialists else []),
        ]
        self.standard = {tool.name: tool.bind(self._providers) for tool in agent.tool_set}
        self.optional = {t.name: t.bind(self._providers) for t in map(as_tool, agent.optional_tools)}
        self._loaders: dict[tuple[str, ...], Tool] = {}

    def _tools_of(self, skill: Skill) -> list[Tool]:
        if skill.name not in self._skill_tools:
            self._skill_tools[skill.name] = [tool.bind(self._providers) for tool in skill.load_tools()]
        return self._skill_tools[skill.name]

    def _loaded(self, head: Head) -> list[Skill]:
        return [self._skills[name] for name in head.skills if name in self._skills]

    def local_tools(self, head: Head) -> dict[str, Tool]:
        """The session's tools as of its latest model call, without those of toolsets."""
        tools = {**self.standard, **{n: t for n, t in self.optional.items() if n in head.offered.added}}
        for name in head.offered.removed:
            tools.pop(name, None)
        for skill in self._loaded(head):
            for tool in self._tools_of(skill):
                tools.setdefault(tool.name, tool)
        if self._skills:
            tools["load_skill"] = self._loader(head)
        return tools | {tool.name: tool for tool in self._built_in}

    def _loader(self, head: Head) -> Tool:
        loaded = self._loaded(head)

        def clashes(skill: Skill) -> list[str]:
            others = (tool.name for other in loaded if other is not skill for tool in self._tools_of(other))
            taken = {*self.standard, *self.optional, *others}
            return [tool.name for tool in self._tools_of(skill) if tool.name in taken]

        key = tuple(sorted(skill.name for skill in loaded))
        if key not in self._loaders:
            self._loaders[key] = builtins.load_skill(list(self._skills.values()), clashes)
        return self._loaders[key]

    async def tools(self, head: Head) -> dict[str, Tool]:
        tools = self.local_tools(head)
        for toolset in self.toolsets:
            for tool in await toolset.tools():
                if tools.setdefault(tool.name, tool) is not tool:
                    raise ConfigurationError(
                        f"Agent {self.agent.name!r} has two tools named {tool.name!r}. "
                        f"Give {toolset!r} a prefix."
                    )
        return tools

    async def find_tool(self, head: Head, name: str) -> Tool | None:
        return self.local_tools(head).get(name) or (await self.tools(head)).get(name)

    def sub_agent(self, name: str, skills: Sequence[str]) -> Runnable | None:
        from_skills = (t for s in skills if s in self._skills for t in self._tools_of(self._skills[s]))
        for tool in (*self.standard.values(), *self.optional.values(), *from_skills):
            if tool.name == name and isinstance(tool, AgentTool):
                return tool.agent
        return None

    async def model(self, context: ToolContext) -> Model:
        source = self.model_source
        if source is None:
            raise ConfigurationError(f"This worker has no model for the agent {context.agent_name!r}.")
        if hasattr(source, "stream"):
            return source
        model = resolve_model(await self.call_hook("The model function", source, context))
        if not isinstance(model, Model):
            raise ConfigurationError(f"The model function of {self.agent.name!r} returned {model!r}.")
        return model

    async def system_prompt(self, head: Head, context: ToolContext, dynamic_context: str) -> str:
        agent, parts = self.agent, []
        if callable(agent.instructions):
            given = [context] if takes(agent.instructions, 1) else []
            parts.append(str(await self.call_hook("The instructions", agent.instructions, *given) or ""))
        parts.append(agent.combined_instructions)
        if self._skills:
            listing = "".join(f"\n- {skill.name}: {skill.description}" for skill in self._skills.values())
            parts.append(f"Call load_skill before a task that one of these skills covers:{listing}")
        if head.compacted:  # The results that held these may have gone from the prompt.
            parts += [f"The skill {skill.name} is loaded:\n{skill.text}" for skill in self._loaded(head)]
        if agent.output_adapter:
            schema = json.dumps(agent.output_adapter.json_schema(), ensure_ascii=False)
            parts.append(f"Your final answer must be JSON that fits this schema, and nothing else:\n{schema}")
        return "\n\n".join(filter(None, [*parts, dynamic_context]))

    async def call_hook(self, what: str, function: Callable[..., Any], *args: Any) -> Any:
        """A hook that hung would hold up its session for good, so each has a time limit."""
        try:
            async with asyncio.timeout(HOOK_SECONDS):
                return await call(function, *args)
        except ModelError:
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            logger().exception(f"{what} of agent {self.agent.name!r} raised.")
            raise AgentCodeError(f"{what} raised {describe(error, self.agent.redact_errors)}") from error


def describe(error: BaseException, redact: bool) -> str:
    kind = type(error).__name__
    return kind if redact or not str(error) else f"{kind}: {error}"


class Cast:
    """An agent, or the agents of a group, and through them their sub-agents."""

    def __init__(self, agent: Runnable, defaults: Defaults, *, is_sub_agent: bool = False) -> None:
        lead, specialists = (
            (agent.coordinator, agent.specialists) if isinstance(agent, AgentGroup) else (agent, ())
        )
        if not isinstance(lead, Agent):
            raise ConfigurationError(f"A worker serves an Agent or an AgentGroup, not {agent!r}.")
        self.name = lead.name
        self.lead = Member(lead, defaults, specialists)
        self.members = {lead.name: self.lead, **{a.name: Member(a, defaults) for a in specialists}}
        agents = [lead, *specialists]
        self.rules = Rules(
            budget=lead.budget or (None if is_sub_agent else defaults.budget),
            callbacks=any(each.step_callbacks for each in agents),
            compaction_hook=any(each.compaction_hook for each in agents),
        )
        self._defaults = defaults
        self._sub_casts: dict[Runnable, Cast] = {}
        for member in self.members.values():
            for tool in (*member.standard.values(), *member.optional.values()):
                if isinstance(tool, AgentTool):
                    self.sub_cast(tool.agent)

    def member(self, name: str) -> Member:
        """The coordinator stands in for a specialist that a deploy has removed."""
        return self.members.get(name, self.lead)

    def model_key(self, name: str) -> str:
        """Agents that share a model share its count of calls."""
        source = self.member(name).model_source
        return next(key for key, member in self.members.items() if member.model_source is source)

    def sub_cast(self, agent: Runnable) -> "Cast":
        if agent not in self._sub_casts:
            self._sub_casts[agent] = Cast(agent, self._defaults, is_sub_agent=True)
        return self._sub_casts[agent]

    def of(self, head: Head) -> "Cast":
        """The cast of a session in this one's family."""
        cast = self
        for agent, tool, skills in head.parent.path if head.parent else ():
            found = cast.member(agent).sub_agent(tool, skills)
            if found is None:  # A deploy has removed it. With no model, its turn fails and says so.
                return Cast(Agent(head.agent), Defaults(), is_sub_agent=True)
            cast = cast.sub_cast(found)
        return cast

    def everyone(self) -> Iterator[Member]:
        yield from self.members.values()
        for cast in self._sub_casts.values():
            yield from cast.everyone()

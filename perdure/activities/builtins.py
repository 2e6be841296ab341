"""The tools that Perdure itself offers a model. Each only returns effects, so it is safe to repeat."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import ConfigDict, Field, ValidationError, create_model

from perdure.agent import Agent
from perdure.context import ToolContext
from perdure.errors import ToolCallError, explain
from perdure.memory import Effects
from perdure.skills import Skill
from perdure.tools import Tool


@dataclass(frozen=True)
class Directive:
    """A built-in's result. It is never cut."""

    content: str
    effects: Effects | None = None


class _BuiltIn(Tool):
    idempotent = True

    def __init__(self, name: str, description: str, body: Callable[..., Directive], /, **fields: Any) -> None:
        self.name, self.description, self._body = name, description, body
        self._arguments = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
        self.parameters = self._arguments.model_json_schema()

    def validate(self, arguments: Any) -> dict[str, Any]:
        try:
            return dict(self._arguments.model_validate(arguments))
        except ValidationError as error:
            raise ToolCallError(f"Invalid arguments for {self.name}: {explain(error)}.") from None

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> Directive:
        return self._body(**arguments)


def _one_of(names: Sequence[str]) -> Any:
    """An enum even for a single name, where pydantic would write `const`, which some providers refuse."""

    def as_enum(schema: dict[str, Any]) -> None:
        schema.pop("const", None)
        schema["enum"] = list(names)

    return Literal[tuple(names)], Field(json_schema_extra=as_enum)


def final_answer(agent: Agent) -> Tool:
    adapter = agent.output_adapter

    def body(answer: Any) -> Directive:
        text = adapter.dump_json(answer, by_alias=True).decode() if adapter else answer
        return Directive("The answer was given.", Effects(answer=text))

    description = "Give your final answer to the user, which ends your turn."
    return _BuiltIn("final_answer", description, body, answer=(agent.output_type or str, ...))


def load_skill(skills: Sequence[Skill], clashes: Callable[[Skill], list[str]]) -> Tool:
    by_name = {skill.name: skill for skill in skills}

    def body(name: str) -> Directive:
        if taken := clashes(by_name[name]):
            raise ToolCallError(f"The skill {name!r} was not loaded: these tool names are taken: {taken}.")
        return Directive(by_name[name].text, Effects(skill=name))

    description = "Read a skill's instructions and gain its tools."
    return _BuiltIn("load_skill", description, body, name=_one_of(list(by_name)))


def transfer_to_agent(specialists: Sequence[Agent]) -> Tool:
    def body(target_agent: str, reason: str) -> Directive:
        return Directive(f"Transferred to {target_agent}.", Effects(transfer_to=target_agent))

    roster = "".join(f"\n- {agent.name}: {agent.description}" for agent in specialists)
    return _BuiltIn(
        "transfer_to_agent",
        f"Hand the conversation to a specialist, who answers the user.{roster}",
        body,
        target_agent=_one_of([agent.name for agent in specialists]),
        reason=(str, ""),
    )

"""Mistakes in what users declare or load are named at once, without a server."""

import json
import random

import pytest
from support.kit import assert_well_formed, call

from perdure import (
    ActionStep,
    Agent,
    AgentGroup,
    ChatMessage,
    ConfigurationError,
    InvalidInputError,
    Memory,
    RetryPolicy,
    TaskStep,
    TurnBudget,
    Worker,
)
from perdure.prompts import repaired
from perdure.testing import ScriptedModel

model = ScriptedModel([])


def add(a: int, b: int):
    return a + b


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: TurnBudget(max_steps=0), "max_steps must be above zero"),
        (lambda: TurnBudget(timeout_seconds=float("nan")), "timeout_seconds"),
        (lambda: TurnBudget(max_tool_calls=1.5), "whole number"),
        (lambda: TurnBudget(on_max_steps="stop"), "on_max_steps"),
        (lambda: RetryPolicy(max_retries=-1), "max_retries"),
        (lambda: Agent("two words", model=model), "name"),
        (lambda: Agent(model=42), "A model is"),
        (lambda: Agent(model="nobody:x"), "nobody"),
        (lambda: Agent(model=model, tools=add), "tools must be a list"),
        (lambda: Agent(model=model, tools=[add], optional_tools=[add]), "duplicate tool name: 'add'"),
        (lambda: Agent(model=model, tool_timeout=0), "tool_timeout"),
        (lambda: Agent(model=model, output_type=Worker), "output_type"),
        (lambda: AgentGroup(Agent(model=model), [Agent(model=model)]), "duplicate agent"),
        (lambda: Agent(tools=[Agent("other")]), r"as_tool\(\)"),
        (lambda: Worker(Agent()), "has no model"),
        (lambda: Worker(Agent(model=model), drain=1), "no option 'drain'"),
    ],
)
def test_a_wrong_setting_is_named(build, cause):
    with pytest.raises(ConfigurationError, match=cause):
        build()


def test_an_agent_is_immutable_and_replace_copies_it():
    agent = Agent(model=model, tools=[add])
    with pytest.raises(AttributeError):
        agent.name = "other"
    assert (agent.replace(name="other").tool_set, agent.name) == (agent.tool_set, "agent")


def test_the_default_retries_ride_out_about_a_minute():
    waits = [RetryPolicy().delay(failures) for failures in range(1, 8)]
    assert waits[-1] is None and 50 < sum(waits[:-1]) < 70
    assert RetryPolicy().delay(1, retry_after=90) == 90


action = ActionStep(model_message=ChatMessage("assistant", tool_calls=[call("add")])).model_dump(mode="json")


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ("", "not JSON"),
        ('{"version": 1, "steps": []}'.encode("utf-16"), "UTF-8"),
        ("[" * 100_000, "not JSON"),
        ("[]", "'version' field"),
        ('{"version": 9}', "version 9"),
        ('{"version": 1}', "steps"),
        ('{"version": 1, "steps": [{"type": "task"}]}', "steps.0.task.task: Field required"),
        (json.dumps({"version": 1, "steps": [action, action]}), "steps.1: a tool call id is used twice"),
    ],
    ids=range(8),
)
def test_memory_that_cannot_be_read_names_the_cause(saved, cause):
    with pytest.raises(InvalidInputError, match=cause):
        Memory.load_json(saved)


def test_any_selection_of_messages_is_repaired_to_a_well_formed_request():
    rng = random.Random(0)
    replies = (ChatMessage("assistant", tool_calls=[call("add") for _ in range(3)]) for _ in range(3))
    messages = Memory(steps=[TaskStep(task="Go."), *(ActionStep(model_message=m) for m in replies)]).messages
    assert repaired(messages, "hook") == messages
    for _ in range(300):
        assert_well_formed(repaired(rng.sample(messages, rng.randrange(len(messages))), "hook"))

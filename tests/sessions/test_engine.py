"""Skills, handoffs, live tool changes, hooks and memory."""

import asyncio
import codecs
import json
import sqlite3
from collections import deque

import pytest
from support.agents import script
from support.kit import assert_well_formed, call, results_of, shown, stored
from temporalio.worker import Replayer

from perdure import (
    ActionStep,
    Agent,
    AgentCodeError,
    AgentGroup,
    BudgetExceededError,
    ConflictError,
    FinalStep,
    InvalidInputError,
    Memory,
    Principal,
    SkillController,
    ToolContext,
    TransferEvent,
    TurnBudget,
    tool,
)
from perdure.testing import ScriptedModel
from perdure.workflows import SessionWorkflow


def names(model_call):
    return [each.name for each in model_call.tools]


def write_skill(folder, name, tools=""):
    (folder / name).mkdir()
    (folder / name / "SKILL.md").write_text(
        f"---\nname: {name}\ndescription: About {name}.\ntools: [{tools}]\n---\nBody of {name}."
    )
    return folder / name


async def test_a_skill_loads_on_demand_and_stays_loaded_in_saved_memory(serve, tmp_path):
    skills = [
        write_skill(tmp_path, "craft", "support.agents:skilled"),
        write_skill(tmp_path, "rival", "support.agents:skilled"),
    ]
    load = [call("load_skill", name=name) for name in ("craft", "craft", "rival", "nope")]
    model = ScriptedModel(lambda messages: "Hi." if messages[-1].content == "Again." else steps.pop(0))
    steps = [call("skilled"), load[0], load[1:], call("skilled"), "Done."]
    client = await serve(Agent(model=model, skills=skills, max_tool_output_chars=5))
    session = client.session("agent")
    await session.run("Go.")
    memory = await session.memory()
    assert (
        "craft: About craft." in model.calls[0].messages[0].content
        and "Body" not in model.calls[0].messages[0].content
    )
    assert [r.error_kind for r in results_of(memory)] == [
        "unknown_tool",
        None,
        None,
        "validation",
        "validation",
        None,
    ]
    assert "Body of craft." in results_of(memory)[1].content and memory.skills == ["craft"]
    await client.session("agent", memory=Memory.load_json(memory.dump_json())).run("Again.")
    assert (names(model.calls[0]), names(model.calls[-1])) == (["load_skill"], ["skilled", "load_skill"])


async def test_a_controller_is_always_on(serve):
    class Orders(SkillController):
        name, description, instructions = "orders", "Orders.", "Quote order numbers."

        @tool
        def find(self, order: int) -> str:
            return f"{self.name} {order}"

    model = ScriptedModel([call("find", order=7), "Done."])
    agent = Agent(model=model, instructions="Be kind.", skills=[Orders])
    assert [each.name for each in agent.tool_set] == ["find"] and isinstance(agent.skill_instances[0], Orders)
    result = await (await serve(agent)).session("agent").run("Go.")
    assert result.messages[2].content == "orders 7"
    assert (
        model.calls[0].messages[0].content == agent.combined_instructions
        and "Quote" in agent.combined_instructions
    )


async def test_the_first_good_transfer_hands_the_turn_over_and_the_next_starts_at_the_coordinator(serve):
    def transfer(target):
        return call("transfer_to_agent", target_agent=target, reason="their field")

    lead = ScriptedModel([[transfer("nobody"), transfer("billing"), transfer("legal")], "Lead again."])
    default = ScriptedModel(["Billing here."])
    billing = Agent(
        "billing", description="Invoices.", instructions="You bill.", tools=[tool(lambda: 1, name="bill")]
    )
    group = AgentGroup(Agent("desk", model=lead), [billing, Agent("legal")])
    session = (await serve(group, default_model=default)).session(group)
    events = [event async for event in session.stream("Help.", id="t")]
    (handoff,) = (event for event in events if isinstance(event, TransferEvent))
    assert (handoff.agent_name, handoff.target_agent, handoff.reason) == ("desk", "billing", "their field")
    assert (await session.turn("t").result()).agent_name == "billing"
    (offered,) = lead.calls[0].tools
    assert (
        offered.parameters["properties"]["target_agent"]["enum"] == ["billing", "legal"]
        and "Invoices." in offered.description
    )
    assert names(default.calls[0]) == ["bill"] and [m.content for m in default.calls[0].messages[:2]] == [
        "You bill.",
        "Help.",
    ]
    assert (await session.run("More.")).agent_name == "desk" and not group.coordinator.tools


async def test_tools_are_added_to_and_removed_from_one_session_all_or_nothing(serve):
    one, two = tool(lambda: 1, name="one"), tool(lambda: 2, name="two")
    model = ScriptedModel(
        lambda messages: [call("one"), call("two")] if messages[-1].role == "user" else "Done."
    )
    client = await serve(Agent(model=model, tools=[one], optional_tools=[two]))
    session = client.session("agent")
    with pytest.raises(InvalidInputError, match="no tool 'three'"):
        await session.add_tools("two", "three")
    await session.run("Go.")
    await session.add_tools(two)
    await session.remove_tools(["one"])
    await session.run("Go.")
    await client.session("agent").run("Go.")
    assert [names(each) for each in model.calls[::2]] == [["one"], ["two"], ["one"]]
    assert [r.error_kind for r in results_of(await session.memory())] == [
        None,
        "unknown_tool",
        "unknown_tool",
        None,
    ]


@pytest.mark.parametrize("max_events", [None, 25])
async def test_a_new_worker_or_run_finds_the_skill_specialist_tools_state_and_budget(
    client, spawn, effects, max_events
):
    options = {"WORKER_OPTIONS": json.dumps({"max_history_events": max_events})}
    worker, session = await spawn("support.agents:desk", **options), client.session("desk")
    await session.add_tools("extra")
    turn = await session.send(
        script(
            [["transfer_to_agent", {"target_agent": "specialist"}]],
            [["load_skill", {"name": "craft"}], ["remember", {"key": "k", "value": "v"}]],
            [["act", {"label": "a", "gate": "go"}]],
            [["skilled", {}], ["extra", {}], ["recall", {}]],
            [["extra", {}]],
            "$system",
        )
    )
    await effects.seen("a")
    if not max_events:
        worker.kill()
        await spawn("support.agents:desk")
    effects.open("go")
    with pytest.raises(BudgetExceededError, match="max_tool_calls=7"):
        await turn.result()
    assert [r.content for r in results_of(await session.memory())[4:7]] == [
        "skilled is here",
        "extra is here",
        '{"k": "v"}',
    ]
    assert (await (await session.resume()).result()).output.startswith("You are the specialist.")
    run = (await client.temporal.get_workflow_handle(session.workflow_id).describe()).raw_info
    assert (run.first_run_id != run.execution.run_id) == bool(max_events)


async def test_instructions_that_read_a_database_do_not_affect_replay(serve, temporal):
    database = sqlite3.connect(":memory:")
    database.executescript("CREATE TABLE tone (text); INSERT INTO tone VALUES ('Be formal.')")

    async def instructions(ctx: ToolContext):
        return f"{database.execute('SELECT text FROM tone').fetchone()[0]} {ctx.user_id}"

    model = ScriptedModel(lambda messages: messages[0].content)
    client = await serve(Agent(model=lambda ctx: model, instructions=instructions))
    session = client.session("agent", principal=Principal("t", "u"))
    assert (await session.run("Hi.")).output == "Be formal. u"
    database.execute("UPDATE tone SET text = 'Be casual.'")
    await Replayer(workflows=[SessionWorkflow]).replay_workflow(
        await temporal.get_workflow_handle(session.workflow_id).fetch_history()
    )
    assert (await session.run("Hi.")).output == "Be casual. u" and len(model.calls) == 2


@pytest.mark.parametrize("failing", [ActionStep, FinalStep])
async def test_a_callback_that_raises_fails_the_turn_and_loses_nothing(serve, failing):
    seen = []

    def callback(step, ctx):
        assert ctx.session_id == session.id
        seen.append(type(step))
        if isinstance(step, failing):
            raise RuntimeError("audit is down")

    model = ScriptedModel([call("noop"), "Done."])
    agent = Agent(model=model, tools=[tool(lambda: "ran", name="noop")], step_callbacks=[callback])
    session = (await serve(agent)).session("agent")
    with pytest.raises(AgentCodeError, match="audit is down"):
        await session.run("Go.")
    assert isinstance((await session.memory()).steps[-1], failing)
    assert (await (await session.resume()).result()).output == "Done."
    assert seen == [ActionStep, FinalStep] and len(model.calls) == 2


async def test_a_built_in_callback_works_and_a_cancelled_one_fails_the_turn(serve):
    async def cancelled(step):
        raise asyncio.CancelledError

    seen = deque()
    client = await serve(Agent(model=ScriptedModel(["Done."]), step_callbacks=[seen.append, cancelled]))
    with pytest.raises(AgentCodeError, match="CancelledError"):
        await client.session("agent").run("Go.")
    assert [step.answer for step in seen] == ["Done."]


async def test_a_context_manager_changes_one_call_only_and_cannot_make_it_malformed(serve):
    model = ScriptedModel([[call("noop"), call("noop")], "Done."])
    agent = Agent(
        model=model, tools=[tool(lambda: 1, name="noop")], context_manager=lambda messages: messages[-1:]
    )
    session = (await serve(agent)).session("agent")
    await session.run("Go.")
    assert_well_formed(model.calls[1].messages)
    assert len(model.calls[1].messages) == 1 and len((await session.memory()).messages) == 5


async def test_saved_memory_starts_a_session_elsewhere_even_without_its_tool_and_resumes(serve):
    def note(ctx: ToolContext):
        ctx.state["mood"] = "café"

    later = ScriptedModel(["Carried on."])
    client = await serve(
        Agent("old", model=ScriptedModel([["Hm.", call("note")], call("note")]), tools=[note]),
        Agent("new", model=later),
    )
    old = client.session("old")
    with pytest.raises(BudgetExceededError):
        await old.run("Go.", budget=TurnBudget(max_tool_calls=1))
    memory = await old.memory()
    saved = codecs.BOM_UTF8 + memory.dump_json(indent=2).replace("\n", "\r\n").encode()
    new = client.session("new", "s", memory=Memory.load_json(saved))
    assert await new.status() == "interrupted" and (await new.memory()).steps == memory.steps
    assert (await (await new.resume()).result()).output == "Carried on."
    assert later.calls[0].messages == memory.messages and (await new.memory()).state == {"mood": "café"}
    assert shown([event async for event in new.events(follow=False)]) == stored(await new.memory())
    await client.session("new", "s", memory=memory).status()
    with pytest.raises(ConflictError, match="already exists"):
        await client.session("new", "s", memory=Memory()).status()
